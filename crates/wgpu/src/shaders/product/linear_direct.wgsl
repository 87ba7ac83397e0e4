// For linear.wgsl: no prologue. The rows are the first operand.

fn prologue(thread: i32, first_row: i32, stores: bool) {}

fn features(first_row: i32, row: i32, term: i32) -> array<vec4f, QUADS> {
    return run0(min(first_row + row, p.m - 1) * p.k + term, p.k - term);
}
