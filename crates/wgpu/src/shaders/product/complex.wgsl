// What tiles.wgsl does, for complex numbers, with a thread to each result.

fn each(place: i32) {
    let terms = select_batch(place / (p.m * p.n));
    let row = left_line(place / p.n % p.m);
    let column = right_line(place % p.n);
    var total = vec2f();
    for (var start = terms.x; start < terms.y; start += 256) {
        var sum = vec2f();
        for (var term = start; term < min(start + 256, terms.y); term++) {
            sum +=
                multiply_c64(load1(left_at(row, left_term(term))), load2(right_at(column, right_term(term))));
        }
        total = fit_c64(total + sum);
    }
    store0(place, total);
}
