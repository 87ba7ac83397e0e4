// The backward pass of attention, in two passes that each work the weights out again: one for the cotangent
// of the queries (dQ), and one for those of the keys and values (dK and dV). No sum is shared among blocks,
// so the result is the same on every run.

// What the first pass leaves of a query for the second.
struct alignas(16) Row {
    // Its greatest score, one over its total weight, and its result times its cotangent.
    f32 peak, share, overlap;
    // What it adds to the cotangent of its head's sink.
    f32 of_sink;
};

struct Backward {
    Arguments forward;
    Lines<T> result, cotangent;
    T* of_q;
    // With several `splits` of the heads that share keys, each has sums of its own here, in `float32`.
    void *of_k, *of_v;
    Row* rows;
    i64 splits;

    INLINE Row* rows_of(int batch, int head) const {
        return rows + (batch * forward.heads + head) * forward.queries;
    }
};

INLINE f32 sink_weight(const Arguments& p, int head, f32 peak, f32 total) {
    if (!p.sinks) return 0;
    const f32 top = fmaxf(peak, p.sinks[head]), own = expf(p.sinks[head] - top);
    return own == 0 ? 0 : own / fmaf(total, expf(peak - top), own);
}

// A lane's two queries, as they pass over their keys.
template <int QUERIES> struct QueryPass {
    const Backward& b;
    const Band<QUERIES>& band;
    Softmax softmax;
    f32 overlaps[2] = {};

    INLINE QueryPass(const Backward& b, const Band<QUERIES>& band)
        : b(b), band(band), softmax(band.softmax()) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto four = [&](const Lines<T>& lines, int feature) {
                return load_pack<4>(lines.at(band.batch, band.head, softmax.queries[half]) + feature
                                    + threadIdx.x % 4 * 4);
            };
#pragma unroll
            for (int feature = 0; feature < WIDTH; feature += 16) {
                const Pack<T, 4> result = four(b.result, feature), cotangent = four(b.cotangent, feature);
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    overlaps[half] =
                        fmaf(decode(result.items[n]), decode(cotangent.items[n]), overlaps[half]);
                }
            }
            overlaps[half] = row_sum(overlaps[half]);
        }
    }

    // Turns the `scores` of the keys from `first` on into their cotangents, given the `pulls` on their
    // weights.
    template <int N> INLINE void pull(f32 (&scores)[N][4], const f32 (&pulls)[N][4], int first) {
        softmax.score(b.forward, scores, first, band.end, band.is_edge(first, 8 * N));
        softmax.weigh(b.forward, scores);
#pragma unroll
        for (int n = 0; n < 4 * N; n++) scores[n / 4][n % 4] *= pulls[n / 4][n % 4] - overlaps[n % 4 / 2];
    }

    template <int N> INLINE void finish(const f32 (&sums)[N][4]) const {
        const Arguments& p = b.forward;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const f32 total = row_sum(softmax.totals[half]), peak = softmax.peak(half);
            const f32 share = ::share(p, band.head, peak, total),
                      sunk = sink_weight(p, band.head, peak, total);
            const i64 row = band.top + band.row(half);
            if (band.row(half) >= band.count) continue;
            store_row<DEPTH>(b.of_q + ((band.batch * p.queries + row) * p.heads + band.head) * DEPTH, sums,
                             half, share * p.scale());
            if (threadIdx.x % 4 == 0)
                b.rows_of(band.batch, band.head)[row] = {softmax.peaks[half], share, overlaps[half],
                                                         -sunk * overlaps[half]};
        }
    }
};

// A block's OWN keys, as they pass over the queries of a split of the heads that share them, AT_ONCE.
template <int OWN, int AT_ONCE> struct KeyPass {
    const Backward& b;
    int batch, split, splits, heads, group, top, count;
    // The queries that see any of them, and the steps that those take for one head.
    int start, end, each;

    INLINE KeyPass(const Backward& b) : b(b) {
        const Arguments& p = b.forward;
        // The first keys are seen by the most queries, so they go first.
        const int lines = gridDim.x / ((int(p.keys) + OWN - 1) / OWN);
        heads = int(p.sharing) / int(b.splits), splits = int(p.heads) / heads;
        split = blockIdx.x % lines % splits, group = split / int(b.splits);
        batch = blockIdx.x % lines / splits;
        top = blockIdx.x / lines * OWN, count = min(OWN, int(p.keys) - top);
        start = first_query(top), end = end_query(top + count - 1),
        each = max(0, end - start + AT_ONCE - 1) / AT_ONCE;
    }

    INLINE int within(i64 query) const {
        return max(0ll, min(b.forward.queries, query + b.forward.queries - b.forward.keys));
    }
    INLINE int first_query(int key) const { return within(key - b.forward.after); }
    INLINE int end_query(int key) const { return within(key + b.forward.before + 1); }
    INLINE int own_key(int half) const {
        return top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    }

    // Where a step is, among the heads and the queries.
    struct Cursor {
        int head, first;
    };

    INLINE int steps() const { return each * heads; }
    INLINE Cursor begin() const { return {split * heads, start}; }
    INLINE Cursor after(Cursor at) const {
        return at.first + AT_ONCE < end ? Cursor{at.head, at.first + AT_ONCE} : Cursor{at.head + 1, start};
    }

    // Turns a step's scores into `weights`, and the `pulls` on those into the cotangents of the scores.
    INLINE void pull(f32 (&weights)[AT_ONCE / 8][4], f32 (&pulls)[AT_ONCE / 8][4], const Row* rows,
                     Cursor at) const {
        const Arguments& p = b.forward;
        const int near = threadIdx.x % 4 * 2;
        const f32 factor = SCALES_LATE ? p.scale() * LOG2_E : p.scale();
#pragma unroll
        for (int n = 0; n < AT_ONCE / 4; n++) {
            const int line = n / 2 * 8 + near + n % 2;
            const Row row = rows[line];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                f32 &weight = weights[n / 2][2 * half + n % 2], &pull = pulls[n / 2][2 * half + n % 2];
                if (!SCALES_LATE) weight *= factor;
                if (MASKED) {
                    const int key = min(own_key(half), top + count - 1);
                    weight = masked(
                        weight,
                        p.mask.at(batch, at.head, min(at.first + line, end - 1))[key * p.mask.strides[3]]);
                }
                weight =
                    fast_exp2(SCALES_LATE ? fmaf(weight, factor, -row.peak) : (weight - row.peak) * LOG2_E)
                    * row.share;
                pull = weight * (pull - row.overlap);
            }
        }
        const int lowest = top + threadIdx.x / 32 * 16;
        if (at.first >= first_query(lowest + 15) && at.first + AT_ONCE <= end_query(lowest)) return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int low = first_query(own_key(half)) - at.first - near,
                      high = end_query(own_key(half)) - at.first - near;
#pragma unroll
            for (int n = 0; n < AT_ONCE / 4; n++) {
                const int line = n / 2 * 8 + n % 2;
                if (line < low || line >= high)
                    weights[n / 2][2 * half + n % 2] = pulls[n / 2][2 * half + n % 2] = 0;
            }
        }
    }

    // Writes the lane's part of the cotangents of the keys, or of the values.
    template <int LENGTH, int N> INLINE void store(void* to, const f32 (&sums)[N][4], f32 factor) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const i64 line = (batch * b.forward.keys + own_key(half)) * splits + split;
            if (own_key(half) >= top + count) continue;
            if (TF32 || b.splits > 1) store_row<LENGTH>((f32*)to + line * LENGTH, sums, half, factor);
            else store_row<LENGTH>((T*)to + line * LENGTH, sums, half, factor);
        }
    }
};
