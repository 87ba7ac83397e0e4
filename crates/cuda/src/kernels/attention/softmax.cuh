// A running softmax over tiles of scores, as tensor cores leave them: a lane has parts of two rows.

constexpr bool TF32 = sizeof(T) == 4;
constexpr f32 LOG2_E = 1.442695041f;

INLINE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

// With no mask to add, and with a positive scale, scaling can wait and be part of the exponential's argument.
constexpr bool SCALES_LATE = (!MASKED || IS_PACKED<MASK>) && POSITIVE;

// Masks one `half` of a lane's scores, which are of the keys from `first` on. Those from `end` on are not
// read. All loads come before any use, or each would wait for the one before.
template <int N, class E>
INLINE void apply_mask(f32 (&scores)[N][4], int half, const E* row, i64 stride, int first, int end) {
    const int own = threadIdx.x % 4 * 2;
    if constexpr (IS_PACKED<E>) {
        u32 words[N / 4 + 1];
#pragma unroll
        for (int n = 0; n <= N / 4; n++) words[n] = row[2 + first / 32 + n].bits;
#pragma unroll
        for (int n = 0; n < 2 * N; n++) {
            const u32 bits = __funnelshift_r(words[n / 8], words[n / 8 + 1], first) >> own;
            if (!(bits & 1 << (n / 2 % 4 * 8 + n % 2))) scores[n / 2][2 * half + n % 2] = MINUS_INFINITY;
        }
    } else {
        E terms[2 * N];
        if (stride == 1 && first + 8 * N <= end) {
#pragma unroll
            for (int n = 0; n < 2 * N; n++) terms[n] = (row + first + own)[n / 2 * 8 + n % 2];
            if (N > 2)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(row + min(first + N * (8 + own), end - 1)));
        } else {
#pragma unroll
            for (int n = 0; n < 2 * N; n++)
                terms[n] = row[min(first + own + n / 2 * 8 + n % 2, end - 1) * stride];
        }
#pragma unroll
        for (int n = 0; n < 2 * N; n++)
            scores[n / 2][2 * half + n % 2] = masked(scores[n / 2][2 * half + n % 2], terms[n]);
    }
}

struct Softmax {
    f32 peaks[2] = {LOWEST, LOWEST}, totals[2] = {}, shrinks[2];
    // Of each row, its head and its query.
    int batch, heads[2], queries[2];

    // Scales and masks the products with the keys from `first` on. Only a tile at an `edge` has keys that
    // are out of some row's reach, or beyond `end`.
    template <int N>
    INLINE void score(const Arguments& p, f32 (&scores)[N][4], int first, int end, bool edge) const {
        if (!SCALES_LATE) {
#pragma unroll
            for (int n = 0; n < 4 * N; n++) scores[n / 4][n % 4] *= p.scale();
        }
#pragma unroll
        for (int half = 0; half < 2 && MASKED; half++) {
            apply_mask(scores, half, p.mask.at(batch, heads[half], queries[half]), p.mask.strides[3], first,
                       end);
        }
        if (!edge) return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int own = first + threadIdx.x % 4 * 2;
            const int low = p.first_key(queries[half]) - own, high = min(end, p.end_key(queries[half])) - own;
#pragma unroll
            for (int n = 0; n < 2 * N; n++) {
                const int key = n / 2 * 8 + n % 2;
                if (key < low || key >= high) scores[n / 2][2 * half + n % 2] = MINUS_INFINITY;
            }
        }
    }

    // Turns scores into weights, and leaves in `shrinks` what the sums so far must be multiplied by.
    template <int N> INLINE void weigh(const Arguments& p, f32 (&scores)[N][4]) {
        const f32 factor = p.scale() * LOG2_E;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            f32 peak = MINUS_INFINITY, total = 0;
#pragma unroll
            for (int n = 0; n < 2 * N; n++) peak = fmaxf(peak, scores[n / 2][2 * half + n % 2]);
            peak = fmaxf(peaks[half], SCALES_LATE ? row_max(peak) * factor : row_max(peak));
            shrinks[half] = fast_exp2((peaks[half] - peak) * (SCALES_LATE ? 1 : LOG2_E));
            peaks[half] = peak;
#pragma unroll
            for (int n = 0; n < 2 * N; n++) {
                f32& score = scores[n / 2][2 * half + n % 2];
                total += score =
                    fast_exp2(SCALES_LATE ? fmaf(score, factor, -peak) : (score - peak) * LOG2_E);
            }
            totals[half] = fmaf(totals[half], shrinks[half], total);
        }
    }

    template <int N> INLINE void shrink(f32 (&sums)[N][4]) const {
#pragma unroll
        for (int n = 0; n < 4 * N; n++) sums[n / 4][n % 4] *= shrinks[n % 4 / 2];
    }

    // The greatest score of a row.
    INLINE f32 peak(int half) const { return SCALES_LATE ? peaks[half] * (1 / LOG2_E) : peaks[half]; }
};

// Sixteen columns of weights as the left side of a product.
template <int N> INLINE void as_left_side(u32 (&side)[4], const f32 (&weights)[N][4], int step) {
    const f32(&low)[4] = weights[2 * step], (&high)[4] = weights[2 * step + 1];
    side[0] = pair(low[0], low[1]), side[1] = pair(low[2], low[3]), side[2] = pair(high[0], high[1]),
    side[3] = pair(high[2], high[3]);
}

// Writes this lane's part of one of its rows.
template <int LENGTH, class E, int N>
INLINE void store_row(E* row, const f32 (&sums)[N][4], int half, f32 factor) {
    const auto sum = [&](int n, int place) { return sums[n][2 * half + place] * factor; };
#pragma unroll
    for (int n = 0; n < LENGTH / 8; n += 1 + TF32) {
        if constexpr (TF32)
            ((float4*)row)[n * 2 + threadIdx.x % 4] = {sum(n, 0), sum(n + 1, 0), sum(n, 1), sum(n + 1, 1)};
        else if constexpr (sizeof(E) == 4) ((float2*)row)[n * 4 + threadIdx.x % 4] = {sum(n, 0), sum(n, 1)};
        else ((u32*)row)[n * 4 + threadIdx.x % 4] = pair(sum(n, 0), sum(n, 1));
    }
}
