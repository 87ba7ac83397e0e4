// Flash attention with staging.wgsl. Sums must pass through workgroup memory to be rescaled, so a row's peak
// is raised only when a score is SLACK above it, which is rare.

// The exponential of it fits `float16`.
const SLACK = 10.0;

// The first key of the latest step that has raised a peak.
var<workgroup> raised_at: atomic<i32>;

// A row's peak, this lane's total weight, and what the latest step has multiplied the earlier weights by.
struct Softmax { peak: f32, total: f32, shrink: f32 }

// Turns a lane's scores of the keys from `start` into weights.
fn weigh(old: Softmax, row: i32, lane: i32, query: i32, start: i32, all_seen: bool) -> Softmax {
    var scores: array<vec4f, 2 * OCTETS>;
    let own = skip(score_tile(), row, lane * 2 * OCTETS).start;
    unroll i < OCTETS { unroll j < 2 { scores[2 * i + j] = read_cell(own + 2 * i + j); } }
    if all_seen {
        unroll i < OCTETS { unroll j < 2 { scores[2 * i + j] *= bitcast<f32>(p.scale); } }
    } else {
        unroll i < OCTETS {
            unroll j < 2 {
                let keys = start + 4 * (lane * 2 * OCTETS + 2 * i + j) + vec4i(0, 1, 2, 3);
                scores[2 * i + j] = scored(scores[2 * i + j], query, keys, first_key(query), end_key(query));
            }
        }
    }
    var tops = vec4f(LOWEST);
    unroll i < OCTETS { tops = max(tops, max(scores[2 * i], scores[2 * i + 1])); }
    var top = greatest(tops);
    unroll i < LANE_BITS { top = max(top, subgroupShuffleXor(top, 1u << i)); }
    let peak = select(old.peak, top, top > old.peak + SLACK);
    if (peak != old.peak) & (old.total != 0.0) { atomicStore(&raised_at, start); }
    var totals = vec4f();
    unroll i < OCTETS {
        let weights =
            array(weights_of(scores[2 * i], vec4f(peak)), weights_of(scores[2 * i + 1], vec4f(peak)));
        totals += rounded(weights[0]) + rounded(weights[1]);
        stage(skip(weight_tile(), row, (lane * OCTETS + i) * (8 / PACK)), weights);
    }
    let shrink = weight(old.peak, peak);
    return Softmax(peak, old.total * shrink + dot(totals, vec4f(1.0)), shrink);
}

fn run(thread: i32, group: i32, part: i32) {
    let bands = (p.queries + HELD - 1) / HELD;
    let heads = p.rows / p.queries;
    // Under a causal mask the last queries have the most work, so they start first.
    let first_query = (bands - 1 - group / heads) * HELD;
    if first_query < 0 { return; }
    let last_query = min(first_query + HELD, p.queries) - 1;
    let batch = group % heads / p.heads;
    let head = group % p.heads;
    select_head(batch, head);
    let end = end_key(last_query);
    let team = thread / subgroup_width;
    let row = thread / LANES;
    let lane = thread % LANES;
    let query = min(first_query + row, last_query);

    fetch_keys(thread, starts.y, first_key(first_query), end);
    if thread == 0 { atomicStore(&raised_at, -1); }
    let zero = zeros(thread);
    var sums: Totals;
    unroll a < DOWN { unroll b < FEATURES { sums[a * FEATURES + b] = zero; } }
    stage_queries(thread, first_query, p.queries);
    workgroupBarrier();
    var queries: Held;
    hold(&queries, key_tile(), team, DEEP / MATRIX_K);
    workgroupBarrier();
    stage_keys(thread);
    workgroupBarrier();

    var softmax = Softmax(LOWEST, 0.0, 1.0);
    for (var start = first_key(first_query); start < end; start += STEP) {
        fetch_values(thread, starts.z, start, end);
        fetch_keys(thread, starts.y, start + STEP, end);
        score(score_tile(), &queries, key_tile(), team, DEEP / MATRIX_K, zero);
        workgroupBarrier();
        let all_seen =
            (MASK == 0) & (start >= first_key(last_query)) & (start + STEP <= end_key(first_query));
        if has_row(thread) { softmax = weigh(softmax, row, lane, query, start, all_seen); }
        stage_values(thread);
        stage_keys(thread);
        workgroupBarrier();
        if atomicLoad(&raised_at) == start {
            unroll b < FEATURES {
                if multiplies(team) {
                    unroll a < DOWN { store_sums(spilled(team, a), sums[a * FEATURES + b]); }
                }
                workgroupBarrier();
                for (var quad = lane; has_row(thread) & (quad < MATRIX_N / 4); quad += LANES) {
                    let at = skip(score_tile(), row, quad).start;
                    write_cell(at, read_cell(at) * softmax.shrink);
                }
                workgroupBarrier();
                if multiplies(team) {
                    unroll a < DOWN { sums[a * FEATURES + b] = load_sums(spilled(team, a)); }
                }
                workgroupBarrier();
            }
        }
        accumulate(&sums, value_tile(), team);
    }

    var total = softmax.total;
    unroll i < LANE_BITS { total += subgroupShuffleXor(total, 1u << i); }
    unroll b < FEATURES {
        if multiplies(team) { unroll a < DOWN { store_sums(spilled(team, a), sums[a * FEATURES + b]); } }
        workgroupBarrier();
        for (var quad = lane; (row <= last_query - first_query) & (quad < MATRIX_N / 4); quad += LANES) {
            let values = read_cell(skip(score_tile(), row, quad).start);
            finish(batch, head, query, b * MATRIX_N + 4 * quad, values, softmax.peak, total);
        }
        workgroupBarrier();
    }
}
