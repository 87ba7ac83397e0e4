// Multiplies for tiles.wgsl with cooperative matrices: a tile is eight by eight of them. Each of TEAMS
// subgroups has DOWN by four, and any others only fetch.

const SIDE = 8 * SPAN;
// Spare columns spread the terms over the banks, and keep them aligned.
const PITCH = TILE + 8;

// The left tile and then the right, a term to a row.
var<workgroup> tiles: array<Factor, 2 * STEP * PITCH>;
// One matrix of each team, on its way out.
var<workgroup> results: array<f32, TEAMS * SIDE * SIDE>;

fn corner_of(team: i32) -> vec2i { return vec2i(team / 2 * DOWN, team % 2 * 4) * SIDE; }

fn run(thread: i32, group: i32, part: i32) {
    if is_idle(group) { return; }
    let work = work_of(thread, group, part);
    let team = thread / subgroup_width;
    let corner = corner_of(team);
    if thread < SIDE * SIDE { results[thread] = 0.0; }
    workgroupBarrier();
    var sums: array<Sums, 4 * DOWN>;
    unroll a < DOWN { unroll b < 4 { sums[4 * a + b] = coopLoadT<Sums>(&results[0], u32(SIDE)); } }
    var fetched = Block();
    // Each turn fetches the next step, which arrives while it multiplies this one.
    for (var start = work.terms.x - STEP; start < work.terms.y; start += STEP) {
        let block = by_terms(work, fetched);
        let place = (select(STEP, 0, work.on_left) + work.term) * PITCH + work.line;
        unroll i < 4 { unroll j < 4 { tiles[place + i * PITCH + j] = Factor(block[i][j]); } }
        workgroupBarrier();
        fetched = fetch(work, start + STEP);
        if (team < TEAMS) & (start >= work.terms.x) {
            for (var term = 0; term < STEP; term += SIDE) {
                var rights: array<Right, 4>;
                unroll b < 4 { rights[b] = coopLoadT<Right>(&tiles[(STEP + term) * PITCH + corner.y + b * SIDE], u32(PITCH)); }
                unroll a < DOWN {
                    let rows = coopLoad<Left>(&tiles[term * PITCH + corner.x + a * SIDE], u32(PITCH));
                    unroll b < 4 { sums[4 * a + b] = coopMultiplyAdd(rows, rights[b], sums[4 * a + b]); }
                }
            }
        }
        workgroupBarrier();
    }
    unroll a < DOWN {
        unroll b < 4 {
            if team < TEAMS { coopStoreT(sums[4 * a + b], &results[team * SIDE * SIDE], u32(SIDE)); }
            workgroupBarrier();
            for (var at = 4 * thread; at < TEAMS * SIDE * SIDE; at += 1024) {
                let place = corner_of(at / (SIDE * SIDE)) + vec2i(a * SIDE + at / SIDE % SIDE, b * SIDE + at % SIDE);
                put(work, place, vec4f(results[at], results[at + 1], results[at + 2], results[at + 3]));
            }
            workgroupBarrier();
        }
    }
}
