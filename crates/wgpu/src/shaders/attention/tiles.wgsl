// Attention for many queries: 64 of them to a workgroup, against 64 keys at a time. Thread `(x, y)` has the
// queries `y + 16 i`; of the keys it has the four from `4 x`, and so of each of the BLOCKS of 64 features.

// Sixteen features of 64 lines, or 64 of sixteen. A spare column spreads lines over the banks.
var<workgroup> query_tile: array<vec4f, 64 * 5>;
var<workgroup> tile: array<vec4f, 64 * 5>;
var<workgroup> weight_tile: array<vec4f, 64 * 17>;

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
    var sums = array<vec4f, 4 * BLOCKS>();
    var peaks = vec4f(LOWEST);
    var totals = vec4f();
    for (var start = first_key(first_query); start < end; start += 64) {
        var scores = array<vec4f, 4>();
        for (var features = 0; features < DEPTH; features += 16) {
            let line = thread >> 2u;
            let quad = thread & 3;
            query_tile[line * 5 + quad] = query_at(min(first_query + line, p.queries - 1), features + 4 * quad);
            tile[((line & 3) * 16 + (line >> 2u)) * 5 + quad] = key_at(min(start + line, end - 1), features + 4 * quad);
            workgroupBarrier();
            unroll step < 4 {
                let keys = mat4x4f(tile[x * 5 + step], tile[(x + 16) * 5 + step], tile[(x + 32) * 5 + step], tile[(x + 48) * 5 + step]);
                unroll i < 4 { scores[i] += query_tile[(y + 16 * i) * 5 + step] * keys; }
            }
            workgroupBarrier();
        }
        var tops = peaks;
        unroll i < 4 {
            scores[i] = scored(scores[i], queries[i], start + 4 * x + vec4i(0, 1, 2, 3), first_key(queries[i]), end_key(queries[i]));
            tops[i] = max(tops[i], greatest(scores[i]));
        }
        tops = max_lanes(tops, thread, 16);
        let shrink = weights_of(peaks, tops);
        peaks = tops;
        unroll i < 4 {
            let weights = weights_of(scores[i], vec4f(peaks[i]));
            weight_tile[(y + 16 * i) * 17 + x] = weights;
            totals[i] = totals[i] * shrink[i] + dot(weights, vec4f(1.0));
            unroll block < BLOCKS { sums[4 * block + i] *= shrink[i]; }
        }
        for (var piece = 0; piece < 4; piece++) {
            unroll block < BLOCKS {
                tile[thread] = value_at(min(start + 16 * piece + y, end - 1), 64 * block + 4 * x);
                workgroupBarrier();
                unroll step < 4 {
                    let values = mat4x4f(tile[64 * step + x], tile[64 * step + 16 + x], tile[64 * step + 32 + x], tile[64 * step + 48 + x]);
                    unroll i < 4 { sums[4 * block + i] += values * weight_tile[(y + 16 * i) * 17 + 4 * piece + step]; }
                }
                workgroupBarrier();
            }
        }
    }
    totals = sum_lanes(totals, thread, 16);
    unroll i < 4 {
        if first_query + y + 16 * i < p.queries {
            unroll block < BLOCKS { finish(batch, head, queries[i], 64 * block + 4 * x, sums[4 * block + i], peaks[i], totals[i]); }
        }
    }
}
