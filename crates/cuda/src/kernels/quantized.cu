// The product of a few rows with quantized weights, without tensor cores.
// A warp takes COLUMNS rows of the weights, and each lane a chunk of them at a time.

struct Arguments {
    const T* x;
    const u32* packed;
    const Scale* scales;
    const Scale* biases;
    T* out;
    i64 height, width, chunks;
};

extern "C" __global__ void __launch_bounds__(128) quantized_matmul(const Arguments p) {
    const int lane = threadIdx.x % 32;
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const I row = blockIdx.x % I(p.height), first = (I(blockIdx.x / I(p.height)) * 4 + threadIdx.x / 32) * COLUMNS;
    const I chunks = p.chunks, width = p.width;
    follow();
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
            totals[c] = fmaf(parts[c], scale_of(scales[c]), totals[c]);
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
