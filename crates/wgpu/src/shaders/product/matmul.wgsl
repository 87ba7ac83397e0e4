// Strided matrices for tiles.wgsl. `select_batch` sets where they start.

var<private> starts: vec2i;

fn left(row: i32, term: i32) -> i32 { return starts.x + row * p.left_row + term * p.left_column; }
fn right(term: i32, column: i32) -> i32 { return starts.y + term * p.right_row + column * p.right_column; }
