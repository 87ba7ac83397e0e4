// The product of a few rows with weights that are read once, as they are stored, on tensor cores.
//
// A block takes BANDS times 16 rows of the weights against TILES times 8 rows of `x`, and its warps share the
// terms. A sum may take its terms in any order, so a lane decodes a whole chunk in the order that is cheapest,
// and shuffles `x` to match.

// How far apart the two weights of a pair are. Codes that divide a word pair up across its halves.
constexpr int SPAN = AFFINE && BITS <= 4 && BITS != 3 ? 16 / BITS : 1;
// The chunks of each row that a lane loads before it uses any.
constexpr int UNROLL = BITS == 16 ? 4 / BANDS : BITS <= 4 ? 2 / BANDS : 1;

INLINE int first_of_pair(int index) { return index / SPAN * 2 * SPAN + index % SPAN; }

INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn." NAME_OF(T) "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

struct Weights {
    const u32* words;
    const Scale *scales, *biases;
    // From row to row, in chunks.
    i64 stride;

    // The rows from this one on.
    INLINE Weights from(u64 row) const {
        const u64 groups = row * stride / (GROUP / CHUNK);
        return {words + row * stride * WORDS, scales + groups, biases + groups, stride};
    }
};

struct Chunk {
    u32 words[WORDS];
    Scale scale, bias;

    template <class Place> INLINE void load(const Weights& from, Place place) {
        if constexpr (WORDS == 4) {
            // They are read once, and should not push anything else out of the caches.
            const uint4 four = __ldcs((const uint4*)from.words + place);
            memcpy(words, &four, sizeof words);
        } else {
            load_run(from.words + u64(place) * WORDS, words);
        }
        if (BITS < 16) scale = from.scales[place / (GROUP / CHUNK)];
        if (AFFINE) bias = from.biases[place / (GROUP / CHUNK)];
    }

    // Two of its values, rounded to T as if they had been decoded beforehand.
    INLINE u32 values(int index) const {
        const int first = first_of_pair(index);
#if BITS == 16
        return words[index];
#elif !AFFINE
        const f32 factor = scale_of(scale);
        return pair(minifloat<BITS>(code_at<31>(words, first)) * factor, minifloat<BITS>(code_at<31>(words, first + 1)) * factor);
#elif BITS == 8
        const auto value = [&](int place) {
            const f32 code = __uint_as_float(__byte_perm(words[place / 4], 0x4b000000, 0x7440 + place % 4)) - 0x1p23f;
            return fmaf(code, decode(scale), decode(bias));
        };
        return pair(value(first), value(first + 1));
#else
        // Under the exponent of BASE a code is BASE + code, with no conversion to pay for.
        constexpr bool brain = NAME_OF(T)[0] == 'b';
        constexpr u32 BASE = brain ? 0x43004300 : 0x64006400, ONE = brain ? 0x3f803f80 : 0x3c003c00;
        u32 codes = code_at<BITS - 1>(words, first);
        if (SPAN == 1) codes = halves(codes, 0, code_at<BITS - 1>(words, first + 1), 0);
        asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(codes) : "n"(((1 << BITS) - 1) * 0x10001), "n"(BASE));
        return multiply_add(multiply_add(codes, ONE, BASE | 0x80008000), scale.bits * 0x10001, bias.bits * 0x10001);
#endif
    }
};

struct Arguments {
    Weights weights;
    const T* x;
    T* out;
    // `x` has `height` rows, `x_stride` apart. The first `early_rows` of the weights are fetched early.
    i64 height, chunks, x_stride, early_rows;
#ifdef INDEX
    struct { const INDEX* data; i64 length; } left, right;
    Report report;
#endif
    // The rows of the weights, and how many of them a block takes.
    i64 width, block_rows;
};
typedef Bundle<Arguments, ROOM> Products;

struct Origin { i64 of_weights, of_x; };

// Fetches `count` rows of weights early and waits for the kernel before. Gives the first rows of this product.
INLINE Origin begin(const Arguments& p, int first, int count) {
    Origin origin = {};
#ifdef INDEX
    follow();
    I chosen;
    if (p.report.check(p.left.data[blockIdx.y], p.left.length, chosen)) origin.of_x = chosen * p.height;
    if (p.report.check(p.right.data[blockIdx.y], p.right.length, chosen)) origin.of_weights = chosen * p.width;
#else
    const i64 stride = p.weights.stride, rows = min(i64(count), p.early_rows - first);
    // Whole rows that follow each other are one piece.
    const bool joined = stride == p.chunks;
    if (threadIdx.x < (joined ? min(rows, 1ll) : rows)) {
        const u64 start = (first + threadIdx.x) * stride, length = joined ? rows * stride : p.chunks;
        prefetch(p.weights.words + start * WORDS, length * WORDS);
        if (BITS < 16) prefetch(p.weights.scales + start / (GROUP / CHUNK), length / (GROUP / CHUNK));
        if (AFFINE) prefetch(p.weights.biases + start / (GROUP / CHUNK), length / (GROUP / CHUNK));
    }
    follow();
#endif
    return origin;
}

