// Grouped GEMM for tiles.wgsl: a batch is one tile's rows of one group. Operand 3 is the table of groups.wgsl.
//
// Group `g` has the batches from `bound(g) / TILE + g` on. That leaves it enough, and needs no prefix sum.

var<private> first_row: i32;
var<private> rows: i32;
var<private> matrix_start: i32;

fn bound(group: i32) -> i32 { return load3(2 * p.rows + group); }
fn first_batch(group: i32) -> i32 { return bound(group) / TILE + group; }

fn select_batch(batch: i32) -> vec2i {
    var group = 0;
    for (var beyond = p.groups; beyond - group > 1;) {
        let middle = (group + beyond) / 2;
        if first_batch(middle) <= batch { group = middle; } else { beyond = middle; }
    }
    first_row = bound(group) + (batch - first_batch(group)) * TILE;
    rows = min(bound(group + 1) - first_row, TILE);
    matrix_start = group * p.right_matrix;
    return vec2i(0, select(0, p.k, rows > 0));
}

fn left(row: i32, term: i32) -> i32 {
    if row >= rows { return -1; }
    return load3(2 * (first_row + row)) + term * p.left_column;
}

fn right(term: i32, column: i32) -> i32 { return matrix_start + term * p.right_row + column * p.right_column; }

fn result_row(row: i32) -> i32 {
    if row >= rows { return -1; }
    return load3(2 * (first_row + row) + 1);
}
