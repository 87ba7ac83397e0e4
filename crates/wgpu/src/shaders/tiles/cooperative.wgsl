// Multiplies for tiles.wgsl with matrices.wgsl. The teams stand in ranks of ABREAST, and each has DOWN by
// ACROSS matrices of sums. Workgroup memory holds STAGES steps of STAGE_CELLS each: the left tile, then the
// right.

fn run(thread: i32, group: i32, part: i32) {
    let work = work_of(group, part);
    if work.is_idle { return; }
    find_left_lines(thread, work.corner.x);
    find_right_lines(thread, work.corner.y);
    fetch_left(thread, work.corner.x, work.terms.x, work.terms.y);
    fetch_right(thread, work.corner.y, work.terms.x, work.terms.y);
    let team = thread / subgroup_width;
    let corner = vec2i(team / ABREAST * DOWN * MATRIX_M, team % ABREAST * ACROSS * MATRIX_N);
    let zero = zeros(thread);
    var sums: array<Sums, DOWN * ACROSS>;
    unroll a < DOWN { unroll b < ACROSS { sums[a * ACROSS + b] = zero; } }
    var front = 0;
    stage_left(thread, front);
    stage_right(thread, front);
    workgroupBarrier();
    // Each turn fetches the next step, which arrives while it multiplies this one.
    for (var start = work.terms.x; start < work.terms.y; start += STEP) {
        fetch_left(thread, work.corner.x, start + STEP, work.terms.y);
        fetch_right(thread, work.corner.y, start + STEP, work.terms.y);
        if multiplies(team) {
            let rows = left_skip(left_tile(front), corner.x, 0);
            let columns = right_skip(right_tile(front), corner.y, 0);
            unroll slice < SLICES {
                var rights: array<Right, ACROSS * PLANES>;
                unroll b < ACROSS {
                    let tile = right_skip(columns, b * MATRIX_N, slice * MATRIX_K);
                    unroll plane < PLANES {
                        rights[b * PLANES + plane] = load_right(tile, plane, RIGHT_ALONG_TERMS != 0);
                    }
                }
                unroll a < DOWN {
                    let tile = left_skip(rows, a * MATRIX_M, slice * MATRIX_K);
                    var lefts: array<Left, PLANES>;
                    unroll plane < PLANES { lefts[plane] = load_left(tile, plane, LEFT_ALONG_TERMS != 0); }
                    unroll turn < PASSES {
                        unroll b < ACROSS {
                            const at = a * ACROSS + b;
                            sums[at] =
                                coopMultiplyAdd(lefts[turn % 2], rights[b * PLANES + turn / 2], sums[at]);
                        }
                    }
                }
            }
        }
        if STAGES == 1 { workgroupBarrier(); } else { front = STAGE_CELLS - front; }
        stage_left(thread, front);
        stage_right(thread, front);
        workgroupBarrier();
    }
    // A row of each team's matrices at a time passes through the cells.
    const QUADS = RIGHT_LINES / 4;
    let results = sum_tile(0, RIGHT_LINES);
    let own = skip(results, team / ABREAST * MATRIX_M, corner.y / 4);
    unroll a < DOWN {
        if multiplies(team) {
            unroll b < ACROSS { store_sums(skip(own, 0, b * MATRIX_N / 4), sums[a * ACROSS + b]); }
        }
        workgroupBarrier();
        for (var line = thread / QUADS; line < TEAMS / ABREAST * MATRIX_M; line += THREADS / QUADS) {
            let row = (line / MATRIX_M * DOWN + a) * MATRIX_M + line % MATRIX_M;
            put(work, vec2i(row, thread % QUADS * 4), read_cell(skip(results, line, thread % QUADS).start));
        }
        workgroupBarrier();
    }
}
