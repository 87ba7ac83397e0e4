// Multiplies for tiles.wgsl. A thread has SPAN by SPAN blocks of four by four results.

const QUADS = TILE / 4;

// The left tile and then the right, a term to a row.
var<workgroup> tiles: array<vec4<T>, 2 * STEP * QUADS>;

fn run(thread: i32, group: i32, part: i32) {
    if is_idle(group) { return; }
    let work = work_of(thread, group, part);
    let x = thread & 15;
    let y = thread >> 4u;
    var totals = array<vec4<T>, 4 * SPAN * SPAN>();
    var sums = totals;
    var fetched = Block();
    // Each turn fetches the next step, which arrives while it multiplies this one.
    for (var start = work.terms.x - STEP; start < work.terms.y; start += STEP) {
        let block = by_terms(work, fetched);
        unroll i < 4 { tiles[(select(STEP, 0, work.on_left) + work.term + i) * QUADS + (work.line >> 2u)] = block[i]; }
        workgroupBarrier();
        fetched = fetch(work, start + STEP);
        for (var terms = select(STEP, 0, start >= work.terms.x); terms < STEP; terms += 4) {
            unroll term < 4 {
                var lines: array<vec4<T>, SPAN>;
                unroll b < SPAN { lines[b] = tiles[(STEP + terms + term) * QUADS + 16 * b + x]; }
                unroll a < SPAN {
                    let rows = tiles[(terms + term) * QUADS + 16 * a + y];
                    unroll i < 4 { unroll b < SPAN { sums[(4 * a + i) * SPAN + b] += rows[i] * lines[b]; } }
                }
            }
        }
        workgroupBarrier();
        // Where there are registers to spare, sums are blocked.
        if SPAN == 1 {
            unroll i < 4 {
                totals[i] += sums[i];
                sums[i] = vec4<T>();
            }
        }
    }
    unroll a < SPAN {
        unroll i < 4 {
            unroll b < SPAN {
                const at = (4 * a + i) * SPAN + b;
                put(work, vec2i(64 * a + 4 * y + i, 64 * b + 4 * x), totals[at] + sums[at]);
            }
        }
    }
}