// The pair of `x` that goes with a pair of weights, from a chunk of it.
INLINE u32 matching(const u32 (&words)[CHUNK / 2], int index) {
    const int low = first_of_pair(index);
    return SPAN == 1 ? words[low / 2] : halves(words[low / 2], low % 2, words[(low + SPAN) / 2], low % 2);
}

#ifdef LINES
// For one row of `x`. A warp keeps 32 neighbouring chunks of it, and passes over the block's rows of weights, LINES
// at a time. The chunks stand in for the rows of one side of a product and the columns of the other, whose
// diagonal is what counts.
extern "C" __global__ void __launch_bounds__(BITS == 16 ? 256 : 512, BITS == 16 ? 4 : 1) multiply_thin(const GRID_CONSTANT Products products) {
    const auto [p, block] = products.own();
    // By row, warp and place on the diagonal.
    extern __shared__ f32 partial[];
    const int lane = threadIdx.x % 32, chunks = p.chunks, terms = blockDim.x / 4;
    // Plain weights need little work, so they are bound by memory even in blocks that are gone at once.
    const int most_rows = BITS == 16 ? LINES : p.block_rows, first = block * most_rows, rows = min(most_rows, int(p.width) - first);
    const auto [first_row, first_x] = begin(p, first, rows);
    const Weights weights = p.weights.from(first_row + first);
    const u32 stride = weights.stride;
    for (int base = threadIdx.x - lane; base < chunks; base += blockDim.x) {
        const bool is_live = base + lane < chunks;
        const u32 chunk = min(base + lane, chunks - 1);
        u32 stored[CHUNK / 2], factors[CHUNK / 2];
        const auto load = [&](Chunk (&loaded)[LINES], int top) {
#pragma unroll
            for (int line = 0; line < LINES; line++) loaded[line].load(weights, min(top + line, rows - 1) * stride + chunk);
        };
        const auto multiply = [&](const Chunk (&loaded)[LINES], int top) {
            f32 sums[LINES / 2][4] = {};
#pragma unroll
            for (int at = 0; at < CHUNK / 4 * LINES / 2; at++) {
                const int index = at / (LINES / 2) * 2, two = at % (LINES / 2);
                const Chunk &upper = loaded[2 * two], &lower = loaded[2 * two + 1];
                const u32 a[4] = {upper.values(index), lower.values(index), upper.values(index + 1), lower.values(index + 1)};
                multiply_add(sums[two], a, factors[index], factors[index + 1]);
            }
#pragma unroll
            for (int line = 0; line < LINES; line++) {
                f32& term = partial[(top + line) * terms + threadIdx.x / 4];
                const f32 sum = lane / 4 % 2 ? sums[line / 2][line % 2 * 2 + 1] : sums[line / 2][line % 2 * 2];
                if (lane / 8 == lane % 4) term = base < blockDim.x ? sum : term + sum;
            }
        };
        // One set of rows arrives while the other is multiplied. Lanes beyond the end have only zeros.
        Chunk even[LINES] = {}, odd[LINES] = {};
        if (is_live) load(even, 0);
        load_run((const u32*)(p.x + first_x * p.x_stride + u64(chunk) * CHUNK), stored);
#pragma unroll
        for (int index = 0; index < CHUNK / 2; index++) factors[index] = is_live ? matching(stored, index) : 0;
        for (int top = 0; top < most_rows; top += 2 * LINES) {
            if (is_live && top + LINES < most_rows) load(odd, top + LINES);
            multiply(even, top);
            if (top + LINES >= most_rows) break;
            if (is_live && top + 2 * LINES < most_rows) load(even, top + 2 * LINES);
            multiply(odd, top + LINES);
        }
    }
    __syncthreads();
    for (int row = threadIdx.x / 8; row < most_rows; row += blockDim.x / 8) {
        f32 total = 0;
#pragma unroll 4
        for (int term = lane % 8; term < terms; term += 8) total += partial[row * terms + term];
        total = fold_lanes(total, 8, [](f32 a, f32 b) { return a + b; });
        if (lane % 8 == 0 && row < rows) p.out[blockIdx.y * p.width + first + row] = encode<T>(total);
    }
}
#else
extern "C" __global__ void __launch_bounds__(TILES > 1 ? 256 : 512, 2) multiply_thin(const GRID_CONSTANT Products products) {
    const auto [p, block] = products.own();
    extern __shared__ f32 partial[];
    const int near = threadIdx.x % 4, far = threadIdx.x % 32 / 4, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int height = p.height, width = p.width, chunks = p.chunks, stacked = (height + 8 * TILES - 1) / (8 * TILES);
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const int top = block % stacked * 8 * TILES, first = block / stacked * 16 * BANDS;
    const Weights& weights = p.weights;
    const auto [first_row, first_x] = begin(p, first, top == 0 ? 16 * BANDS : 0);
    u64 starts[2 * BANDS];
#pragma unroll
    for (int line = 0; line < 2 * BANDS; line++) starts[line] = (first_row + min(first + 8 * line + far, width - 1)) * weights.stride;
    const T* x = p.x + (first_x + top + far) * p.x_stride;

    f32 sums[BANDS][TILES][4] = {};
    for (int base = warp * 4 * UNROLL; base < chunks; base += warps * 4 * UNROLL) {
        Chunk loaded[UNROLL][2 * BANDS] = {};
#pragma unroll
        for (int step = 0; step < UNROLL; step++) {
#pragma unroll
            for (int line = 0; line < 2 * BANDS; line++) {
                if (base + 4 * step + near < chunks) loaded[step][line].load(weights, starts[line] + base + 4 * step + near);
            }
        }
#pragma unroll
        for (int step = 0; step < UNROLL; step++) {
            const int chunk = base + 4 * step + near;
            u32 factors[TILES][CHUNK / 2] = {};
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                if (chunk < chunks && top + 8 * tile + far < height) load_run((const u32*)(x + 8 * tile * p.x_stride + chunk * CHUNK), factors[tile]);
            }
#pragma unroll
            for (int index = 0; index < CHUNK / 2; index += 2) {
#pragma unroll
                for (int band = 0; band < BANDS; band++) {
                    const Chunk &upper = loaded[step][2 * band], &lower = loaded[step][2 * band + 1];
                    const u32 a[4] = {upper.values(index), lower.values(index), upper.values(index + 1), lower.values(index + 1)};
#pragma unroll
                    for (int tile = 0; tile < TILES; tile++) {
                        multiply_add(sums[band][tile], a, matching(factors[tile], index), matching(factors[tile], index + 1));
                    }
                }
            }
        }
    }

    // By warp, row of `x` and column.
    constexpr int COLUMNS = 16 * BANDS;
    const int rows = min(height - top, 8 * TILES);
