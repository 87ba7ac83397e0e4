// Tiles of lines in shared memory, and their products with 16 rows that each of a block's four warps holds.

// Lines are 16 bytes longer than they need be, which spreads eight of them over all banks.
constexpr int PITCH = (DEPTH > WIDTH ? DEPTH : WIDTH) + 8;
typedef T (*Tile)[PITCH];

// Starts to copy 16 bytes, or zeros.
INLINE void start_copy(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Starts to copy `count` lines into a tile of LINES, and zeros into the rest of it.
template <int LINES, int LENGTH> INLINE void fetch(Tile tile, const T* lines, i64 stride, int count) {
#pragma unroll
    for (int piece = threadIdx.x; piece < LINES * LENGTH / 8; piece += 128) {
        const int line = piece / (LENGTH / 8), feature = piece % (LENGTH / 8) * 8;
        start_copy(&tile[line][feature], lines + min(line, count - 1) * stride + feature, line < count);
    }
}

INLINE void await_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Four 8 by 8 matrices, whose lines start where the lanes point.
#define LOAD_MATRICES(suffix, to, from) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(from)) : "memory")

// This warp's lines of a tile of 64, as the left side of a product.
template <int STEPS> INLINE void load_rows(u32 (&rows)[STEPS][4], Tile tile) {
#pragma unroll
    for (int d = 0; d < STEPS; d++) LOAD_MATRICES("", rows[d], &tile[threadIdx.x / 32 * 16 + threadIdx.x % 16][d * 16 + threadIdx.x / 16 % 2 * 8]);
}

// Adds the product of each row with each line of a tile.
template <int N, int STEPS> INLINE void dot_lines(f32 (&sums)[N][4], const u32 (&rows)[STEPS][4], Tile tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int at = 0; at < STEPS * N / 2; at++) {
        const int d = at / (N / 2), n = at % (N / 2);
        u32 b[4];
        LOAD_MATRICES("", b, &tile[n * 16 + lane / 16 * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8]);
        multiply_add(sums[2 * n], rows[d], b[0], b[1]);
        multiply_add(sums[2 * n + 1], rows[d], b[2], b[3]);
    }
}

// Adds the lines of a tile, each with its weight.
template <int N, int LINES> INLINE void add_lines(f32 (&sums)[N][4], const f32 (&weights)[LINES][4], Tile tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < LINES / 2; k++) {
        u32 a[4];
        as_left_side(a, weights, k);
#pragma unroll
        for (int n = 0; n < N / 2; n++) {
            u32 b[4];
            LOAD_MATRICES(".trans", b, &tile[k * 16 + lane % 16][n * 16 + lane / 16 * 8]);
            multiply_add(sums[2 * n], a, b[0], b[1]);
            multiply_add(sums[2 * n + 1], a, b[2], b[3]);
        }
    }
}
