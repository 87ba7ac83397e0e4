// A direct convolution for conv.wgsl, a thread for each result: for depthwise and other narrow groups, which
// would leave a tile nearly empty. Operands: result, left, right.

fn each(place: i32) {
    let terms = select_batch(place / p.n % p.batches);
    let row = left_line(place / (p.n * p.batches));
    let column = right_line(place % p.n);
    var sum = T();
    for (var term = terms.x; term < terms.y; term++) {
        let at = left_at(row, left_term(term));
        sum += select(T(), load1(max(at, 0)), at >= 0) * load2(right_at(column, right_term(term)));
    }
    store0(place, sum);
}
