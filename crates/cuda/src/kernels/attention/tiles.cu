// Attention on tensor cores. A block takes 64 queries, and passes over their keys in tiles of 64.

constexpr int TILE = 64;

extern "C" __global__ void __launch_bounds__(128) attend_tiles(const Arguments p) {
    extern __shared__ uint4 memory[];
    const Tile keys = (Tile)memory, values = keys + TILE;
    const Band<TILE> band(p);
    const int batch = band.batch, group = band.group, end = band.end;
    pdl_sync();

    fetch<TILE, DEPTH>(values, p.q.at(batch, band.head, band.top), p.q.strides[2], band.count);
    if (band.start < end) fetch<TILE, DEPTH>(keys, p.k.at(batch, group, band.start), p.k.strides[2], end - band.start);
    await_tiles();
    u32 query[DEPTH / 16][4];
    load_rows(query, values);

    Softmax softmax = band.softmax();
    f32 sums[WIDTH / 8][4] = {};
    for (int first = band.start; first < end; first += TILE) {
        // Values arrive while the scores are worked out, and the next keys while the values are used.
        await_tiles();
        fetch<TILE, WIDTH>(values, p.v.at(batch, group, first), p.v.strides[2], end - first);
        f32 scores[TILE / 8][4] = {};
        dot_lines(scores, query, keys);
        await_tiles();
        if (first + TILE < end) fetch<TILE, DEPTH>(keys, p.k.at(batch, group, first + TILE), p.k.strides[2], end - first - TILE);
        softmax.score(p, scores, first, end, band.is_edge(first, TILE));
        softmax.weigh(p, scores);
        softmax.shrink(sums);
        add_lines(sums, scores, values);
    }
    band.finish(p, softmax, sums);
}
