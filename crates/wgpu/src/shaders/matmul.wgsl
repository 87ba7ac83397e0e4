// Strided matrices for tiles.wgsl. Operands: result, left, right. Walks: their batch axes.

var<private> starts: vec2i;

fn select_batch(batch: i32) -> vec2i {
    starts = vec2i(walk(0, batch), walk(1, batch));
    return vec2i(0, p.k);
}

fn left(row: i32, term: i32) -> T { return load1(starts.x + row * p.left_row + term * p.left_column); }
fn right(term: i32, column: i32) -> T { return load2(starts.y + term * p.right_row + column * p.right_column); }
