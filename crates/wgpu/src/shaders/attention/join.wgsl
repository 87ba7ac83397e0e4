// Finishes one query's attention from the unfinished rows of its parts, which are operand 2.

fn run(thread: i32, row: i32, unused: i32) {
    if row >= p.rows { return; }
    var own = Row(mat2x4f(), LOWEST, 0.0);
    for (var part = thread / LANES; part < p.parts; part += TEAMS) {
        let at = (row * p.parts + part) * UNFINISHED;
        let weights = run2(at + 8 * LANES, 4)[0];
        let first = at + thread % LANES * 8;
        own = merged(own, Row(mat2x4f(run2(first, 4)[0], run2(first + 4, 4)[0]), weights.x, weights.y));
    }
    conclude(thread, row, 0, own);
}
