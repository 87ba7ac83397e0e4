// Grouped GEMM for a few rows of each matrix, as in a batch of users. That is bound by the weights, which go
// from memory straight into registers. A block takes LINES lines of one matrix and finds the rows for itself,
// so they need no sorting. SPLIT warps share the terms of a line.

constexpr int THREADS = 128, OWN = 16 * BANDS, LINES = OWN * THREADS / 32 / SPLIT;

extern "C" __global__ void __launch_bounds__(THREADS, BANDS > 2 ? 4 : 6) grouped_gemm(const Arguments p) {
    __shared__ Member members[ROWS];
    __shared__ int count;
    __shared__ f32 partial[SPLIT][8][LINES + 4];
    const int near = threadIdx.x % 4, far = threadIdx.x % 32 / 4, warp = threadIdx.x / 32;
    const int depth = p.depth, width = p.width, height = p.height, chunks = depth / CHUNK;
    const int left = blockIdx.x * LINES, first_line = warp / SPLIT * OWN;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    pdl_sync();
    for (int product = threadIdx.x; product < int(p.products); product += THREADS) {
        I chosen[2];
        p.indices.choose(product, chosen);
        if (chosen[1] != blockIdx.y) continue;
        for (int row = 0, place = atomicAdd(&count, height); row < height; row++)
            members[place + row] = {int(chosen[0]) * height + row, product * height + row};
    }
    __syncthreads();
    if (count == 0) return;

    const Line matrix = p.weights.advanced(blockIdx.y * p.matrix_step + i64(left) * chunks);
    const int present = min(LINES, width - left);
    u32 lines[2 * BANDS];
#pragma unroll
    for (int line = 0; line < 2 * BANDS; line++)
        lines[line] = min(first_line + 8 * line + far, present - 1) * chunks;

    for (int top = 0; top < count; top += 8) {
        const T* const row = top + far < count ? p.x + i64(members[top + far].source) * depth : nullptr;
        f32 sums[BANDS][1][4] = {};
#pragma unroll 1
        for (int first = warp % SPLIT * 4; first < chunks; first += 4 * SPLIT) {
            Chunk weights[2 * BANDS] = {};
            u32 x[1][CHUNK / 2] = {};
            if (const int chunk = first + near; !RAGGED || chunk < chunks) {
#pragma unroll
                for (int line = 0; line < 2 * BANDS; line++) weights[line].load(matrix, lines[line] + chunk);
                if (row) load_run((const u32*)(row + chunk * CHUNK), x[0]);
            }
            multiply_chunks(sums, weights, x);
        }
#pragma unroll
        for (int at = 0; at < 4 * BANDS; at++)
            partial[warp % SPLIT][2 * near + at % 2][first_line + at / 2 * 8 + far] = sums[at / 4][0][at % 4];
        __syncthreads();
        for (int at = threadIdx.x; at < min(8, count - top) * LINES; at += THREADS) {
            f32 sum = 0;
#pragma unroll
            for (int part = 0; part < SPLIT; part++) sum += partial[part][at / LINES][at % LINES];
            if (at % LINES < present)
                p.out[i64(members[top + at / LINES].target) * width + left + at % LINES] = encode<T>(sum);
        }
        __syncthreads();
    }
}
