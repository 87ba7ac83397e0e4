// Tiles of lines in shared memory, and their products with 16 rows that each of a block's warps holds.
// `float32` is multiplied as TF32, or if EXACT in full.

constexpr int THREADS = 2 * ROWS;
// The elements in 16 bytes, of which a product of the tensor cores takes twice as many terms.
constexpr int PIECE = 16 / sizeof(T), TERMS = 2 * PIECE;
// Lines are 16 bytes longer than they need be, which spreads eight of them over all banks.
constexpr int PITCH = (DEPTH > WIDTH ? DEPTH : WIDTH) + PIECE;
typedef T (*Tile)[PITCH];

// Starts to copy `count` lines into a tile of LINES, and zeros into the rest of it.
template <int LINES, int LENGTH> INLINE void fetch(Tile tile, const T* lines, i64 stride, int count) {
#pragma unroll
    for (int piece = threadIdx.x; piece < LINES * LENGTH / PIECE; piece += THREADS) {
        const int line = piece / (LENGTH / PIECE), feature = piece % (LENGTH / PIECE) * PIECE;
        start_copy<16>(&tile[line][feature], lines + min(line, count - 1) * stride + feature,
                       line < count ? 16 : 0);
    }
}

// Rounds what this thread has fetched of a tile to TF32, since tensor cores would truncate it.
template <int LINES, int LENGTH> INLINE void round_factors(Tile tile) {
    if constexpr (TF32 && !EXACT) {
        asm volatile("cp.async.wait_all;" ::: "memory");
#pragma unroll
        for (int piece = threadIdx.x; piece < LINES * LENGTH / 4; piece += THREADS) {
            uint4& own = *(uint4*)&tile[piece / (LENGTH / 4)][piece % (LENGTH / 4) * 4];
            const float4 four = reinterpret<float4>(own);
            own = make_uint4(as_tf32(four.x), as_tf32(four.y), as_tf32(four.z), as_tf32(four.w));
        }
    }
}

// Waits for all tiles, of which this is the last to need rounding.
template <int LINES, int LENGTH> INLINE void await_factors(Tile tile) {
    round_factors<LINES, LENGTH>(tile);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE void add_product(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (!TF32) multiply_add(sums, a, b0, b1);
    else if constexpr (EXACT) mma_3xtf32(sums, a, b0, b1);
    else mma_tf32(sums, a, b0, b1);
}

// This warp's lines of a tile, as the left side of a product. They move to registers, unless those are too
// few and the tile is RESIDENT.
template <int LENGTH> struct Held {
    static constexpr int STEPS = LENGTH / TERMS;
    const T* own;
    u32 rows[RESIDENT ? 1 : STEPS][4];

    INLINE Held(Tile tile)
        : own(&tile[threadIdx.x / 32 * 16 + threadIdx.x % 16][threadIdx.x / 16 % 2 * PIECE]) {
#pragma unroll
        for (int step = 0; step < STEPS && !RESIDENT; step++)
            load_matrices<false>(rows[step], own + step * TERMS);
    }

    // Adds the product of each row with each line of a tile.
    template <int N> INLINE void dot_lines(f32 (&sums)[N][4], Tile tile) {
        const int lane = threadIdx.x % 32;
#pragma unroll(EXACT ? 2 : STEPS)
        for (int step = 0; step < STEPS; step++) {
            u32(&a)[4] = rows[RESIDENT ? 0 : step];
            if (RESIDENT) load_matrices<false>(a, own + step * TERMS);
#pragma unroll
            for (int n = 0; n < N; n += 2) {
                u32 b[4];
                load_matrices<false>(
                    b, &tile[n * 8 + lane / 16 * 8 + lane % 8][step * TERMS + lane / 8 % 2 * PIECE]);
                add_product(sums[n], a, b[0], b[1]);
                add_product(sums[n + 1], a, b[2], b[3]);
            }
        }
    }
};

// Adds the lines of a tile of `float32`, each with its weight. Any order of the terms will do, so the weights
// stay in their lanes. Of each 16 features, the even ones go to one product and the odd ones to the next.
template <int N, int LINES>
INLINE void add_lines(f32 (&sums)[N][4], const f32 (&weights)[LINES][4], f32 (*tile)[PITCH]) {
    const int near = threadIdx.x % 4, far = threadIdx.x % 32 / 4;
    // EXACT products are too long to compile for each `k`, so the weights move up in their registers instead.
    f32 waiting[LINES][4];
    memcpy(waiting, weights, sizeof waiting);
#pragma unroll(EXACT ? 1 : LINES)
    for (int k = 0; k < LINES; k++) {
        const auto weight = [&](int n) {
            return EXACT ? __float_as_uint(waiting[0][n]) : as_tf32(waiting[0][n]);
        };
        const u32 a[4] = {weight(0), weight(2), weight(1), weight(3)};
#pragma unroll
        for (int n = 4; n < 4 * LINES; n++) waiting[n / 4 - 1][n % 4] = waiting[n / 4][n % 4];
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            const uint2 first = *(uint2*)&tile[8 * k + 2 * near][8 * n + 2 * far];
            const uint2 second = *(uint2*)&tile[8 * k + 2 * near + 1][8 * n + 2 * far];
            add_product(sums[n], a, first.x, second.x);
            add_product(sums[n + 1], a, first.y, second.y);
        }
    }
}

// The same for 16-bit floats.
template <int N, int LINES, class E>
INLINE void add_lines(f32 (&sums)[N][4], const f32 (&weights)[LINES][4], E (*tile)[PITCH]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < LINES / 2; k++) {
        u32 a[4];
        as_left_side(a, weights, k);
#pragma unroll
        for (int n = 0; n < N / 2; n++) {
            u32 b[4];
            load_matrices<true>(b, &tile[k * 16 + lane % 16][n * 16 + lane / 16 * 8]);
            multiply_add(sums[2 * n], a, b[0], b[1]);
            multiply_add(sums[2 * n + 1], a, b[2], b[3]);
        }
    }
}
