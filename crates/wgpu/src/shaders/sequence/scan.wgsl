// Scans `[outer, p.size, p.inner]`, one thread to a chunk of 256 steps.
// Operands: result, input, what precedes each chunk. With `p.totals` the result is the chunks' folds.

fn each(place: i32) {
    let chunk = place / p.inner % p.chunks;
    let start = place / p.inner / p.chunks * p.size * p.inner + place % p.inner;
    var before = identity();
    if (p.chunks > 1) & (p.totals == 0) { before = load2(place); }
    var total = identity();
    for (var step = chunk * 256; step < min(chunk * 256 + 256, p.size); step++) {
        let at = start + select(step, p.size - 1 - step, p.reverse != 0) * p.inner;
        let next = combine(total, load1(at));
        if p.totals == 0 { store0(at, combine(before, select(total, next, p.inclusive != 0))); }
        total = next;
    }
    if p.totals != 0 { store0(place, total); }
}
