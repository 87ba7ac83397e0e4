// The products of matmul.cu on tensor cores, 128 by 128 results to a block and 32 by 64 to a warp. Elements
// are multiplied as TF32, which holds both 16-bit floats exactly.
//
// The rows of all gathered matrices count as one tall matrix. A block makes a pass for each right
// matrix among its rows, so rows that are sorted by it, as tokens are by expert, take about one.

constexpr int SIDE = 128, DEPTH = 16, SHARE = SIDE * DEPTH / 256;

// The elements of one factor that a thread brings to each tile.
struct Feeder {
    const T* data;
    const I* line_starts;
    I term_step;
    int term, line;
    bool along;
    f32 fetched[SHARE];

    INLINE Feeder(const T* data, const I* line_starts, I term_step)
        : data(data), line_starts(line_starts), term_step(term_step), along(term_step == 1) {
        term = along ? threadIdx.x % DEPTH : threadIdx.x / SIDE;
        line = along ? threadIdx.x / DEPTH : threadIdx.x % SIDE;
    }

    INLINE int term_of(int j) const { return along ? term : term + 256 / SIDE * j; }
    INLINE int line_of(int j) const { return along ? line + 256 / DEPTH * j : line; }

    INLINE void fetch(I start, I end) {
#pragma unroll
        for (int j = 0; j < SHARE; j++) {
            const I at = start + term_of(j);
            fetched[j] = at < end ? decode(data[line_starts[line_of(j)] + at * term_step]) : 0;
        }
    }

    INLINE void deliver(u32 (&tile)[DEPTH][SIDE + 8]) const {
#pragma unroll
        for (int j = 0; j < SHARE; j++) {
            tile[term_of(j)][line_of(j)] = sizeof(T) == 4 ? as_tf32(fetched[j]) : __float_as_uint(fetched[j]);
        }
    }
};

extern "C" __global__ void __launch_bounds__(256, 2) multiply(const Arguments p) {
    __shared__ u32 left[DEPTH][SIDE + 8], right[DEPTH][SIDE + 8];
    __shared__ I left_starts[SIDE], right_starts[SIDE], column_starts[SIDE];
    // A stack is the rows that may share a block: one segment's, or all the gathered ones.
    const I m = p.result.m, n = p.result.n, stack = p.stack, across = (n + SIDE - 1) / SIDE,
            down = (stack + SIDE - 1) / SIDE;
    const I top = blockIdx.x / across % down * SIDE, side = blockIdx.x % across * SIDE;
    const I first_row = blockIdx.x / across / down * stack + top, rows = min(stack - top, I(SIDE));
    const I own_row = first_row + min(I(threadIdx.x % SIDE), rows - 1);
    pdl_sync();
    const Factors factors(p, own_row / m);
    if (threadIdx.x < SIDE) {
        left_starts[threadIdx.x] = factors.starts[0] + own_row % m * I(p.sides[0].row_step);
        right_starts[threadIdx.x] = factors.starts[1];
        column_starts[threadIdx.x] = min(side + I(threadIdx.x), n - 1) * I(p.sides[1].column_step);
    }
    __syncthreads();
    const int lane = threadIdx.x % 32, near = lane % 4, far = lane / 4;
    const int y = threadIdx.x / 64 * 32 + far, x = threadIdx.x / 32 % 2 * 64;
    constexpr I NONE = I(Unsigned<I>(-1) >> 1);
    for (I matrix = -1;;) {
        I next = NONE;
        for (int row = lane; row < SIDE; row += 32)
            next = right_starts[row] > matrix ? min(next, right_starts[row]) : next;
        matrix = fold_lanes(next, 32, [](I a, I b) { return min(a, b); });
        if (matrix == NONE) return;

        Feeder a(p.sides[0].data, left_starts, p.sides[0].column_step);
        Feeder b(p.sides[1].data + matrix, column_starts, p.sides[1].row_step);
        f32 sums[2][8][4] = {};
        a.fetch(factors.first, factors.end);
        b.fetch(factors.first, factors.end);
        for (I start = factors.first; start < factors.end; start += DEPTH) {
            a.deliver(left);
            b.deliver(right);
            __syncthreads();
            a.fetch(start + DEPTH, factors.end);
            b.fetch(start + DEPTH, factors.end);
#pragma unroll
            for (int step = 0; step < DEPTH / 8 * 16; step++) {
                const int term = step / 16 * 8 + near, i = step % 2, j = step / 2 % 8, row = y + 16 * i,
                          column = x + 8 * j + far;
                const u32 rows[4] = {left[term][row], left[term][row + 8], left[term + 4][row],
                                     left[term + 4][row + 8]};
                mma_tf32(sums[i][j], rows, right[term][column], right[term + 4][column]);
            }
            __syncthreads();
        }
#pragma unroll
        for (int at = 0; at < 64; at++) {
            const int row = y + at / 32 * 16 + at / 2 % 2 * 8;
            const I column = side + x + at / 4 % 8 * 8 + 2 * near + at % 2;
            if (row < rows && column < n && right_starts[row] == matrix) {
                p.result.out[(first_row + row) * n + column] = encode<T>(sums[at / 32][at / 4 % 8][at % 4]);
            }
        }
    }
}
