// Attention for few queries, without tensor cores. A block takes one split of the keys, for one query of
// heads that share them (GQA). A warp takes HEADS of those and a few keys at a time, with the features spread
// over its lanes. The ABREAST warps of a team have different heads, and meet the same keys in the L1 cache.

constexpr int WARPS = 8, TEAMS = WARPS / ABREAST, AT_ONCE = DEPTH + WIDTH > 512 ? 2 : 4;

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

// The softmax of one head, so far.
struct Running {
    Share<DEPTH> query;
    Share<WIDTH> sums = {};
    f32 peak = LOWEST, total = 0;

    // Takes in the keys from `base` on that are before the `end`.
    INLINE void add(const Arguments& p, const MASK* mask, int base, int end,
                    const Share<DEPTH> (&key)[AT_ONCE], const Share<WIDTH> (&value)[AT_ONCE]) {
        f32 scores[AT_ONCE], top = peak;
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            f32 score = 0;
#pragma unroll
            for (int i = 0; i < query.COUNT; i++) score = fmaf(query.values[i], key[n].values[i], score);
#pragma unroll
            for (int step = 16; step > 0; step /= 2) score += __shfl_xor_sync(WHOLE_WARP, score, step);
            score *= p.scale();
            if (MASKED) score = masked(score, mask[min(base + n, end - 1) * p.mask.strides[3]]);
            top = fmaxf(top, scores[n] = base + n < end ? score : MINUS_INFINITY);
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
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_rows(const Arguments p) {
    constexpr int ALL = ABREAST * HEADS;
    __shared__ f32 unfinished[TEAMS][ALL][WIDTH + 2];
    const int team = threadIdx.x / 32 / ABREAST, own = threadIdx.x / 32 % ABREAST * HEADS;
    const int splits = p.splits, split = blockIdx.x % splits, unit = blockIdx.x / splits, queries = p.queries;
    const Place at(p, unit / queries * ALL * queries + unit % queries);
    const int first = p.first_key(at.query), seen = max(0, p.end_key(at.query) - first),
              each = (seen + splits - 1) / splits;
    const int start = first + split * each, end = min(start + each, first + seen),
              group = at.head / int(p.sharing);
    pdl_sync();
    Running heads[HEADS];
#pragma unroll
    for (int head = 0; head < HEADS; head++)
        heads[head].query.load(p.q.at(at.batch, at.head + own + head, at.query));
    const T *keys = p.k.at(at.batch, group, 0), *values = p.v.at(at.batch, group, 0);
    for (int base = start + team * AT_ONCE; base < end; base += TEAMS * AT_ONCE) {
        Share<DEPTH> key[AT_ONCE];
        Share<WIDTH> value[AT_ONCE];
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            key[n].load(keys + min(base + n, end - 1) * p.k.strides[2]);
            value[n].load(values + min(base + n, end - 1) * p.v.strides[2]);
        }
#pragma unroll
        for (int head = 0; head < HEADS; head++)
            heads[head].add(p, p.mask.at(at.batch, at.head + own + head, at.query), base, end, key, value);
    }
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
        const Running& running = heads[head];
        f32* const row = unfinished[team][own + head];
#pragma unroll
        for (int i = 0; i < running.sums.COUNT; i++) {
            if (running.sums.feature(i) < WIDTH) row[running.sums.feature(i)] = running.sums.values[i];
        }
        if (threadIdx.x % 32 == 0) row[WIDTH] = running.peak, row[WIDTH + 1] = running.total;
    }
    __syncthreads();
    for (int place = threadIdx.x; place < ALL * WIDTH; place += 32 * WARPS) {
        const int head = place / WIDTH;
        Place(at.batch, at.head + head, at.query)
            .finish<TEAMS>(p, unfinished[0][head], ALL * (WIDTH + 2), place % WIDTH, split, splits);
    }
}
