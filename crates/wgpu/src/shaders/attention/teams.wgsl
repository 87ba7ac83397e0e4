// For attention with few queries. A workgroup has teams of LANES threads that each hold eight features. With
// SPLIT the result is unfinished rows, one for each part of the keys: the sums of LANES times eight features,
// then the greatest score and the total weight.

const TEAMS = 256 / LANES;
const UNFINISHED = 8 * LANES + 4;

struct Row { sums: mat2x4f, peak: f32, total: f32 }

var<workgroup> team_sums: array<vec4f, 512>;
var<workgroup> team_weights: array<vec2f, TEAMS>;

fn merged(a: Row, b: Row) -> Row {
    let peak = max(a.peak, b.peak);
    let shares = vec2f(weight(a.peak, peak), weight(b.peak, peak));
    return Row(a.sums * shares.x + b.sums * shares.y, peak, a.total * shares.x + b.total * shares.y);
}

// Joins what the teams have for row `row` of all the queries, and writes it.
fn conclude(thread: i32, row: i32, part: i32, own: Row) {
    team_sums[2 * thread] = own.sums[0];
    team_sums[2 * thread + 1] = own.sums[1];
    if thread % LANES == 0 { team_weights[thread / LANES] = vec2f(own.peak, own.total); }
    workgroupBarrier();
    if thread >= 2 * LANES { return; }
    var peak = LOWEST;
    for (var team = 0; team < TEAMS; team++) { peak = max(peak, team_weights[team].x); }
    var sums = vec4f();
    var total = 0.0;
    for (var team = 0; team < TEAMS; team++) {
        let share = weight(team_weights[team].x, peak);
        sums += team_sums[team * 2 * LANES + thread] * share;
        total += team_weights[team].y * share;
    }
    if SPLIT == 0 {
        finish(row / p.queries / p.heads, row / p.queries % p.heads, row % p.queries, 4 * thread, sums, peak,
            total);
        return;
    }
    let at = (row * p.parts + part) * UNFINISHED;
    put0(at + 4 * thread, 4, sums);
    if thread == 0 { put0(at + 8 * LANES, 4, vec4f(peak, total, 0.0, 0.0)); }
}
