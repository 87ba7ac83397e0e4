// A direct convolution for conv.wgsl, a thread for each result: for depthwise and other narrow groups, which
// would leave a tile nearly empty. Operands: result, left, right.

fn each(place: i32) {
    let row = place / (p.n * p.batches);
    let terms = select_batch(place / p.n % p.batches);
    var sum = T();
    for (var term = terms.x; term < terms.y; term++) {
        let at = left(row, term);
        sum += select(T(), load1(max(at, 0)), at >= 0) * load2(right(term, place % p.n));
    }
    store0(place, sum);
}
