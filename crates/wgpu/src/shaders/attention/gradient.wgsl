// A pass of flash attention's backward pass, with no atomics. It computes the gradient OF the queries (0),
// keys (1) or values (2). A workgroup holds HELD of their lines, and visits the other side's.
//
// Each side has a first and a second array: queries and cotangents, or keys and values. Operands: the
// gradient, the statistics, the first held array, the two visited ones, the mask, the second held array. So
// the shaders before this one take the held side for the queries and the visited one for keys and values,
// whichever they are.

const HOLDS_KEYS = OF != 0;
// The features of the gradient.
const LENGTH = select(DEPTH, WIDTH, OF == 2);

struct Work {
    batch: i32,
    head: i32,
    // The ranges of the held lines, and of those that any of them meets.
    held: vec2i,
    visited: vec2i,
    // The heads of the queries.
    first_head: i32,
    heads: i32,
    second_start: i32,
}

fn held_heads() -> i32 { return select(p.heads, p.heads / p.sharing, HOLDS_KEYS); }
fn held_lines() -> i32 { return select(p.queries, p.keys, HOLDS_KEYS); }

// The queries that see a key by position.
fn first_query(key: i32) -> i32 { return max(0, key - (p.keys - p.queries) - p.after); }
fn end_query(key: i32) -> i32 { return clamp(key - (p.keys - p.queries) + p.before + 1, 0, p.queries); }

// The lines that a held one meets.
fn reach(line: i32) -> vec2i {
    return select(vec2i(first_key(line), end_key(line)), vec2i(first_query(line), end_query(line)),
        HOLDS_KEYS);
}

// There is none if no line is held.
fn work_of(group: i32) -> Work {
    let all_heads = p.rows / p.queries / p.heads * held_heads();
    let bands = (held_lines() + HELD - 1) / HELD;
    if group / all_heads >= bands { return Work(); }
    // Under a causal mask the last queries and the first keys have the most work, so they start first.
    let first = select(bands - 1 - group / all_heads, group / all_heads, HOLDS_KEYS) * HELD;
    let held = vec2i(first, min(first + HELD, held_lines()));
    let batch = group % all_heads / held_heads();
    let head = group % held_heads();
    let heads = select(1, p.sharing, HOLDS_KEYS);
    let visited = vec2i(reach(held.x).x, reach(held.y - 1).y);
    return Work(batch, head, held, visited, head * heads, heads, batch * p.o_batch + head * p.o_head);
}

// Where the arrays start for this head of the queries.
fn starts_for(work: Work, head: i32) -> vec4i {
    let visited = select(head / p.sharing, head, HOLDS_KEYS);
    return starts_of(work.batch, vec4i(work.head, visited, visited, head));
}

fn statistics(work: Work, head: i32, query: i32) -> vec4f {
    return run1(4 * ((work.batch * p.heads + head) * p.queries + min(query, p.queries - 1)), 4)[0];
}

// The scores of a held line with four visited ones, from their products.
fn scores_of(products: vec4f, line: i32, others: vec4i) -> vec4f {
    let in_reach = (others >= vec4i(reach(line).x)) & (others < vec4i(reach(line).y));
    if HOLDS_KEYS { return masked(products, others, vec4i(line), in_reach); }
    return masked(products, vec4i(line), others, in_reach);
}

// What four visited lines count in the gradient. `seconds` are the products of the second arrays, and the
// columns of `known` the statistics of the four pairs' queries.
fn factors(scores: vec4f, seconds: vec4f, known: mat4x4f) -> vec4f {
    let by_kind = transpose(known);
    let weights = weights_of(scores, by_kind[0]) * by_kind[1];
    if OF == 2 { return weights; }
    return weights * (seconds - by_kind[2]);
}

fn put(work: Work, line: i32, feature: i32, sums: vec4f) {
    if (line >= work.held.y) | (feature >= LENGTH) { return; }
    let at = ((work.batch * held_lines() + line) * held_heads() + work.head) * LENGTH + feature;
    put0(at, LENGTH - feature, sums * select(bitcast<f32>(p.scale), 1.0, OF == 2));
}
