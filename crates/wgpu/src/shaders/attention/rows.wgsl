// Attention of one query to one part of its keys. Each team takes four keys at a time.

fn run(thread: i32, row: i32, part: i32) {
    if row >= p.rows { return; }
    let query = row % p.queries;
    select_head(row / p.queries / p.heads, row / p.queries % p.heads);
    let seen = max(0, end_key(query) - first_key(query));
    let each = (seen + p.parts - 1) / p.parts;
    let first = first_key(query) + part * each;
    let end = min(first + each, end_key(query));
    let feature = thread % LANES * 4;
    let q = query_at(query, feature);
    var own = Row(vec4f(), LOWEST, 0.0);
    for (var start = first; start < end; start += 4 * TEAMS) {
        let keys = start + thread / LANES + vec4i(0, 1, 2, 3) * TEAMS;
        let at = min(keys, vec4i(end - 1));
        let k = mat4x4f(key_at(at.x, feature), key_at(at.y, feature), key_at(at.z, feature),
            key_at(at.w, feature));
        let v = mat4x4f(value_at(at.x, feature), value_at(at.y, feature), value_at(at.z, feature),
            value_at(at.w, feature));
        let scores = scored(sum_lanes(q * k, thread, LANES), query, keys, first, end);
        let peak = max(own.peak, greatest(scores));
        let shrink = weight(own.peak, peak);
        let weights = weights_of(scores, vec4f(peak));
        own = Row(own.sums * shrink + v * weights, peak, own.total * shrink + dot(weights, vec4f(1.0)));
    }
    conclude(thread, row, part, own);
}
