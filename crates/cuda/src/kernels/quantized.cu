// The product of a few rows with quantized weights, which are read as they are stored.
// A warp takes COLUMNS rows of the weights, and each lane a chunk of them at a time.

constexpr int CHUNK = GROUP < 32 ? GROUP : 32, WORDS = CHUNK * BITS / 32;

#if AFFINE
typedef T Scale;
#else
typedef u8 Scale;
#endif

struct Arguments {
    const T* x;
    const u32* packed;
    const Scale* scales;
    const Scale* biases;
    T* out;
    i64 height, width, chunks;
};

// N elements, by the widest loads that their alignment allows.
template <int N, class E> INLINE void load_run(const E* from, E (&to)[N]) {
    constexpr int bytes = N * sizeof(E), each = ALIGNED ? (bytes % 16 == 0 ? 16 : bytes % 8 == 0 ? 8 : 4) / sizeof(E) : 1;
#pragma unroll
    for (int first = 0; first < N; first += each) {
        const Pack<E, each> pack = load_pack<each>(from + first);
#pragma unroll
        for (int i = 0; i < each; i++) to[first + i] = pack.items[i];
    }
}

// The code at `place`, moved so that its highest bit is bit TOP, with other codes' bits around it.
template <int TOP> INLINE u32 code_at(const u32 (&words)[WORDS], int place) {
    const int word = place * BITS / 32, shift = place * BITS % 32 + BITS - 1 - TOP;
    if (shift <= 0) return words[word] << -shift;
    const bool straddles = place * BITS % 32 + BITS > 32;
    return straddles ? __funnelshift_r(words[word], words[word + 1], shift) : words[word] >> shift;
}

// An E2M1 or E4M3 float whose sign is bit 31. As a float's fields it is too small by a power of two.
template <int WIDTH> INLINE f32 minifloat(u32 top) {
    constexpr int exponent = WIDTH == 4 ? 2 : 4;
    const u32 magnitude = top & (((1u << (WIDTH - 1)) - 1) << (32 - WIDTH));
    const f32 value = __uint_as_float(top & 0x80000000 | magnitude >> (8 - exponent)) * (WIDTH == 4 ? 0x1p126f : 0x1p120f);
    return magnitude == 0x7f000000 ? __uint_as_float(0x7fc00000) : value;
}

extern "C" __global__ void __launch_bounds__(128) quantized_matmul(const Arguments p) {
    const int lane = threadIdx.x % 32;
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const I row = blockIdx.x % I(p.height), first = (I(blockIdx.x / I(p.height)) * 4 + threadIdx.x / 32) * COLUMNS;
    const I chunks = p.chunks, width = p.width;
    if (first >= width) return;
    f32 totals[COLUMNS] = {};
    for (I chunk = lane; chunk < chunks; chunk += 32) {
        u32 words[COLUMNS][WORDS];
        Scale scales[COLUMNS], biases[COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            const I at = min(first + c, width - 1) * chunks + chunk;
            load_run(p.packed + i64(at) * WORDS, words[c]);
            scales[c] = p.scales[at / (GROUP / CHUNK)];
            if (AFFINE) biases[c] = p.biases[at / (GROUP / CHUNK)];
        }
        T stored[CHUNK];
        load_run(p.x + i64(row * chunks + chunk) * CHUNK, stored);
        f32 sum = 0, parts[COLUMNS] = {};
#pragma unroll
        for (int place = 0; place < CHUNK; place++) {
            const f32 x = decode(stored[place]);
            sum += x;
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
#if AFFINE
                // As the top of a mantissa the code is 1 + code / 2^BITS, with no conversion to pay for.
                const u32 mantissa = code_at<22>(words[c], place) & (((1u << BITS) - 1) << (23 - BITS));
                parts[c] = fmaf(x, __uint_as_float(mantissa | 0x3f800000), parts[c]);
#else
                parts[c] = fmaf(x, minifloat<BITS>(code_at<31>(words[c], place)), parts[c]);
#endif
            }
        }
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
#if AFFINE
            totals[c] = fmaf((parts[c] - sum) * (1 << BITS), decode(scales[c]), fmaf(sum, decode(biases[c]), totals[c]));
#else
            const u32 byte = scales[c];
            totals[c] = fmaf(parts[c], GROUP == 16 ? minifloat<8>(byte << 24) : __uint_as_float(max(byte << 23, 1u << 22)), totals[c]);
#endif
        }
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int step = 16; step > 0; step /= 2) totals[c] += __shfl_xor_sync(WHOLE_WARP, totals[c], step);
        if (lane == 0 && first + c < width) p.out[row * width + first + c] = encode<T>(totals[c]);
    }
}
