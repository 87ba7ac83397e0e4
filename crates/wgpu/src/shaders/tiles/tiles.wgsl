// GEMM: a batch of products `[p.m, k] x [k, p.n]`, a tile of LEFT_LINES rows and RIGHT_LINES columns to a
// workgroup, STEP terms at a time. Each part of the grid takes `p.chunk` terms and has results of its own.
// Operands: result, left, right. A side's elements are neighbours either ALONG_TERMS or across them.
//
// More shaders say what is multiplied. `select_batch` gives the range of `k`, and `result_row` the row of the
// result. `left_at` gives the place of an element from `left_line` of its row and `left_term` of its term,
// which lets a thread work each out once; and so for the right. A negative row or place is none.

// The rows of tiles that run together, column by column, so that both sides stay in the cache.
const BAND = 8;

struct Work {
    // Where the results of the batch and part start, and the tile's first row and column.
    results: i32,
    corner: vec2i,
    terms: vec2i,
    is_idle: bool,
}

fn left_count() -> i32 { return p.m; }
fn right_count() -> i32 { return p.n; }

fn work_of(group: i32, part: i32) -> Work {
    let across = (p.n + RIGHT_LINES - 1) / RIGHT_LINES;
    let down = (p.m + LEFT_LINES - 1) / LEFT_LINES;
    let batch = group / (across * down);
    if batch >= p.batches { return Work(0, vec2i(), vec2i(), true); }
    let all_terms = select_batch(batch);
    let first = all_terms.x + part * p.chunk;
    let tile = group % (across * down);
    let top = tile / (BAND * across) * BAND;
    let height = min(BAND, down - top);
    let within = tile - top * across;
    let corner = vec2i(top + within % height, within / height) * vec2i(LEFT_LINES, RIGHT_LINES);
    let terms = vec2i(first, min(first + p.chunk, all_terms.y));
    return Work(part * p.part_step + batch * p.batch_step, corner, terms, result_row(corner.x) < 0);
}

// Writes four results from this row and column of the tile.
fn put(work: Work, at: vec2i, values: vec4<T>) {
    let place = work.corner + at;
    let row = result_row(place.x);
    if (row >= 0) & (place.y < p.n) {
        put0(work.results + row * p.row_step + place.y, p.n - place.y, values);
    }
}
