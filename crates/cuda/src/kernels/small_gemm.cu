// A TF32 product that is bound by latency, straight from the L2 cache. A block makes 32 by 32 results, with
// split-K over its warps. The rows of `a` are contiguous, and so are the columns of `b` if BY_COLUMNS, or
// else its rows.

struct Arguments {
    f32* output;
    const f32 *a, *b;
    i64 rows, columns, depth, a_pitch, b_pitch;
};

constexpr int WARPS = 8;
typedef Pack<f32, 4> Four;

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) multiply(const Arguments p) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    const I rows = p.rows, columns = p.columns, left = I(blockIdx.x) * 32, top = I(blockIdx.y) * 32;
    // Column g of tile j is 4 * g + j. What lies outside the result repeats its last row or column.
    const f32 *a_lines[4], *b_lines[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        a_lines[i] = p.a + min(top + g + 8 * i, rows - 1) * I(p.a_pitch);
        b_lines[i] = BY_COLUMNS ? p.b + min(left + 4 * g + i, columns - 1) * I(p.b_pitch)
                                : p.b + min(left + 4 * g, columns - 4) + i * I(p.b_pitch);
    }
    f32 sums[2][4][4] = {};
    pdl_sync();
    // Many loads are in flight at once, since little else hides their latency.
    constexpr int AHEAD = 4;
    for (I first = 16 * warp; first < I(p.depth); first += 16 * WARPS * AHEAD) {
        Four a[AHEAD][4], b[AHEAD][4];
#pragma unroll
        for (int i = 0; i < 4 * AHEAD; i++) {
            const I k = first + i / 4 * 16 * WARPS + 4 * t;
            a[i / 4][i % 4] = k < I(p.depth) ? load_pack<4>(a_lines[i % 4] + k) : Four{};
            b[i / 4][i % 4] =
                k < I(p.depth) ? load_pack<4>(b_lines[i % 4] + (BY_COLUMNS ? k : k * I(p.b_pitch))) : Four{};
        }
#pragma unroll
        for (int step = 0; step < 2 * AHEAD; step++) {
            const int part = step / 2, k = step % 2 * 2;
            u32 lefts[2][4];
#pragma unroll
            for (int i = 0; i < 8; i++)
                lefts[i / 4][i % 4] = as_tf32(a[part][i / 4 * 2 + i % 2].items[k + i % 4 / 2]);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                u32 right[2];
#pragma unroll
                for (int i = 0; i < 2; i++)
                    right[i] = as_tf32(BY_COLUMNS ? b[part][j].items[k + i] : b[part][k + i].items[j]);
                mma_tf32(sums[0][j], lefts[0], right[0], right[1]);
                mma_tf32(sums[1][j], lefts[1], right[0], right[1]);
            }
        }
    }
    // Warp i adds up four neighbouring columns of each lane.
    __shared__ Four of_warps[WARPS][8][32];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const auto& tiles = sums[i / 4];
        of_warps[warp][i][lane] = {{tiles[0][i % 4], tiles[1][i % 4], tiles[2][i % 4], tiles[3][i % 4]}};
    }
    __syncthreads();
    Four total = {};
#pragma unroll
    for (int i = 0; i < 4 * WARPS; i++) total.items[i % 4] += of_warps[i / 4][warp][lane].items[i % 4];
    const I row = top + warp / 2 * 8 + g, column = left + 8 * t + warp % 2 * 4;
    if (row < rows && column < columns) store_pack(p.output + row * columns + column, total);
}
