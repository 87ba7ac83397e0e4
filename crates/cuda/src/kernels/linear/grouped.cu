// Grouped GEMM on tensor cores.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) grouped_gemm(const Arguments p) {
    __shared__ Member members[ROWS];
    const int depth = p.depth, width = p.width, across = (width + LINES - 1) / LINES;
    const int number = blockIdx.x / across, left = blockIdx.x % across * LINES;
    pdl_sync();
    // Members beyond the tile's rows are never used. Loading them too saves waiting for the tile first.
    Member member;
    if (threadIdx.x < ROWS) member = p.members[i64(number) * ROWS + threadIdx.x];
    const Tile tile = p.tiles[number];
    if (tile.rows == 0) return;
    if (threadIdx.x < ROWS) members[threadIdx.x] = member;
    const Line matrix = p.weights.advanced(tile.matrix * p.matrix_step);
#if ACROSS
    Weights weights(matrix, depth, width / CHUNK, left / CHUNK);
#else
    Weights weights(
        [&](int line) { return matrix.advanced(i64(min(left + line, width - 1)) * (depth / CHUNK)); },
        depth / CHUNK);
#endif
    Mainloop loop(depth);
    loop.begin(weights);
    __syncthreads();
    loop.run(weights, Rows(tile.rows, depth, [&](int row) { return p.x + i64(members[row].source) * depth; }),
             tile.rows);

    const int line = left + threadIdx.x / 4 * OWN;
    const bool in_packs = width % OWN == 0 && u64(p.out) % (OWN * sizeof(T)) == 0;
    loop.each_row(line < width ? tile.rows : 0, [&](int row, Pack<f32, OWN> sums) {
        T* const to = p.out + i64(members[row].target) * width + line;
        Pack<u32, BANDS> pairs;
#pragma unroll
        for (int band = 0; band < BANDS; band++)
            pairs.items[band] = pair(sums.items[2 * band], sums.items[2 * band + 1]);
        if (in_packs) return store_pack((u32*)to, pairs);
#pragma unroll
        for (int n = 0; n < OWN; n++) {
            if (line + n < width) to[n] = {u16(pairs.items[n / 2] >> 16 * (n % 2))};
        }
    });
}
