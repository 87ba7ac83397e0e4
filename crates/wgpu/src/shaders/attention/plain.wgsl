// The two products of attention's tiles, in registers. A workgroup holds 64 lines, and visits 64 others at a
// time. Thread `(x, y)` has the held lines `y + 16 i`. Of the visited it has the four from `4 x`, and so of
// each of the BLOCKS of 64 features. Another shader defines `held_at`, `visited_at` and `summed_at`, which
// are like `query_at`.

// Sixteen features of 64 lines, or 64 of sixteen. A spare column spreads lines over the banks.
var<workgroup> held_tile: array<vec4f, 64 * 5>;
var<workgroup> tile: array<vec4f, 64 * 5>;
var<workgroup> weight_tile: array<vec4f, 64 * 17>;

alias Totals = array<vec4f, 4 * BLOCKS>;

// The products of the held lines and the visited ones, each a range. `second` chooses among two of either.
fn products(thread: i32, held: vec2i, visited: vec2i, second: bool) -> array<vec4f, 4> {
    let line = thread >> 2u;
    let quad = thread & 3;
    var sums = array<vec4f, 4>();
    for (var features = 0; features < select(DEPTH, WIDTH, second); features += 16) {
        let feature = features + 4 * quad;
        held_tile[line * 5 + quad] = held_at(min(held.x + line, held.y - 1), feature, second);
        let place = (line & 3) * 16 + (line >> 2u);
        tile[place * 5 + quad] = visited_at(min(visited.x + line, visited.y - 1), feature, second);
        workgroupBarrier();
        unroll step < 4 {
            let at = (thread & 15) * 5 + step;
            let lines = mat4x4f(tile[at], tile[at + 16 * 5], tile[at + 32 * 5], tile[at + 48 * 5]);
            unroll i < 4 { sums[i] += held_tile[((thread >> 4u) + 16 * i) * 5 + step] * lines; }
        }
        workgroupBarrier();
    }
    return sums;
}

fn set_weights(thread: i32, i: i32, weights: vec4f) {
    weight_tile[((thread >> 4u) + 16 * i) * 17 + (thread & 15)] = weights;
}

// Adds the weighted sums of the visited lines.
fn accumulate(sums: ptr<function, Totals>, thread: i32, visited: vec2i) {
    let x = thread & 15;
    let y = thread >> 4u;
    for (var piece = 0; piece < 4; piece++) {
        unroll block < BLOCKS {
            tile[thread] = summed_at(min(visited.x + 16 * piece + y, visited.y - 1), 64 * block + 4 * x);
            workgroupBarrier();
            unroll step < 4 {
                let at = 64 * step + x;
                let lines = mat4x4f(tile[at], tile[at + 16], tile[at + 32], tile[at + 48]);
                unroll i < 4 {
                    (*sums)[4 * block + i] += lines * weight_tile[(y + 16 * i) * 17 + 4 * piece + step];
                }
            }
            workgroupBarrier();
        }
    }
}
