// Flash attention on tensor cores. A block takes ROWS queries, and passes over their keys in tiles of KEYS.

extern "C" __global__ void __launch_bounds__(THREADS, TF32 ? 2 : 1) attend_tiles(const Arguments p) {
    extern __shared__ uint4 memory[];
    const Tile keys = (Tile)memory, values = keys + KEYS;
    Band<ROWS> band(p);
    pdl_sync();
    band.narrow(p);
    const int batch = band.batch, group = band.group, end = band.end;

    // Queries that move to registers pass through the room of the values.
    const Tile queries = RESIDENT ? values + KEYS : values;
    const auto fetch_keys = [&](int first) {
        if (first < end) fetch<KEYS, DEPTH>(keys, p.k.at(batch, group, first), p.k.strides[2], end - first);
    };
    fetch<ROWS, DEPTH>(queries, p.q.at(batch, band.head, band.top), p.q.strides[2], band.count);
    fetch_keys(band.start);
    await_factors<ROWS, DEPTH>(queries);
    Held<DEPTH> query(queries);

    Softmax softmax = band.softmax();
    f32 sums[WIDTH / 8][4] = {};
    for (int first = band.start; first < end; first += KEYS) {
        // Values arrive while the scores are worked out, and the next keys while the values are used.
        await_factors<KEYS, DEPTH>(keys);
        fetch<KEYS, WIDTH>(values, p.v.at(batch, group, first), p.v.strides[2], end - first);
        f32 scores[KEYS / 8][4] = {};
        query.dot_lines(scores, keys);
        await_factors<KEYS, WIDTH>(values);
        fetch_keys(first + KEYS);
        softmax.score(p, scores, first, end, band.is_edge(first, KEYS));
        softmax.weigh(p, scores);
        softmax.shrink(sums);
        add_lines(sums, scores, values);
    }
    band.finish(p, softmax, sums);
}
