// The gathered and segmented products of matmul.cu where one length is a low rank, as in LoRA on experts.
// They are bound by their one large operand. A thread takes eight of the rank at a time, and LONG of the long
// axis. The small matrices come from the L1 cache, in packs along the long axis if PACKS_LONG, or else along
// the rank.

constexpr int RANKS = 8, WARPS = 8, LONG = PACKS_LONG ? PACK : 1;

INLINE f32 add(f32 a, f32 b) { return a + b; }

#ifdef INDEX
// A thread's part of a small matrix, with zeros beyond so many `ranks`.
struct Patch {
    f32 at[RANKS][LONG];

    INLINE Patch(const T* first, I rank_step, I ranks) {
#pragma unroll
        for (int rank = 0; rank < RANKS; rank += PACK / LONG) {
            const Pack<T, PACK> pack =
                rank < ranks ? load_pack<PACK>(first + rank * rank_step) : Pack<T, PACK>{};
#pragma unroll
            for (int n = 0; n < PACK; n++) at[rank + n / LONG][n % LONG] = decode(pack.items[n]);
        }
    }
};

// A warp's ROWS. Those that have the same matrix, as sorted rows do, share its loads.
struct Rows {
    I top, matrices[ROWS];
    const T* lefts[ROWS];
    // A bit for each row that is still to do, and for each that has the current matrix.
    u32 pending, current = 0;
    Factors factors;

    INLINE static I first() { return (I(blockIdx.x) * WARPS + threadIdx.x / 32) * ROWS; }

    INLINE Rows(const Arguments& p) : top(first()), factors(p, top / I(p.result.m)) {
        pending = (1u << min(I(ROWS), I(p.stack) - top)) - 1;
#pragma unroll
        for (int own = 0; own < ROWS; own++) {
            const I row = min(top + own, I(p.stack) - 1), m = p.result.m;
            const Factors chosen(p, row / m);
            lefts[own] = chosen.at(0, row % m, 0), matrices[own] = chosen.starts[1];
        }
    }

    INLINE bool next_matrix() {
        pending &= ~current, current = 0;
#pragma unroll
        for (int own = 0; own < ROWS; own++) {
            if (!(pending >> own & 1)) continue;
            if (current == 0) factors.starts[1] = matrices[own];
            if (factors.starts[1] == matrices[own]) current |= 1 << own;
        }
        return current != 0;
    }

    INLINE bool has(int own) const { return current >> own & 1; }
    INLINE const T* left(int own, I term) const {
        return lefts[own] + term * I(factors.p.sides[0].column_step);
    }
};

// The rank is the number of columns. A warp takes eight of each of its rows.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) contract(const Arguments p) {
    constexpr int TURNS = LONG > 1 ? 2 : ROWS > 1 ? 4 : 8;
    const I n = p.result.n, left = blockIdx.y * RANKS;
    pdl_sync();
    if (Rows::first() >= p.stack) return;
    for (Rows rows(p); rows.next_matrix();) {
        f32 sums[ROWS][RANKS] = {};
#pragma unroll TURNS
        for (I term = threadIdx.x % 32 * LONG; term < rows.factors.end; term += 32 * LONG) {
            Pack<T, LONG> x[ROWS];
#pragma unroll
            for (int own = 0; own < ROWS; own++) x[own] = load_pack<LONG>(rows.left(own, term));
            const Patch patch(rows.factors.at(1, term, left), p.sides[1].column_step, n - left);
#pragma unroll
            for (int at = 0; at < ROWS * RANKS * LONG; at++) {
                const int own = at / RANKS / LONG, rank = at % RANKS, item = at / RANKS % LONG;
                sums[own][rank] = fmaf(decode(x[own].items[item]), patch.at[rank][item], sums[own][rank]);
            }
        }
#pragma unroll
        for (int own = 0; own < ROWS; own++) {
            if (!rows.has(own)) continue;
#pragma unroll
            for (int rank = 0; rank < RANKS; rank++) {
                const f32 sum = fold_lanes(sums[own][rank], 32, add);
                if (threadIdx.x % 32 == rank && left + rank < n)
                    p.result.out[(rows.top + own) * n + left + rank] = encode<T>(sum);
            }
        }
    }
}

