// A batch of products `[p.m, k] x [k, p.n]`, a square tile of results to a workgroup. Each part of the grid
// takes `p.chunk` terms and has results of its own. Operands: result, left, right.
//
// More shaders say what is multiplied: `select_batch` gives the range of `k`; `left` the place of an element,
// and `result_row` the row of the result, or a negative number for none; `right_quad` is like `left_quad`.
// Another multiplies.

const TILE = 64 * SPAN;
// The terms of a step. For those, half the threads fetch a block of the left, and half one of the right.
const STEP = 32 / SPAN;

// Four terms of four lines.
alias Block = array<vec4<T>, 4>;

struct Work {
    // Where the results of the batch and part start, and the tile's first row and column.
    results: i32,
    corner: vec2i,
    terms: vec2i,
    // The side of this thread's block, its first term in a step, and its first line in the tile.
    on_left: bool,
    term: i32,
    line: i32,
}

fn work_of(thread: i32, group: i32, part: i32) -> Work {
    let across = (p.n + TILE - 1) / TILE;
    let down = (p.m + TILE - 1) / TILE;
    let batch = group / (across * down);
    let all_terms = select_batch(batch);
    let first = all_terms.x + part * p.chunk;
    let on_left = thread < 128;
    let block = thread & 127;
    // Neighbouring threads fetch neighbouring bytes.
    let along_terms = select(p.right_along_terms, p.left_along_terms, on_left) != 0;
    let at = 4 * select(vec2i(block / (TILE / 4), block % (TILE / 4)), vec2i(block % (STEP / 4), block / (STEP / 4)), along_terms);
    let corner = vec2i(group / across % down, group % across) * TILE;
    return Work(part * p.part_step + batch * p.batch_step, corner, vec2i(first, min(first + p.chunk, all_terms.y)), on_left, at.x, at.y);
}

fn is_idle(group: i32) -> bool { return group / ((p.n + TILE - 1) / TILE * ((p.m + TILE - 1) / TILE)) >= p.batches; }

// The loads of four elements. A software device would take seconds to compile them all written out.
fn loads(whole: bool) -> i32 { return select(4 + select(0, i32(p.zero), SOFTWARE), 1, whole); }

// Four elements from `at`, a term and a line, in the direction `along`.
fn left_quad(at: vec2i, along: vec2i, end: i32) -> vec4<T> {
    var quad = vec4<T>();
    for (var i = 0; i < loads(WHOLE1); i++) {
        let each = at + i * along;
        let place = select(-1, left(each.y, each.x), (each.x < end) & (each.y < p.m));
        if place >= 0 { if WHOLE1 { quad = run1(place, 4)[0]; } else { quad[i] = load1(place); } }
    }
    return quad;
}

// This thread's block of the step from term `start`, as it is stored.
fn fetch(work: Work, start: i32) -> Block {
    var block = Block();
    if work.on_left {
        let along = vec2i(p.left_along_terms, 1 - p.left_along_terms);
        unroll i < 4 { block[i] = left_quad(vec2i(start + work.term, work.corner.x + work.line) + i * along.yx, along, work.terms.y); }
    } else {
        let along = vec2i(p.right_along_terms, 1 - p.right_along_terms);
        unroll i < 4 { block[i] = right_quad(vec2i(start + work.term, work.corner.y + work.line) + i * along.yx, along, work.terms.y); }
    }
    return block;
}

// A fetched block with a term to each vector.
fn by_terms(work: Work, block: Block) -> Block {
    var turned = block;
    if select(p.right_along_terms, p.left_along_terms, work.on_left) != 0 {
        unroll i < 4 { turned[i] = vec4(block[0][i], block[1][i], block[2][i], block[3][i]); }
    }
    return turned;
}

// Writes four results from this row and column of the tile.
fn put(work: Work, at: vec2i, values: vec4<T>) {
    let place = work.corner + at;
    let row = result_row(place.x);
    if (row >= 0) & (place.y < p.n) { put0(work.results + row * p.row_step + place.y, p.n - place.y, values); }
}
