// What attention's kernels for Hopper share. TMA stores a tile as panels of 64 features, whose 128-byte lines
// are swizzled, and WGMMA multiplies them from there.

constexpr int KEY_PANELS = (DEPTH + 63) / 64, VALUE_PANELS = (WIDTH + 63) / 64;

struct alignas(64) TensorMap {
    u64 words[16];
};

struct Barrier {
    u32 address;

    INLINE void expect(int arrivals) const {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
        publish_writes();
    }

    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
    }

    // Arrives, and has the round wait for so many more bytes.
    INLINE void announce(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }

    INLINE void wait(int round) const {
        asm volatile(
            "{\n.reg .pred passed;\n"
            "again: mbarrier.try_wait.parity.shared.b64 passed, [%0], %1;\n"
            "@!passed bra again;\n}" ::"r"(address),
            "r"(round & 1)
            : "memory");
    }

    // Arrives, and starts to copy a tile of so many LINES.
    template <int PANELS, int LINES>
    INLINE void fetch(u32 tile, const TensorMap& map, int batch, int head, int line) const {
        announce(PANELS * LINES * 128);
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            asm volatile(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile + panel * LINES * 128),
                "l"(&map), "r"(64 * panel), "r"(line), "r"(head), "r"(batch), "r"(address)
                : "memory");
        }
    }

    // The same for plain bytes.
    INLINE void fetch(u32 to, const void* from, int bytes) const {
        announce(bytes);
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                to),
            "l"(from), "r"(bytes), "r"(address)
            : "memory");
    }
};

// Starts the products of 64 `rows` of LENGTH, from a tile of HEIGHT, with each of a tile's `lines`.
template <int LENGTH, int HEIGHT, int N> INLINE void start_dots(f32 (&dots)[N][4], u32 rows, u32 lines) {
    pin(dots);
    begin_products();
#pragma unroll
    for (int step = 0; step < (LENGTH + 15) / 16; step++) {
        const int panel = step / 4 * 128, term = step % 4 * 32;
        start_product<8 * N>(dots, matrix(rows + panel * HEIGHT + term), matrix(lines + panel * 8 * N + term),
                             step > 0);
    }
    commit_products();
}

// Starts to add a tile's `lines`, each with its weight.
template <int N, int STEPS>
INLINE void start_sums(f32 (&sums)[N][4], const u32 (&weights)[STEPS][4], u32 lines) {
    constexpr int PANELS = N / 8, BYTES = 16 * STEPS * 128, AT_ONCE = 2 - PANELS % 2;
    pin(sums);
    begin_products();
#pragma unroll
    for (int at = 0; at < STEPS * PANELS; at += AT_ONCE) {
        const int step = at / PANELS, panel = at % PANELS;
        start_product<64 * AT_ONCE, true>(sums + 8 * panel, weights[step],
                                          matrix(lines + panel * BYTES + step * 2048, BYTES));
    }
    commit_products();
}

template <int STEPS> INLINE void as_left_sides(u32 (&sides)[STEPS][4], const f32 (&weights)[2 * STEPS][4]) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) as_left_side(sides[step], weights, step);
}

// The last warpgroup is the producer. It only fetches, and leaves most of its registers to the consumers.
constexpr int THREADS = 128 * (CONSUMERS + 1), AT_LAUNCH = (1 << 16) / (BLOCKS * THREADS) / 8 * 8;
constexpr int KEPT = BLOCKS == 1 ? 40 : 24, TAKEN = AT_LAUNCH + (AT_LAUNCH - KEPT) / CONSUMERS / 8 * 8;

INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT)); }
INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TAKEN)); }
INLINE int warpgroup() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0); }