// The rank is the number of terms. A warp takes 256 columns of each of its rows.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) expand(const Arguments p) {
    constexpr int STEPS = 8 / LONG;
    const I n = p.result.n, terms = p.result.k;
    const auto column = [&](int step) {
        return I(blockIdx.y) * 256 + (32 * step + I(threadIdx.x % 32)) * LONG;
    };
    pdl_sync();
    if (Rows::first() >= p.stack) return;
    for (Rows rows(p); rows.next_matrix();) {
        f32 sums[ROWS][STEPS][LONG] = {};
        for (I first = 0; first < terms; first += RANKS) {
            f32 x[ROWS][RANKS];
#pragma unroll
            for (int at = 0; at < ROWS * RANKS; at++) {
                const I term = first + at % RANKS;
                x[at / RANKS][at % RANKS] = term < terms ? decode(*rows.left(at / RANKS, term)) : 0;
            }
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const Patch patch(rows.factors.at(1, first, min(column(step), n - LONG)), p.sides[1].row_step,
                                  terms - first);
#pragma unroll
                for (int at = 0; at < ROWS * RANKS * LONG; at++) {
                    const int own = at / LONG / RANKS, rank = at / LONG % RANKS;
                    f32& sum = sums[own][step][at % LONG];
                    sum = fmaf(x[own][rank], patch.at[rank][at % LONG], sum);
                }
            }
        }
#pragma unroll
        for (int place = 0; place < ROWS * STEPS; place++) {
            const int own = place / STEPS, step = place % STEPS;
            Pack<T, LONG> results;
#pragma unroll
            for (int at = 0; at < LONG; at++) results.items[at] = encode<T>(sums[own][step][at]);
            if (rows.has(own) && column(step) < n)
                store_pack(p.result.out + (rows.top + own) * n + column(step), results);
        }
    }
}
#else
// The rank is the number of rows, or of columns if the THIN side is the right one. A block takes 32 packs of
// the other length, and its warps share a segment's terms.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) sum_segments(const Arguments p) {
    __shared__ f32 partial[WARPS][RANKS * LONG][32];
    const I ranks = THIN ? p.result.n : p.result.m, length = THIN ? p.result.m : p.result.n;
    const I bands = (ranks + RANKS - 1) / RANKS, segment = blockIdx.x / bands,
            first = blockIdx.x % bands * RANKS;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const I own = (I(blockIdx.y) * 32 + lane) * LONG;
    pdl_sync();
    const Factors factors(p, segment);
    const auto at = [&](int side, I line, I term) {
        return side ? factors.at(1, term, line) : factors.at(0, line, term);
    };
    f32 sums[RANKS * LONG] = {};
    // The busiest expert decides the time, so many terms are in flight. Each lane loads one small factor for
    // every four of them.
    constexpr int TERMS = 16;
    for (I start = factors.first + warp * TERMS; start < factors.end; start += WARPS * TERMS) {
        Pack<T, LONG> large[TERMS] = {};
        f32 small[TERMS * RANKS / 32] = {};
#pragma unroll
        for (int n = 0; n < TERMS * RANKS / 32; n++) {
            const I term = start + (32 * n + lane) / RANKS;
            if (term < factors.end) small[n] = decode(*at(THIN, min(first + lane % RANKS, ranks - 1), term));
        }
#pragma unroll
        for (int term = 0; term < TERMS; term++) {
            if (start + term < factors.end)
                large[term] = load_pack<LONG>(at(!THIN, min(own, length - LONG), start + term));
        }
#pragma unroll
        for (int place = 0; place < TERMS * RANKS; place++) {
            const f32 factor = __shfl_sync(~0u, small[place / 32], place % 32);
#pragma unroll
            for (int n = 0; n < LONG; n++) {
                f32& sum = sums[place % RANKS * LONG + n];
                sum = fmaf(factor, decode(large[place / RANKS].items[n]), sum);
            }
        }
    }
#pragma unroll
    for (int n = 0; n < RANKS * LONG; n++) partial[warp][n][lane] = sums[n];
    __syncthreads();
    static_assert(WARPS == RANKS);
    for (int n = 0; n < LONG && first + warp < ranks && own < length; n++) {
        f32 sum = 0;
#pragma unroll
        for (int other = 0; other < WARPS; other++) sum += partial[other][warp * LONG + n][lane];
        const I place = THIN ? (own + n) * ranks + first + warp : (first + warp) * length + own + n;
        p.result.out[segment * ranks * length + place] = encode<T>(sum);
    }
}
#endif
