// For gemv.wgsl: no batch.

fn select_batch(batch: i32) -> i32 { return 0; }
