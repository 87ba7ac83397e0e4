// Flash attention in TF32 on Hopper, for up to 128 features. WGMMA truncates `float32` and cannot transpose
// it, so tiles pass through registers, where they are rounded and the values are turned. They are stored as
// panels of 32 terms, whose 128-byte lines are swizzled.

constexpr int QUERIES = 128, KEYS = 64, THREADS = 2 * QUERIES;
constexpr int KEY_PANELS = (DEPTH + 31) / 32, VALUE_LINES = (WIDTH + 63) / 64 * 64;
typedef Pack<f32, 4> Four;

// Rounds four terms into a tile of so many LINES.
template <int LINES> INLINE void put(u8* tile, int line, int piece, f32 a, f32 b, f32 c, f32 d) {
    *(uint4*)(tile + (piece / 8 * LINES + line) * 128 + (piece ^ line) % 8 * 16) =
        make_uint4(as_tf32(a), as_tf32(b), as_tf32(c), as_tf32(d));
}

// A thread's part of a tile of queries or keys.
template <int LINES> struct Upright {
    static constexpr int PIECES = DEPTH / 4, OWN = LINES * PIECES / THREADS;
    Four parts[OWN];

    // The last of `count` lines stands in for those beyond it.
    INLINE void load(const f32* lines, int stride, int count) {
#pragma unroll
        for (int n = 0; n < OWN; n++) {
            const u32 at = threadIdx.x + n * THREADS;
            parts[n] = load_pack<4>(lines + i64(min(int(at / PIECES), count - 1)) * stride + at % PIECES * 4);
        }
    }

    INLINE void store(u8* tile) const {
#pragma unroll
        for (int n = 0; n < OWN; n++) {
            const u32 at = threadIdx.x + n * THREADS;
            const f32(&four)[4] = parts[n].items;
            put<LINES>(tile, at / PIECES, at % PIECES, four[0], four[1], four[2], four[3]);
        }
    }
};

// A thread's part of a tile of values: four features of four keys, in each 64 features. The even keys of
// each eight come first, as a lane has their weights; and the even features of each 16, as `store_row`
// expects.
struct Turned {
    Four parts[VALUE_LINES / 64][4];

    INLINE static int piece() { return threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8; }
    INLINE static int feature(int n) { return 64 * n + threadIdx.x / 64 * 16 + threadIdx.x % 32 / 8 * 4; }

    INLINE void load(const f32* lines, int stride, int count) {
#pragma unroll
        for (int at = 0; at < VALUE_LINES / 16; at++) {
            const int key = piece() / 2 * 8 + piece() % 2 + at % 4 * 2;
            const bool present = key < count && feature(at / 4) < WIDTH;
            parts[at / 4][at % 4] =
                present ? load_pack<4>(lines + i64(key) * stride + feature(at / 4)) : Four{};
        }
    }

    INLINE void store(u8* tile) const {
#pragma unroll
        for (int at = 0; at < VALUE_LINES / 16; at++) {
            const int n = at % 4, own = feature(at / 4) + n;
            const Four(&keys)[4] = parts[at / 4];
            put<VALUE_LINES>(tile, own / 16 * 16 + own % 2 * 8 + own % 16 / 2, piece(), keys[0].items[n],
                             keys[1].items[n], keys[2].items[n], keys[3].items[n]);
        }
    }
};

#define WGMMA_TF32 "wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 {" FIRST_32 "}, "

template <bool ADDS> INLINE void start_dots(f32 (*sums)[4], u64 left, u64 right) {
    asm volatile(WGMMA_TF32 "%32, %33, %34, 1, 1;" : SUMS_32(sums, 0) : "l"(left), "l"(right), "n"(+ADDS));
}

INLINE void start_sums(f32 (*sums)[4], const u32 (&left)[4], u64 right) {
    asm volatile(WGMMA_TF32 "{%32, %33, %34, %35}, %36, 1, 1, 1;"
                 : SUMS_32(sums, 0)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
}

extern "C" __global__ void __launch_bounds__(THREADS, DEPTH <= 64 && WIDTH <= 64 ? 2 : 1)
    attend_hopper(const Arguments p) {
    extern __shared__ __align__(1024) u8 queries[];
    u8 *const keys = queries + KEY_PANELS * QUERIES * 128, *const values = keys + KEY_PANELS * KEYS * 128;
    Band<QUERIES> band(p);
    pdl_sync();
    band.narrow(p);
    const int end = band.end;
    const f32 *const key_lines = p.k.at(band.batch, band.group, 0), *const value_lines =
                                                                        p.v.at(band.batch, band.group, 0);
    Upright<KEYS> key;
    Turned value;
    const auto load_keys = [&](int first) {
        key.load(key_lines + first * p.k.strides[2], p.k.strides[2], end - first);
    };
    const auto load_values = [&](int first) {
        value.load(value_lines + first * p.v.strides[2], p.v.strides[2], end - first);
    };
    if (band.start < end) {
        Upright<QUERIES> query;
        query.load(p.q.at(band.batch, band.head, band.top), p.q.strides[2], band.count);
        load_keys(band.start), load_values(band.start);
        query.store(queries), key.store(keys);
    }

    Softmax softmax = band.softmax();
    f32 sums[VALUE_LINES / 8][4] = {};
    const u32 own_queries =
        shared_address(queries) + __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0) * 64 * 128;
    for (int first = band.start; first < end; first += KEYS) {
        // Each tile is stored while the tensor cores read the other.
        const bool has_next = first + KEYS < end;
        publish_writes(), __syncthreads();
        f32 scores[KEYS / 8][4];
        begin_products();
        start_dots<false>(scores, matrix(own_queries), matrix(shared_address(keys)));
#pragma unroll
        for (int step = 1; step < DEPTH / 8; step++) {
            const int panel = step / 4 * 128, term = step % 4 * 32;
            start_dots<true>(scores, matrix(own_queries + panel * QUERIES + term),
                             matrix(shared_address(keys) + panel * KEYS + term));
        }
        commit_products();
        value.store(values);
        if (has_next) load_keys(first + KEYS);
        await_products<0>(), pin(scores);
        softmax.score(p, scores, first, end, band.is_edge(first, KEYS));
        softmax.weigh(p, scores);
        softmax.shrink(sums);
        u32 weights[KEYS / 8][4];
#pragma unroll
        for (int n = 0; n < KEYS / 2; n++)
            weights[n / 4][n % 4] = as_tf32(scores[n / 4][n % 2 * 2 + n % 4 / 2]);

        publish_writes(), __syncthreads();
        pin(sums), begin_products();
#pragma unroll
        for (int at = 0; at < KEYS / 8 * VALUE_LINES / 64; at++) {
            const int step = at % (KEYS / 8), line = at / (KEYS / 8) * 64;
            start_sums(
                sums + line / 8, weights[step],
                matrix(shared_address(values) + (step / 4 * VALUE_LINES + line) * 128 + step % 4 * 32));
        }
        commit_products();
        if (has_next) key.store(keys), load_values(first + KEYS);
        await_products<0>(), pin(sums);
    }
    band.finish(p, softmax, sums);
}
