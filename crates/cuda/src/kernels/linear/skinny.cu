// Skinny GEMM: a few rows times weights that are read once, as they are stored, on tensor cores.
//
// A block takes BANDS times 16 slots against TILES times 8 rows of `x`, and its warps share the terms. The
// first `ahead` blocks fetch their weights into the L2 cache before they wait for the kernel before.

constexpr int SLOTS = 16 * BANDS;
// The chunks of each line that a lane loads before it uses any.
constexpr int UNROLL = DENSE ? 4 / BANDS : BITS <= 4 ? 2 / BANDS : 1;

extern "C" __global__ void __launch_bounds__(TILES > 1 ? 256 : 512, 2)
    skinny_gemm(const GRID_CONSTANT Arguments p) {
    extern __shared__ f32 partial[];
    const int near = threadIdx.x % 4, far = threadIdx.x % 32 / 4, warp = threadIdx.x / 32,
              warps = blockDim.x / 32;
    const int height = p.height, chunks = p.chunks, stacked = (height + 8 * TILES - 1) / (8 * TILES);
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const int top = blockIdx.x % stacked * 8 * TILES, block = blockIdx.x / stacked;
    const Share share(p, block, SLOTS);
    const Origin origin(p);
    __shared__ Line lines[SLOTS];
    if (threadIdx.x < SLOTS) lines[threadIdx.x] = share.line(p, threadIdx.x, origin.chunk);
    __syncthreads();
    if (top == 0 && block < p.ahead && threadIdx.x < SLOTS) {
        // Lines that follow each other are one piece.
        const int first = threadIdx.x < share.each ? 0 : share.each;
        const bool joined = lines[first + share.count - 1].words
                            == lines[first].advanced(i64(share.count - 1) * chunks).words;
        if (!joined || threadIdx.x == first)
            lines[threadIdx.x].prefetch_chunks(i64(joined ? share.count : 1) * chunks);
    }
    const T* x = p.x + (origin.row + top + far) * p.x_stride;
    pdl_sync();

    f32 sums[BANDS][TILES][4] = {};
    for (int base = warp * 4 * UNROLL; base < chunks; base += warps * 4 * UNROLL) {
        // Addresses are worked out afresh at each step: kept, they would spill.
        asm volatile("" : "+l"(x) : : "memory");
        __builtin_assume(__isGlobal(x));
        Chunk loaded[UNROLL][2 * BANDS] = {};
#pragma unroll
        for (int step = 0; step < UNROLL; step++) {
#pragma unroll
            for (int line = 0; line < 2 * BANDS; line++) {
                if (base + 4 * step + near < chunks)
                    loaded[step][line].load(lines[8 * line + far], base + 4 * step + near);
            }
        }
#pragma unroll
        for (int step = 0; step < UNROLL; step++) {
            const int chunk = base + 4 * step + near;
            u32 factors[TILES][CHUNK / 2] = {};
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                if (chunk < chunks && top + 8 * tile + far < height)
                    load_run((const u32*)(x + 8 * tile * p.x_stride + chunk * CHUNK), factors[tile]);
            }
            multiply_chunks(sums, loaded[step], factors);
        }
    }

    // By warp, row of `x` and slot.
    const int rows = min(height - top, 8 * TILES);
#pragma unroll
    for (int at = 0; at < BANDS * TILES * 4; at++) {
        const int row = at / 4 % TILES * 8 + 2 * near + at % 2,
                  slot = at / 4 / TILES * 16 + at / 2 % 2 * 8 + far;
        if (row < rows)
            partial[(warp * rows + row) * SLOTS + slot] = sums[at / 4 / TILES][at / 4 % TILES][at % 4];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < rows * SLOTS; at += blockDim.x) {
        if (at % SLOTS >= share.count) continue;
        const Point point = share.point(p, blockIdx.y * height + top + at / SLOTS, at % SLOTS);
        const Loaded loaded = load_epilogue(p, share.branch, point);
        f32 taps[2] = {};
#pragma unroll 4
        for (int other = 0; other < warps; other++) {
            taps[0] += partial[other * rows * SLOTS + at],
                taps[1] += partial[other * rows * SLOTS + at + share.each % SLOTS];
        }
        epilogue(p, share.branch, point, loaded, taps);
    }
}
