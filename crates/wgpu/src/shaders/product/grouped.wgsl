// Grouped GEMM for tiles.wgsl: a batch is one tile's rows of one group. The last operand is the table of
// groups.wgsl.
//
// Group `g` has the batches from `bound(g) / LEFT_LINES + g` on. That leaves it enough, and needs no prefix
// sum.

var<private> first_row: i32;
var<private> rows: i32;
var<private> matrix_start: i32;

fn bound(group: i32) -> i32 { return loadLAST(2 * p.rows + group); }
fn first_batch(group: i32) -> i32 { return bound(group) / LEFT_LINES + group; }

fn select_batch(batch: i32) -> vec2i {
    var group = 0;
    for (var beyond = p.groups; beyond - group > 1;) {
        let middle = (group + beyond) / 2;
        if first_batch(middle) <= batch { group = middle; } else { beyond = middle; }
    }
    first_row = bound(group) + (batch - first_batch(group)) * LEFT_LINES;
    rows = min(bound(group + 1) - first_row, LEFT_LINES);
    matrix_start = group * p.right_matrix;
    return vec2i(0, p.k);
}

fn left_line(row: i32) -> vec4i { return vec4i(loadLAST(2 * (first_row + min(row, rows - 1)))); }
fn left_term(term: i32) -> vec4i { return vec4i(term * p.left_column); }
fn left_at(line: vec4i, term: vec4i) -> i32 { return line.x + term.x; }

fn right_line(column: i32) -> vec4i { return vec4i(matrix_start + column * p.right_column); }
fn right_term(term: i32) -> vec4i { return vec4i(term * p.right_row); }
fn right_at(line: vec4i, term: vec4i) -> i32 { return line.x + term.x; }
fn first_stored_line() -> i32 { return matrix_start; }

fn result_row(row: i32) -> i32 {
    if row >= rows { return -1; }
    return loadLAST(2 * (first_row + row) + 1);
}
