// Attention on tensor cores, for 16-bit floats. A block takes 64 queries, 16 to a warp, and passes over
// their keys in tiles of 64. Of a 16 by 8 product, a lane holds two neighbours in rows lane / 4 and
// lane / 4 + 8; that is also how the next product wants its left side, so weights stay in registers.

constexpr int TILE = 64;
// Lines are 16 bytes longer than they need be, which spreads eight of them over all banks.
constexpr int PITCH = (DEPTH > WIDTH ? DEPTH : WIDTH) + 8;

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy `count` lines into a tile, and zeros into the rest of it.
template <int LENGTH> INLINE void fetch(T (*tile)[PITCH], const T* lines, i64 stride, int count) {
#pragma unroll
    for (int piece = threadIdx.x; piece < TILE * LENGTH / 8; piece += 128) {
        const int line = piece / (LENGTH / 8), feature = piece % (LENGTH / 8) * 8;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(&tile[line][feature])),
                     "l"(lines + min(line, count - 1) * stride + feature), "r"(line < count ? 16 : 0) : "memory");
    }
}

INLINE void await_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Four 8 by 8 matrices, whose lines start where the lanes point.
#define LOAD_MATRICES(suffix, to, from) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(from)) : "memory")

#define QUOTE(text) #text
#define NAME_OF(type) QUOTE(type)

INLINE void multiply_add(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME_OF(T) "." NAME_OF(T) ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE u32 pair(f32 low, f32 high) {
    u32 bits;
    asm("cvt.rn." NAME_OF(T) "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE f32 fast_exp(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
}

extern "C" __global__ void __launch_bounds__(128) attend_tiles(const Arguments p) {
    __shared__ __align__(16) T keys[TILE][PITCH], values[TILE][PITCH];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, queries = p.queries, bands = (queries + TILE - 1) / TILE;
    // The last queries see the most keys, so they go first.
    const int top = (bands - 1 - int(blockIdx.x % bands)) * TILE, head = blockIdx.x / bands % int(p.heads), batch = blockIdx.x / bands / int(p.heads);
    const int bottom = min(top + TILE, queries) - 1, group = head / int(p.sharing), start = p.first_key(top), end = p.end_key(bottom);
    const int rows[2] = {top + warp * 16 + lane / 4, top + warp * 16 + lane / 4 + 8};
    // Keys that every query of the block sees need no test.
    const int plain_start = p.first_key(bottom), plain_end = p.end_key(top);
    const f32 scale = p.scale();

    fetch<DEPTH>(values, p.q.at(batch, head, top), p.q.strides[2], queries - top);
    if (start < end) fetch<DEPTH>(keys, p.k.at(batch, group, start), p.k.strides[2], end - start);
    await_tiles();
    u32 query[DEPTH / 16][4];
#pragma unroll
    for (int d = 0; d < DEPTH / 16; d++) LOAD_MATRICES("", query[d], &values[warp * 16 + lane % 16][d * 16 + lane / 16 * 8]);

    f32 sums[WIDTH / 8][4] = {}, peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
    for (int first = start; first < end; first += TILE) {
        // Values arrive while the scores are worked out, and the next keys while the values are used.
        await_tiles();
        fetch<WIDTH>(values, p.v.at(batch, group, first), p.v.strides[2], end - first);
        f32 scores[TILE / 8][4] = {};
#pragma unroll
        for (int d = 0; d < DEPTH / 16; d++) {
#pragma unroll
            for (int n = 0; n < TILE / 16; n++) {
                u32 b[4];
                LOAD_MATRICES("", b, &keys[n * 16 + lane / 16 * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8]);
                multiply_add(scores[2 * n], query[d], b[0], b[1]);
                multiply_add(scores[2 * n + 1], query[d], b[2], b[3]);
            }
        }
        await_tiles();
        if (first + TILE < end) fetch<DEPTH>(keys, p.k.at(batch, group, first + TILE), p.k.strides[2], end - first - TILE);

#pragma unroll
        for (int n = 0; n < TILE / 2; n++) scores[n / 4][n % 4] *= scale;
        if (MASKED || first < plain_start || first + TILE > plain_end) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int row = min(rows[half], bottom), low = p.first_key(row), high = p.end_key(row);
#pragma unroll
                for (int n = 0; n < TILE / 4; n++) {
                    const int key = first + n / 2 * 8 + lane % 4 * 2 + n % 2;
                    f32& score = scores[n / 2][2 * half + n % 2];
                    if (key < low || key >= high) score = MINUS_INFINITY;
                    else if (MASKED) score = masked(score, p.mask.at(batch, head, row)[key * p.mask.strides[3]]);
                }
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            f32 peak = peaks[half];
#pragma unroll
            for (int n = 0; n < TILE / 4; n++) peak = fmaxf(peak, scores[n / 2][2 * half + n % 2]);
            peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, 1));
            peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, 2));
            const f32 shrink = fast_exp(peaks[half] - peak);
            peaks[half] = peak;
            totals[half] *= shrink;
#pragma unroll
            for (int n = 0; n < TILE / 4; n++) {
                f32& score = scores[n / 2][2 * half + n % 2];
                totals[half] += score = fast_exp(score - peak);
            }
#pragma unroll
            for (int n = 0; n < WIDTH / 4; n++) sums[n / 2][2 * half + n % 2] *= shrink;
        }
#pragma unroll
        for (int k = 0; k < TILE / 16; k++) {
            const f32 (&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
            const u32 weights[4] = {pair(left[0], left[1]), pair(left[2], left[3]), pair(right[0], right[1]), pair(right[2], right[3])};
#pragma unroll
            for (int n = 0; n < WIDTH / 16; n++) {
                u32 b[4];
                LOAD_MATRICES(".trans", b, &values[k * 16 + lane % 16][n * 16 + lane / 16 * 8]);
                multiply_add(sums[2 * n], weights, b[0], b[1]);
                multiply_add(sums[2 * n + 1], weights, b[2], b[3]);
            }
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        f32 total = totals[half];
        total += __shfl_xor_sync(WHOLE_WARP, total, 1);
        total += __shfl_xor_sync(WHOLE_WARP, total, 2);
        if (rows[half] > bottom) continue;
        const f32 factor = share(p, head, peaks[half], total);
        u32* out = (u32*)p.result(batch, head, rows[half]) + lane % 4;
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++) out[n * 4] = pair(sums[n][2 * half] * factor, sums[n][2 * half + 1] * factor);
    }
}
