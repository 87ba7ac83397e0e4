// Attention of one query to one part of its keys (flash decoding), for HEADS that share those (GQA), so that
// they are loaded and decoded once. Each team takes four keys at a time.

fn run(thread: i32, band: i32, part: i32) {
    if band * HEADS >= p.rows { return; }
    let query = band % p.queries;
    let first_head = band / p.queries * HEADS;
    select_head(first_head / p.heads, first_head % p.heads);
    let seen = max(0, end_key(query) - first_key(query));
    let each = (seen + p.parts - 1) / p.parts;
    let first = first_key(query) + part * each;
    let end = min(first + each, end_key(query));
    let feature = thread % LANES * 8;
    let first_starts = starts;
    var q: array<mat2x4f, HEADS>;
    var own: array<Row, HEADS>;
    unroll head < HEADS {
        starts.x = first_starts.x + head * p.q_head;
        q[head] = mat2x4f(query_at(query, feature), query_at(query, feature + 4));
        own[head].peak = LOWEST;
    }
    for (var start = first; start < end; start += 4 * TEAMS) {
        let keys = start + thread / LANES + vec4i(0, 1, 2, 3) * TEAMS;
        var k: array<mat4x4f, 2>;
        var v: array<mat4x4f, 2>;
        unroll line < 4 {
            let key = eight_of_key(min(keys[line], end - 1), feature);
            let value = eight_of_value(min(keys[line], end - 1), feature);
            unroll half < 2 {
                k[half][line] = key[half];
                v[half][line] = value[half];
            }
        }
        unroll head < HEADS {
            starts.w = first_starts.w + head * p.mask_head;
            let products = sum_lanes(q[head][0] * k[0] + q[head][1] * k[1], thread, LANES);
            let scores = scored(products, query, keys, first, end);
            let peak = max(own[head].peak, greatest(scores));
            let shrink = weight(own[head].peak, peak);
            let weights = weights_of(scores, vec4f(peak));
            let sums = own[head].sums * shrink + mat2x4f(v[0] * weights, v[1] * weights);
            own[head] = Row(sums, peak, own[head].total * shrink + dot(weights, vec4f(1.0)));
        }
    }
    unroll head < HEADS {
        if head > 0 { workgroupBarrier(); }
        conclude(thread, (first_head + head) * p.queries + query, part, own[head]);
    }
}
