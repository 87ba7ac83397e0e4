// A GEMV over the matrices of a layer, between a prologue and epilogues. Teams work as in gemv.wgsl, each on
// four points of a branch, for all its taps. The teams of a workgroup make up a unit, and a workgroup takes
// `p.repeats` units after one prologue. Generated code defines `prologue`, `features`, `branch_of`, `fetch`
// and `epilogue`.

const starts = vec2i();

struct Tap {
    matrix: i32,
    first: i32,
    steps: vec2i,
}

struct Branch {
    index: i32,
    first_unit: i32,
    points: i32,
    inner: i32,
    is_pair: bool,
    one: Tap,
    other: Tap,
}

fn columns_of(tap: Tap, outer: vec4i, inner: vec4i) -> vec4i {
    return tap.first + outer * tap.steps.x + inner * tap.steps.y;
}

fn run_unit(thread: i32, first_row: i32, unit: i32) {
    let branch = branch_of(unit);
    let is_pair = (TAPS == 2) & branch.is_pair;
    let first_point = ((unit - branch.first_unit) * (256 / p.lanes) + thread / p.lanes) * 4;
    let points = min(first_point + vec4i(0, 1, 2, 3), vec4i(branch.points - 1));
    let outer = vec4i(vec4u(points) / u32(branch.inner));
    let inner = points - outer * branch.inner;
    let lane = thread & (p.lanes - 1);
    var one = Totals();
    var other = Totals();
    for (var chunk = lane; chunk < p.chunks; chunk += p.lanes) {
        // The loads of both taps are in flight together.
        let chunks = fetch(branch.one.matrix, columns_of(branch.one, outer, inner), chunk);
        var more = Chunks();
        if is_pair { more = fetch(branch.other.matrix, columns_of(branch.other, outer, inner), chunk); }
        accumulate(&one, first_row, chunks, chunk);
        if is_pair { accumulate(&other, first_row, more, chunk); }
    }
    // Every lane gets all totals, and the first ones finish a point each.
    let point = lane & 3;
    var taps = vec2f();
    unroll row < ROWS {
        var totals = vec2f(sum_lanes(one[row], thread, p.lanes)[point], 0.0);
        if is_pair { totals.y = sum_lanes(other[row], thread, p.lanes)[point]; }
        if lane / 4 == row { taps = totals; }
    }
    if (lane / 4 < min(ROWS, p.m - first_row)) & (first_point + point < branch.points) {
        epilogue(branch.index, vec3i(first_row + lane / 4, outer[point], inner[point]), taps);
    }
}

fn run(thread: i32, group: i32, part: i32) {
    // Workgroups that read the same columns are neighbours, and so find them in the cache.
    let bands = (p.m + ROWS - 1) / ROWS;
    let first_row = group % bands * ROWS;
    let first_unit = group / bands * p.repeats;
    if first_unit >= p.units { return; }
    prologue(thread, first_row, first_unit == 0);
    for (var unit = first_unit; unit < min(first_unit + p.repeats, p.units); unit++) {
        run_unit(thread, first_row, unit);
    }
}
