// Runs gradient.wgsl with plain.wgsl.

var<private> second_start: i32;

fn held_at(line: i32, feature: i32, second: bool) -> vec4f {
    if !second { return query_at(line, feature); }
    let inside = min(feature, (WIDTH - 1) / 4 * 4);
    return select(vec4f(), run6(second_start + line * p.o_line + inside, WIDTH - inside)[0], feature < WIDTH);
}

fn visited_at(line: i32, feature: i32, second: bool) -> vec4f {
    if !second { return key_at(line, feature); }
    return select(vec4f(), value_at(line, feature), feature < WIDTH);
}

fn summed_at(line: i32, feature: i32) -> vec4f { return visited_at(line, feature, OF == 2); }

fn run(thread: i32, group: i32, part: i32) {
    let work = work_of(group);
    if work.held.y == 0 { return; }
    second_start = work.second_start;
    let x = thread & 15;
    let lines = work.held.x + (thread >> 4u) + vec4i(0, 16, 32, 48);
    var sums = Totals();
    for (var head = work.first_head; head < work.first_head + work.heads; head++) {
        starts = starts_for(work, head);
        for (var start = work.visited.x; start < work.visited.y; start += 64) {
            let visited = vec2i(start, work.visited.y);
            let firsts = products(thread, work.held, visited, false);
            var seconds = array<vec4f, 4>();
            if OF != 2 { seconds = products(thread, work.held, visited, true); }
            let others = start + 4 * x + vec4i(0, 1, 2, 3);
            var known = mat4x4f();
            unroll i < 4 { known[i] = statistics(work, head, select(lines[i], others[i], HOLDS_KEYS)); }
            unroll i < 4 {
                var pairs = known;
                if !HOLDS_KEYS { pairs = mat4x4f(known[i], known[i], known[i], known[i]); }
                let scores = scores_of(firsts[i], min(lines[i], work.held.y - 1), others);
                set_weights(thread, i, factors(scores, seconds[i], pairs));
            }
            accumulate(&sums, thread, visited);
        }
    }
    unroll i < 4 { unroll block < BLOCKS { put(work, lines[i], 64 * block + 4 * x, sums[4 * block + i]); } }
}
