// GEMV: a batch of products of a few rows with a matrix that is stored by columns, as a layer's weights are.
// A team of `p.lanes` threads takes ROWS rows and four columns, and each lane a chunk of their terms at a
// time. The shaders that follow define `fetch`, `accumulate` and `select_batch`. Operands: result, rows,
// matrix.

// Where the rows and the matrix of this batch start.
var<private> starts: vec2i;

fn features(first_row: i32, row: i32, term: i32) -> array<vec4f, QUADS> {
    return run1(starts.x + min(first_row + row, p.m - 1) * p.left_row + term, p.k - term);
}

fn run(thread: i32, group: i32, part: i32) {
    // Workgroups that read the same columns are neighbours, and so find them in the cache.
    let bands = (p.m + ROWS - 1) / ROWS;
    let first_row = group % bands * ROWS;
    let batch = group / bands / p.across;
    if batch >= p.batches { return; }
    _ = select_batch(batch);
    let first_column = (group / bands % p.across * 256 + thread) / p.lanes * 4;
    let columns = min(first_column + vec4i(0, 1, 2, 3), vec4i(p.n - 1));
    let lane = thread & (p.lanes - 1);
    var totals = Totals();
    for (var chunk = lane; chunk < p.chunks; chunk += p.lanes) {
        accumulate(&totals, first_row, fetch(columns, chunk), chunk);
    }
    unroll row < ROWS {
        let total = sum_lanes(totals[row], thread, p.lanes);
        if (lane == 0) & (first_row + row < p.m) & (first_column < p.n) {
            put0((batch * p.m + first_row + row) * p.n + first_column, p.n - first_column, total);
        }
    }
}
