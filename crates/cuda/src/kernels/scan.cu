// Scans `[outer, size, inner]` with COMBINE, in chunks along the middle axis. A launch either writes
// each chunk's total, or the scan itself given the fold of all that comes before each chunk.
// A thread has STEPS loads in flight.

typedef Value<T> V;

struct Arguments {
    const T* input;
    T* out;
    V* totals;
    const V* before;
    i64 size, inner, chunk, chunks, count, reverse, inclusive;
    u64 identity;
};

// One chunk, and the way through it.
struct Chunk {
    i64 start, step;
    int length;

    INLINE Chunk(const Arguments& p, i64 number) {
        const i64 line = number / p.inner, first = line % p.chunks * p.chunk;
        start = (line / p.chunks * p.size + (p.reverse ? p.size - 1 - first : first)) * p.inner
                + number % p.inner;
        step = p.reverse ? -p.inner : p.inner;
        length = min(p.chunk, p.size - first);
    }
};

// A warp to a chunk, for long contiguous rows.
extern "C" __global__ void scan_rows(const Arguments p) {
    pdl_sync();
    const i64 number = i64(blockIdx.x) * 8 + threadIdx.x / 32;
    if (number >= p.count) return;
    const Chunk chunk(p, number);
    const int lane = threadIdx.x % 32;
    const V identity = from_bits<V>(p.identity), before = p.before ? p.before[number] : identity;
    V carry = identity;
    for (int first = lane; first - lane < chunk.length; first += 32 * STEPS) {
        V x[STEPS];
#pragma unroll
        for (int j = 0; j < STEPS; j++) {
            const int at = first + 32 * j;
            x[j] = at < chunk.length ? decode(p.input[chunk.start + at * chunk.step]) : identity;
        }
        if (p.totals) {
#pragma unroll
            for (int j = 1; j < STEPS; j++) x[0] = COMBINE(x[0], x[j]);
            carry = COMBINE(carry, x[0]);
            continue;
        }
#pragma unroll
        for (int j = 0; j < STEPS; j++) {
#pragma unroll
            for (int reach = 1; reach < 32; reach *= 2) {
                const V earlier = from_lane(x[j], lane - reach);
                if (lane >= reach) x[j] = COMBINE(earlier, x[j]);
            }
            V own = x[j];
            if (!p.inclusive) {
                const V earlier = from_lane(own, lane - 1);
                own = lane > 0 ? earlier : identity;
            }
            const int at = first + 32 * j;
            if (at < chunk.length)
                p.out[chunk.start + at * chunk.step] = encode<T>(COMBINE(before, COMBINE(carry, own)));
            carry = COMBINE(carry, from_lane(x[j], 31));
        }
    }
    if (p.totals) p.totals[number] = fold_lanes(carry, 32, [](V a, V b) { return COMBINE(a, b); });
}

// A thread to a chunk.
extern "C" __global__ void scan_columns(const Arguments p) {
    pdl_sync();
    const i64 number = i64(blockIdx.x) * 256 + threadIdx.x;
    if (number >= p.count) return;
    const Chunk chunk(p, number);
    const V identity = from_bits<V>(p.identity), before = p.before ? p.before[number] : identity;
    V carry = identity;
    for (int first = 0; first < chunk.length; first += STEPS) {
        V x[STEPS], block = identity;
#pragma unroll
        for (int j = 0; j < STEPS; j++) {
            x[j] =
                first + j < chunk.length ? decode(p.input[chunk.start + (first + j) * chunk.step]) : identity;
        }
#pragma unroll
        for (int j = 0; j < STEPS; j++) {
            const V next = COMBINE(block, x[j]);
            if (!p.totals && first + j < chunk.length) {
                const V result = COMBINE(before, COMBINE(carry, p.inclusive ? next : block));
                p.out[chunk.start + (first + j) * chunk.step] = encode<T>(result);
            }
            block = next;
        }
        carry = COMBINE(carry, block);
    }
    if (p.totals) p.totals[number] = carry;
}
