// Multiplies for tiles.wgsl in registers. A thread has DOWN by ACROSS blocks of four by four results. In each
// step half the threads fetch a block of the left, and half one of the right.

// Four terms of four lines.
alias Block = array<vec4<T>, 4>;

// The left tile and then the right, a term to a row.
var<workgroup> tiles: array<vec4<T>, STEP * (LEFT_LINES + RIGHT_LINES) / 4>;
// Those of this thread's block.
var<private> lines: array<vec4i, 4>;

const RIGHT_TILE = STEP * LEFT_LINES / 4;

// The first term and line of a side's block, for neighbouring threads to fetch neighbouring bytes.
fn block_at(block: i32, count: i32, along_terms: bool) -> vec2i {
    if along_terms { return 4 * vec2i(block % (STEP / 4), block / (STEP / 4)); }
    return 4 * vec2i(block / (count / 4), block % (count / 4));
}

// Writes a block as it was fetched, with a term to each vector.
fn stage(block: Block, start: i32, count: i32, at: vec2i, along_terms: bool) {
    unroll i < 4 {
        var term = block[i];
        if along_terms { term = vec4(block[0][i], block[1][i], block[2][i], block[3][i]); }
        tiles[start + (at.x + i) * (count / 4) + (at.y >> 2u)] = term;
    }
}

fn run(thread: i32, group: i32, part: i32) {
    let work = work_of(group, part);
    if work.is_idle { return; }
    let on_left = thread < STEP * LEFT_LINES / 16;
    let on_right = (thread >= 128) & (thread - 128 < STEP * RIGHT_LINES / 16);
    var at = block_at(thread & 127, RIGHT_LINES, RIGHT_ALONG_TERMS != 0);
    if on_left { at = block_at(thread, LEFT_LINES, LEFT_ALONG_TERMS != 0); }
    if on_left { find_left_lines(work.corner.x + at.y); } else { find_right_lines(work.corner.y + at.y); }
    let x = thread & 15;
    let y = thread >> 4u;
    var totals = array<vec4<T>, 4 * DOWN * ACROSS>();
    var sums = totals;
    var fetched = Block();
    // Each turn fetches the next step, which arrives while it multiplies this one.
    for (var start = work.terms.x - STEP; start < work.terms.y; start += STEP) {
        if on_left { stage(fetched, 0, LEFT_LINES, at, LEFT_ALONG_TERMS != 0); }
        if on_right { stage(fetched, RIGHT_TILE, RIGHT_LINES, at, RIGHT_ALONG_TERMS != 0); }
        workgroupBarrier();
        if on_left { fetched = left_block(start + STEP + at.x, work.terms.y); }
        if on_right { fetched = right_block(start + STEP + at.x, work.terms.y); }
        for (var terms = select(STEP, 0, start >= work.terms.x); terms < STEP; terms += TOGETHER) {
            unroll term < TOGETHER {
                var columns: array<vec4<T>, ACROSS>;
                unroll b < ACROSS {
                    columns[b] = tiles[RIGHT_TILE + (terms + term) * (RIGHT_LINES / 4) + 16 * b + x];
                }
                unroll a < DOWN {
                    let rows = tiles[(terms + term) * (LEFT_LINES / 4) + 16 * a + y];
                    unroll i < 4 {
                        unroll b < ACROSS { sums[(4 * a + i) * ACROSS + b] += rows[i] * columns[b]; }
                    }
                }
            }
        }
        workgroupBarrier();
        // Where there are registers to spare, sums are blocked.
        if DOWN * ACROSS == 1 {
            unroll i < 4 {
                totals[i] += sums[i];
                sums[i] = vec4<T>();
            }
        }
    }
    unroll a < DOWN {
        unroll i < 4 {
            unroll b < ACROSS {
                const sum = (4 * a + i) * ACROSS + b;
                put(work, vec2i(64 * a + 4 * y + i, 64 * b + 4 * x), totals[sum] + sums[sum]);
            }
        }
    }
}
