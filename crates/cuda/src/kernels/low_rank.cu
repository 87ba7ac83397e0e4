// Low-rank products on TF32 tensor cores, whose one large matrix is of the 16-bit float T. The rank is at
// most 8 * TILES. Rows and columns are permuted among the fragments so that the large matrix moves in packs
// of 16 bytes, and never passes through shared memory.

struct Thin {
    const f32* data;
    i64 strides[2];

    // An element as TF32, or zero if it is not `inside`.
    INLINE u32 at(I row, I column, bool inside) const {
        return as_tf32(inside ? data[row * I(strides[0]) + column * I(strides[1])] : 0);
    }
};

constexpr int WARPS = 8;

struct Expand {
    T* output;
    Thin a, b;
    i64 rows, columns, rank;
};

// `[rows, rank] × [rank, columns]`. A warp makes 64 rows of 64 columns.
extern "C" __global__ void __launch_bounds__(32 * WARPS) expand(const Expand p) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const I rows = p.rows, columns = p.columns, rank = p.rank, across = (columns + 63) / 64;
    const I warp = I(blockIdx.x) * WARPS + threadIdx.x / 32, top = warp / across * 64,
            left = warp % across * 64;
    pdl_sync();
    u32 b[8][TILES][2];
#pragma unroll
    for (int j = 0; j < 8; j++) {
        const I column = left + j / 4 * 32 + g / 2 * 8 + j % 4 * 2 + g % 2;
#pragma unroll
        for (int k = 0; k < 2 * TILES; k++)
            b[j][k / 2][k % 2] = p.b.at(4 * k + t, column, 4 * k + t < rank && column < columns);
    }
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
        f32 sums[8][4] = {};
#pragma unroll
        for (int k = 0; k < TILES; k++) {
            u32 a[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const I row = top + 16 * tile + g + i % 2 * 8, depth = 8 * k + t + i / 2 * 4;
                a[i] = p.a.at(row, depth, row < rows && depth < rank);
            }
#pragma unroll
            for (int j = 0; j < 8; j++) mma_tf32(sums[j], a, b[j][k][0], b[j][k][1]);
        }
#pragma unroll
        for (int part = 0; part < 4; part++) {
            const I row = top + 16 * tile + g + part / 2 * 8, column = left + part % 2 * 32 + 8 * t;
            Pack<T, 8> pack;
#pragma unroll
            for (int i = 0; i < 8; i++)
                pack.items[i] = encode<T>(sums[part % 2 * 4 + i / 2][part / 2 * 2 + i % 2]);
            if (row < rows && column < columns) store_pack(p.output + row * columns + column, pack);
        }
    }
}

struct Project {
    f32* output;
    const T* x;
    Thin thin;
    // `pitch` is the stride of `x` that is not one.
    i64 rows, depth, rank, pitch, output_strides[2], depth_of_part;
};

// `[rows, depth] × [depth, rank]`, with split-K over the warps of a block and over the grid's second axis.
// With BY_COLUMNS the rows of `x` are neighbours in memory.
extern "C" __global__ void __launch_bounds__(32 * WARPS) project(const Project p) {
    constexpr int STACKED = BY_COLUMNS ? 4 : 2, STEPS = 8 / STACKED;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    const I rows = p.rows, rank = p.rank, pitch = p.pitch, top = I(blockIdx.x) * 16 * STACKED;
    const I start = blockIdx.y * I(p.depth_of_part), end = min(start + I(p.depth_of_part), I(p.depth));
    f32 sums[TILES][STACKED][4] = {};
    pdl_sync();
#pragma unroll 2
    for (I first = start + warp * 8 * STEPS; first < end; first += WARPS * 8 * STEPS) {
        Pack<T, 8> x[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const I row = top + (BY_COLUMNS ? 8 * g : g + 8 * i),
                    depth = first + (BY_COLUMNS ? t + 4 * i : 8 * t);
            const T* from = p.x + (BY_COLUMNS ? depth * pitch + row : row * pitch + depth);
            x[i] = row < rows && depth < end ? load_pack<8>(from) : Pack<T, 8>{};
        }
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                u32 b[2];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const I depth = first + (BY_COLUMNS ? 8 * step + 4 * i + t : 8 * t + 2 * step + i);
                    b[i] = p.thin.at(depth, 8 * tile + g, depth < end && 8 * tile + g < rank);
                }
#pragma unroll
                for (int m = 0; m < STACKED; m++) {
                    u32 a[4];
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        const T item = BY_COLUMNS ? x[2 * step + i / 2].items[2 * m + i % 2]
                                                  : x[2 * m + i % 2].items[2 * step + i / 2];
                        a[i] = __float_as_uint(decode(item));
                    }
                    mma_tf32(sums[tile][m], a, b[0], b[1]);
                }
            }
        }
    }
    __shared__ f32 of_warps[WARPS][4 * STACKED][32];
    f32* output = p.output + I(blockIdx.y) * rows * rank;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
        for (int i = 0; i < 4 * STACKED; i++) of_warps[warp][i][lane] = sums[tile][i / 4][i % 4];
        __syncthreads();
        for (int i = warp; i < 4 * STACKED; i += WARPS) {
            f32 total = 0;
#pragma unroll
            for (int other = 0; other < WARPS; other++) total += of_warps[other][i][lane];
            const I row = top + (BY_COLUMNS ? 8 * g + i / 2 : 8 * (i / 2) + g),
                    column = 8 * tile + 2 * t + i % 2;
            if (row < rows && column < rank)
                output[row * I(p.output_strides[0]) + column * I(p.output_strides[1])] = total;
        }
        __syncthreads();
    }
}
