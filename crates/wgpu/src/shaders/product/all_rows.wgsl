// For tiles.wgsl: every product has `p.m` rows, in order.

fn result_row(row: i32) -> i32 { return select(-1, row, row < p.m); }
