// Strided matrices for tiles.wgsl. Operands: result, left, right. `select_batch` sets where they start.

var<private> starts: vec2i;

fn left(row: i32, term: i32) -> T { return load1(starts.x + row * p.left_row + term * p.left_column); }
fn right(term: i32, column: i32) -> T { return load2(starts.y + term * p.right_row + column * p.right_column); }
