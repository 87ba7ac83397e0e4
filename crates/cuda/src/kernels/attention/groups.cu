// Attention for few queries, on tensor cores. The heads that share keys are rows of one product, so the keys
// are read once, straight into registers. A block takes 16 such rows and one split of the keys.

constexpr int WARPS = 4, KEY_RUNS = (DEPTH + 31) / 32, VALUE_RUNS = (WIDTH + 63) / 64;

extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_groups(const Arguments p) {
    extern __shared__ f32 unfinished[];
    const int near = threadIdx.x % 4, far = threadIdx.x % 32 / 4, warp = threadIdx.x / 32;
    const int splits = p.splits, sharing = p.sharing, all_rows = sharing * int(p.queries), bands = (all_rows + 15) / 16;
    const int top = blockIdx.x % bands * 16, split = blockIdx.x / bands % splits, rows = min(all_rows - top, 16);
    const int groups = int(p.heads) / sharing, group = blockIdx.x / bands / splits % groups, batch = blockIdx.x / bands / splits / groups;
    const int first = p.first_key(top / sharing), seen = max(0, p.end_key((top + rows - 1) / sharing) - first);
    const int each = (seen + 16 * splits - 1) / (16 * splits) * 16, start = first + split * each, end = min(start + each, first + seen);
    const Cache<DEPTH> keys(p, p.k, 0, batch, group);
    const Cache<WIDTH> values(p, p.v, 1, batch, group);
    if (threadIdx.x == 0) {
        const int count = min(max(end - start, 0), 128);
        keys.prefetch_lines(start, count);
        values.prefetch_lines(start, count);
    }
    Softmax softmax;
    softmax.batch = batch;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = top + min(far + 8 * half, rows - 1);
        softmax.heads[half] = group * sharing + row % sharing, softmax.queries[half] = row / sharing;
    }
    pdl_sync();

    Pack<u32, 4> query[2][KEY_RUNS];
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int run = 0; run < KEY_RUNS; run++) query[half][run] = eight<DEPTH>(p.q.at(batch, softmax.heads[half], softmax.queries[half]), 32 * run + 8 * near);
    }
    f32 sums[8 * VALUE_RUNS][4] = {};
    for (int base = start + 16 * warp; base < end; base += 16 * WARPS) {
        Pack<u32, 4> key[2][KEY_RUNS], value[4][VALUE_RUNS];
#pragma unroll
        for (int at = 0; at < 2 * KEY_RUNS; at++) {
            key[at % 2][at / 2] = keys.eight_of(min(base + at % 2 * 8 + far, end - 1), at / 2 * 32, 8 * near);
        }
#pragma unroll
        for (int at = 0; at < 4 * VALUE_RUNS; at++) {
            const int line = base + at % 4 / 2 * 8 + 2 * near + at % 2;
            value[at % 4][at / 4] = values.eight_of(min(line, end - 1), at / 4 * 64, 8 * far);
        }
        f32 scores[2][4] = {};
#pragma unroll
        for (int step = 0; step < 2 * KEY_RUNS; step++) {
            const int run = step / 2, word = step % 2 * 2;
            const u32 a[4] = {query[0][run].items[word], query[1][run].items[word], query[0][run].items[word + 1], query[1][run].items[word + 1]};
#pragma unroll
            for (int n = 0; n < 2; n++) multiply_add(scores[n], a, key[n][run].items[word], key[n][run].items[word + 1]);
        }
        softmax.score(p, scores, base, end, true);
        softmax.weigh(p, scores);
        softmax.shrink(sums);
        u32 weights[4];
        as_left_side(weights, scores, 0);
#pragma unroll
        for (int n = 0; n < 8 * VALUE_RUNS; n++) {
            const auto of_two_keys = [&](int at) { return halves(value[at][n / 8].items[n % 8 / 2], n % 2, value[at + 1][n / 8].items[n % 8 / 2], n % 2); };
            multiply_add(sums[n], weights, of_two_keys(0), of_two_keys(2));
        }
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const f32 total = row_sum(softmax.totals[half]);
        if (far + 8 * half >= rows) continue;
        f32* row = unfinished + (warp * rows + far + 8 * half) * (WIDTH + 2);
#pragma unroll
        for (int n = 0; n < 16 * VALUE_RUNS; n++) {
            const int feature = n / 16 * 64 + 16 * near + n % 16;
            if (feature < WIDTH) row[feature] = sums[n / 16 * 8 + n % 8][2 * half + n / 8 % 2];
        }
        if (near == 0) row[WIDTH] = softmax.peak(half), row[WIDTH + 1] = total;
    }
    __syncthreads();
    for (int row = warp; row < rows; row += WARPS) {
        const Place place(batch, group * sharing + (top + row) % sharing, (top + row) / sharing);
#pragma unroll
        for (int first = 0; first < WIDTH; first += 32) {
            const int feature = first + threadIdx.x % 32;
            if (feature < WIDTH) place.finish<WARPS>(p, unfinished + row * (WIDTH + 2), rows * (WIDTH + 2), feature, split, splits);
        }
    }
}