#pragma unroll
    for (int at = 0; at < BANDS * TILES * 4; at++) {
        const int row = at / 4 % TILES * 8 + 2 * near + at % 2, column = at / 4 / TILES * 16 + at / 2 % 2 * 8 + far;
        if (row < rows) partial[(warp * rows + row) * COLUMNS + column] = sums[at / 4 / TILES][at / 4 % TILES][at % 4];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < rows * COLUMNS; at += blockDim.x) {
        f32 total = 0;
#pragma unroll 4
        for (int other = 0; other < warps; other++) total += partial[other * rows * COLUMNS + at];
        const int column = first + at % COLUMNS;
        if (column < width) p.out[(i64(blockIdx.y) * height + top + at / COLUMNS) * width + column] = encode<T>(total);
    }
}
#endif

// Writes out the values of `chunks` chunks, for a product with many rows.
extern "C" __global__ void decode_weights(const Arguments p) {
    __shared__ uint4 staged[256 * (CHUNK / 8 + 1)];
    constexpr int PARTS = CHUNK / 8;
    const i64 first = i64(blockIdx.x) * 256;
    follow();
    Chunk chunk;
    chunk.load(p.weights, u64(min(first + threadIdx.x, p.chunks - 1)));
    u32 words[CHUNK / 2];
#pragma unroll
    for (int word = 0; word < CHUNK / 2; word++) {
        const int low = 2 * word, index = low / (2 * SPAN) * SPAN + low % SPAN, half = low / SPAN % 2;
        words[word] = SPAN == 1 ? chunk.values(word) : halves(chunk.values(index), half, chunk.values(index + 1), half);
    }
    // Through shared memory, so that a warp's stores are neighbours.
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        staged[threadIdx.x * (PARTS + 1) + part] = make_uint4(words[4 * part], words[4 * part + 1], words[4 * part + 2], words[4 * part + 3]);
    }
    __syncthreads();
#pragma unroll
    for (int at = threadIdx.x; at < 256 * PARTS; at += 256) {
        if (first + at / PARTS < p.chunks) ((uint4*)p.out)[first * PARTS + at] = staged[at / PARTS * (PARTS + 1) + at % PARTS];
    }
}
