// Attention for few queries. A block takes one query and one split of its keys; each warp takes a few keys
// at a time, with the features spread over its lanes.

constexpr int WARPS = 8, AT_ONCE = DEPTH + WIDTH > 512 ? 2 : 4;

// A lane's features of one line, or zeros beyond its LENGTH.
template <int LENGTH> struct Share {
    static constexpr int COUNT = ((LENGTH + 31) / 32 + PACK - 1) / PACK * PACK;
    f32 values[COUNT];

    INLINE static int feature(int i) { return (i / PACK * 32 + threadIdx.x % 32) * PACK + i % PACK; }

    INLINE void load(const T* line) {
#pragma unroll
        for (int i = 0; i < COUNT; i += PACK) {
            const Pack<T, PACK> pack =
                feature(i) < LENGTH ? load_pack<PACK>(line + feature(i)) : Pack<T, PACK>{};
#pragma unroll
            for (int j = 0; j < PACK; j++) values[i + j] = decode(pack.items[j]);
        }
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_rows(const Arguments p) {
    __shared__ f32 unfinished[WARPS][WIDTH + 2];
    const int warp = threadIdx.x / 32, splits = p.splits, split = blockIdx.x % splits;
    const Place at(p, blockIdx.x / splits);
    const int first = p.first_key(at.query), seen = max(0, p.end_key(at.query) - first),
              each = (seen + splits - 1) / splits;
    const int start = first + split * each, end = min(start + each, first + seen),
              group = at.head / int(p.sharing);
    pdl_sync();
    Share<DEPTH> query;
    query.load(p.q.at(at.batch, at.head, at.query));
    const T *keys = p.k.at(at.batch, group, 0), *values = p.v.at(at.batch, group, 0);
    Share<WIDTH> sums = {};
    f32 peak = LOWEST, total = 0;
    for (int base = start + warp * AT_ONCE; base < end; base += WARPS * AT_ONCE) {
        Share<DEPTH> key[AT_ONCE];
        Share<WIDTH> value[AT_ONCE];
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            key[n].load(keys + min(base + n, end - 1) * p.k.strides[2]);
            value[n].load(values + min(base + n, end - 1) * p.v.strides[2]);
        }
        f32 scores[AT_ONCE], top = peak;
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            f32 score = 0;
#pragma unroll
            for (int i = 0; i < query.COUNT; i++) score = fmaf(query.values[i], key[n].values[i], score);
#pragma unroll
            for (int step = 16; step > 0; step /= 2) score += __shfl_xor_sync(WHOLE_WARP, score, step);
            score = base + n < end ? score * p.scale() : MINUS_INFINITY;
            if (MASKED && base + n < end)
                score = masked(score, p.mask.at(at.batch, at.head, at.query)[(base + n) * p.mask.strides[3]]);
            top = fmaxf(top, scores[n] = score);
        }
        const f32 shrink = expf(peak - top);
        peak = top;
        total *= shrink;
#pragma unroll
        for (int i = 0; i < sums.COUNT; i++) sums.values[i] *= shrink;
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            const f32 weight = expf(scores[n] - peak);
            total += weight;
#pragma unroll
            for (int i = 0; i < sums.COUNT; i++)
                sums.values[i] = fmaf(weight, value[n].values[i], sums.values[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < sums.COUNT; i++) {
        if (sums.feature(i) < WIDTH) unfinished[warp][sums.feature(i)] = sums.values[i];
    }
    if (threadIdx.x % 32 == 0) unfinished[warp][WIDTH] = peak, unfinished[warp][WIDTH + 1] = total;
    __syncthreads();
    for (int feature = threadIdx.x; feature < WIDTH; feature += 32 * WARPS)
        at.finish<WARPS>(p, unfinished[0], WIDTH + 2, feature, split, splits);
}
