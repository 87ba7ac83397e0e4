// The main loop of a tiled GEMM: a ring of STAGES, and WGMMA on Hopper or `mma` elsewhere.

#if __CUDA_ARCH__ == 900
#define HAS_WGMMA 1
#endif

// The stages that are on their way while one is multiplied.
constexpr int AHEAD = STAGES - 1;

struct Mainloop {
    u8* room;
    int steps;
    // By band and eight rows.
    f32 sums[BANDS][ROWS / 8][4] = {};

    INLINE Mainloop(int depth) : steps((depth + STEP - 1) / STEP) {
        extern __shared__ __align__(1024) u8 stages[];
        room = stages;
    }

    INLINE u8* rows_of(int stage) const { return room + stage * Rows::BYTES; }
    INLINE u8* weights_of(int stage) const { return rows_of(STAGES) + stage * Weights::BYTES; }

    INLINE void begin(Weights& weights) const {
        weights.begin();
#pragma unroll 1
        for (int step = 0; step < min(AHEAD, steps); step++) weights.fetch(shared_address(weights_of(step)));
    }

    // After `begin`. Where tiles are UNEVEN, the tensor cores skip most of the rows that one lacks.
    INLINE void run(Weights& weights, Rows rows, int count) {
#pragma unroll 1
        for (int step = 0; step < AHEAD; step++) {
            if (step < steps) rows.fetch(shared_address(rows_of(step)));
            commit_copies();
        }
        if constexpr (ROWS == 128 && UNEVEN) {
            if (count <= 32) return run_with<32>(weights, rows);
            if (count <= 64) return run_with<64>(weights, rows);
            if (count <= 96) return run_with<96>(weights, rows);
        }
        run_with<ROWS>(weights, rows);
    }

    template <int N> INLINE void run_with(Weights& weights, Rows& rows) {
#pragma unroll 1
        for (int step = 0, stage = 0, free = AHEAD; step < steps;
             step++, free = stage, stage = stage + 1 == STAGES ? 0 : stage + 1) {
            await_copies<AHEAD - 1>();
            __syncthreads();
#pragma unroll
            for (int term = 0; term < STEP; term += 32) {
                Fragments left;
#if HAS_WGMMA
                // One product runs while the next is decoded.
                if (term >= 64) await_products<1>();
#endif
                weights.decode(weights_of(stage), step, term, left);
                multiply<N>(left, rows_of(stage) + term / 64 * Rows::PANEL, term % 64);
                // The copies are issued while the tensor cores are busy.
                if (term != (STEP > 64 ? 0 : 32)) continue;
                if (step + AHEAD < steps) {
                    weights.fetch(shared_address(weights_of(free)));
                    rows.fetch(shared_address(rows_of(free)));
                }
                commit_copies();
            }
#if HAS_WGMMA
            await_products<0>();
#endif
        }
#if HAS_WGMMA
        await_products<0>();
#pragma unroll
        for (int band = 0; band < BANDS; band++) pin(sums[band]);
#endif
    }

    // Adds the products with 32 terms of a panel.
    template <int N> INLINE void multiply(const Fragments& left, const u8* panel, int term) {
#if HAS_WGMMA
        begin_products();
#pragma unroll
        for (int at = 0; at < 2 * BANDS; at++) {
            const int half = at / BANDS, band = at % BANDS;
            const u64 right = matrix(shared_address(panel)) + term / 8 + 2 * half;
            start_product<(N < 128 ? N : 128), false>(sums[band], left[half][band], right);
            if constexpr (N > 128)
                start_product<N - 128, false>(sums[band] + 16, left[half][band], right + 128 * 128 / 16);
        }
        commit_products();
#else
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int n = 0; n < N / 8; n++) {
            u32 right[4];
            load_matrices<false>(right,
                                 panel + (8 * n + lane % 8) * 128 + ((term / 8 + lane / 8) ^ lane % 8) * 16);
#pragma unroll
            for (int at = 0; at < 2 * BANDS; at++) {
                const int half = at / BANDS, band = at % BANDS;
                multiply_add(sums[band][n], left[half][band], right[2 * half], right[2 * half + 1]);
            }
        }
#endif
    }

    // Calls `visit` with each of the lane's rows below `count`, and its sums for the lane's lines.
    template <class Visit> INLINE void each_row(int count, Visit visit) const {
#pragma unroll
        for (int at = 0; at < ROWS / 4; at++) {
            Pack<f32, OWN> own;
#pragma unroll
            for (int line = 0; line < OWN; line++)
                own.items[line] = sums[line / 2][at / 2][line % 2 * 2 + at % 2];
            const int row = at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2;
            if (row < count) visit(row, own);
        }
    }
};
