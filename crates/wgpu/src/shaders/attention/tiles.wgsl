// Flash attention with plain.wgsl, which holds queries and visits keys.

fn held_at(line: i32, feature: i32, second: bool) -> vec4f { return query_at(line, feature); }
fn visited_at(line: i32, feature: i32, second: bool) -> vec4f { return key_at(line, feature); }
fn summed_at(line: i32, feature: i32) -> vec4f { return value_at(line, feature); }

fn run(thread: i32, group: i32, part: i32) {
    let bands = (p.queries + 63) / 64;
    let heads = p.rows / p.queries;
    // Under a causal mask the last queries have the most work, so they start first.
    let first_query = (bands - 1 - group / heads) * 64;
    if first_query < 0 { return; }
    let batch = group % heads / p.heads;
    let head = group % p.heads;
    select_head(batch, head);
    let x = thread & 15;
    let y = thread >> 4u;
    let queries = min(first_query + y + vec4i(0, 16, 32, 48), vec4i(p.queries - 1));
    let end = end_key(min(first_query + 63, p.queries - 1));
    var sums = Totals();
    var peaks = vec4f(LOWEST);
    var totals = vec4f();
    for (var start = first_key(first_query); start < end; start += 64) {
        var scores = products(thread, vec2i(first_query, p.queries), vec2i(start, end), false);
        let keys = start + 4 * x + vec4i(0, 1, 2, 3);
        var tops = peaks;
        unroll i < 4 {
            scores[i] = scored(scores[i], queries[i], keys, first_key(queries[i]), end_key(queries[i]));
            tops[i] = max(tops[i], greatest(scores[i]));
        }
        tops = max_lanes(tops, thread, 16);
        let shrink = weights_of(peaks, tops);
        peaks = tops;
        unroll i < 4 {
            let weights = weights_of(scores[i], vec4f(peaks[i]));
            set_weights(thread, i, weights);
            totals[i] = totals[i] * shrink[i] + dot(weights, vec4f(1.0));
            unroll block < BLOCKS { sums[4 * block + i] *= shrink[i]; }
        }
        accumulate(&sums, thread, vec2i(start, end));
    }
    totals = sum_lanes(totals, thread, 16);
    unroll i < 4 {
        if first_query + y + 16 * i < p.queries {
            unroll block < BLOCKS {
                finish(batch, head, queries[i], 64 * block + 4 * x, sums[4 * block + i], peaks[i], totals[i]);
            }
        }
    }
}
