// Runs gradient.wgsl with staging.wgsl. After the scores come the products of the second arrays, and then the
// statistics of the visited lines if those are queries.

var<private> fetched_statistics: vec4f;

fn second_tile() -> Tile { return sum_tile(skip(score_tile(), HELD, 0).start, STEP); }
fn statistics_cell(line: i32) -> i32 { return skip(second_tile(), HELD, line).start; }

fn stage_seconds(thread: i32, work: Work) {
    unroll i < SECOND_PIECES {
        let at = piece_at(thread, i, WIDE);
        let place = work.second_start + min(work.held.x + at.x, work.held.y - 1) * p.o_line + at.y;
        var octet = Octet();
        if (WIDE == WIDTH) | (at.y < WIDTH) { octet = octet6(place, WIDTH - at.y); }
        stage_piece(factor_tile(0, WIDE), HELD, thread, i, WIDE, octet, VERBATIM6);
    }
}

// A step is a head of the queries, and the first line that is visited.
fn fetch(thread: i32, work: Work, step: vec2i) {
    let head = min(step.x, work.first_head + work.heads - 1);
    fetch_keys(thread, starts_for(work, head).y, step.y, work.visited.y);
    fetch_values(thread, starts_for(work, head).z, step.y, work.visited.y);
    if HOLDS_KEYS { fetched_statistics = statistics(work, head, step.y + thread % STEP); }
}

fn weigh(work: Work, row: i32, lane: i32, start: i32, own: vec4f) {
    let line = min(work.held.x + row, work.held.y - 1);
    let all_met = (MASK == 0) & (start >= reach(work.held.y - 1).x) & (start + STEP <= reach(work.held.x).y);
    unroll i < OCTETS {
        var weights: array<vec4f, 2>;
        unroll j < 2 {
            let quad = 2 * (lane * OCTETS + i) + j;
            let products = read_cell(skip(score_tile(), row, quad).start);
            var scores = products * bitcast<f32>(p.scale);
            if !all_met { scores = scores_of(products, line, start + 4 * quad + vec4i(0, 1, 2, 3)); }
            var known = mat4x4f(own, own, own, own);
            if HOLDS_KEYS { unroll pair < 4 { known[pair] = read_cell(statistics_cell(4 * quad + pair)); } }
            weights[j] = factors(scores, read_cell(skip(second_tile(), row, quad).start), known);
        }
        stage(skip(weight_tile(), row, (lane * OCTETS + i) * (8 / PACK)), weights);
    }
}

fn run(thread: i32, group: i32, part: i32) {
    let work = work_of(group);
    if work.held.y == 0 { return; }
    let team = thread / subgroup_width;
    let row = thread / LANES;
    let lane = thread % LANES;
    var step = vec2i(work.first_head, work.visited.x);
    fetch(thread, work, step);
    var own = vec4f();
    if !HOLDS_KEYS { own = statistics(work, work.head, work.held.x + row); }

    let zero = zeros(thread);
    var sums: Totals;
    unroll a < DOWN { unroll b < FEATURES { sums[a * FEATURES + b] = zero; } }
    var firsts: Held;
    var seconds: Held;
    starts = starts_for(work, work.first_head);
    stage_queries(thread, work.held.x, work.held.y);
    workgroupBarrier();
    hold(&firsts, key_tile(), team, DEEP / MATRIX_K);
    workgroupBarrier();
    if OF != 2 {
        stage_seconds(thread, work);
        workgroupBarrier();
        hold(&seconds, factor_tile(0, WIDE), team, WIDE / MATRIX_K);
        workgroupBarrier();
    }

    while (step.x < work.first_head + work.heads) & (step.y < work.visited.y) {
        stage_keys(thread);
        stage_values(thread);
        if HOLDS_KEYS & (thread < STEP) { write_cell(statistics_cell(thread), fetched_statistics); }
        workgroupBarrier();
        let next =
            select(vec2i(step.x + 1, work.visited.x), step + vec2i(0, STEP), step.y + STEP < work.visited.y);
        fetch(thread, work, next);
        score(score_tile(), &firsts, key_tile(), team, DEEP / MATRIX_K, zero);
        if OF != 2 { score(second_tile(), &seconds, value_tile(), team, WIDE / MATRIX_K, zero); }
        workgroupBarrier();
        starts = starts_for(work, step.x);
        if has_row(thread) { weigh(work, row, lane, step.y, own); }
        workgroupBarrier();
        if OF == 2 { accumulate(&sums, value_tile(), team); } else { accumulate(&sums, key_tile(), team); }
        workgroupBarrier();
        step = next;
    }

    unroll b < FEATURES {
        if multiplies(team) { unroll a < DOWN { store_sums(spilled(team, a), sums[a * FEATURES + b]); } }
        workgroupBarrier();
        for (var quad = lane; has_row(thread) & (quad < MATRIX_N / 4); quad += LANES) {
            put(work, work.held.x + row, b * MATRIX_N + 4 * quad,
                read_cell(skip(score_tile(), row, quad).start));
        }
        workgroupBarrier();
    }
}
