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
        // All loads are in flight together, and only one line at a time takes registers in `float32`.
        var k: array<Eight, 4>;
        var v: array<Eight, 4>;
        unroll line < 4 { k[line] = eight_of_key(min(keys[line], end - 1), feature); }
        unroll line < 4 { v[line] = eight_of_value(min(keys[line], end - 1), feature); }
        var weights: array<vec4f, HEADS>;
        unroll line < 4 {
            let key = decoded(k[line], feature);
            unroll head < HEADS { weights[head][line] = dot(q[head][0], key[0]) + dot(q[head][1], key[1]); }
        }
        unroll head < HEADS {
            starts.w = first_starts.w + head * p.mask_head;
            let scores = scored(sum_lanes(weights[head], thread, LANES), query, keys, first, end);
            let peak = max(own[head].peak, greatest(scores));
            let shrink = weight(own[head].peak, peak);
            weights[head] = weights_of(scores, vec4f(peak));
            let total = own[head].total * shrink + dot(weights[head], vec4f(1.0));
            own[head] = Row(own[head].sums * shrink, peak, total);
        }
        unroll line < 4 {
            let value = decoded(v[line], feature);
            unroll head < HEADS { own[head].sums += value * weights[head][line]; }
        }
    }
    unroll head < HEADS {
        if head > 0 { workgroupBarrier(); }
        conclude(thread, (first_head + head) * p.queries + query, part, own[head]);
    }
}
