// A merge sort of rows. An item is a key with its position, so no two are equal and the sort is stable.
// One launch sorts runs of up to a tile in shared memory; each further one merges pairs of runs.

constexpr int TILE = THREADS * EACH;

#if defined(BARE)
// Where only values of up to 32 bits are wanted, an item is a key that can be turned back.
struct Item {
    u32 bits;

    // The shift takes NaNs with a sign from before minus infinity round to the end.
    static INLINE Item of(f32 x, u32) {
        return {(__float_as_uint(x) ^ (__float_as_int(x) >> 31 | 1u << 31)) - 0x7fffff};
    }
    template <class V> static INLINE Item of(V x, u32) { return {key(x)}; }
    INLINE f32 value(f32) const {
        return __uint_as_float((bits + 0x7fffff) ^ (i32(~(bits + 0x7fffff)) >> 31 | 1u << 31));
    }
    template <class V> INLINE V value(V) const { return V(bits ^ key(V(0))); }
    INLINE bool operator<(Item other) const { return bits < other.bits; }
};
#define LAST Item{~0u}
#elif THREADS == 512
struct Item {
    u64 bits;

    static INLINE Item of(Value<T> x, u32 position) { return {u64(key(x)) << 32 | position}; }
    INLINE u32 position() const { return u32(bits); }
    INLINE bool operator<(Item other) const { return bits < other.bits; }
};
#define LAST Item{~0ull}
#else
struct alignas(16) Item {
    u64 bits, place;

    static INLINE Item of(Value<T> x, u32 position) { return {key(x), position}; }
    INLINE u32 position() const { return u32(place); }
    INLINE bool operator<(Item other) const {
        return bits < other.bits || (bits == other.bits && position() < other.position());
    }
};
#define LAST Item{~0ull, ~0u}
#endif

struct Arguments {
    const T* input;
    const Item* runs;
    // Exactly one of these three is written.
    Item* merged;
    u32* positions;
    T* values;
    i64 rows, size, run;

    INLINE void put(i64 row, i64 rank, Item item) const {
        if (merged) merged[row * size + rank] = item;
#ifdef BARE
        else values[row * size + rank] = encode<T>(item.value(Value<T>()));
#else
        else if (positions) positions[row * size + rank] = item.position();
        else values[row * size + rank] = input[row * size + item.position()];
#endif
    }
};

// A gap after each thread's items spreads the threads over the banks.
struct Tile {
    Item items[TILE + THREADS];

    INLINE Item& operator[](int place) { return items[place + u32(place) / EACH]; }

    // The items from `rank` on in the merge of `[first, middle)` and `[middle, end)`.
    INLINE void merge(int first, int middle, int end, int rank, Item (&out)[EACH]) {
        int low = max(0, rank - (end - middle));
        for (int high = min(rank, middle - first); low < high;) {
            const int probe = (low + high) >> 1;
            if ((*this)[first + probe] < (*this)[middle + rank - 1 - probe]) low = probe + 1;
            else high = probe;
        }
        int i = first + low, j = middle + rank - low;
        Item a = i < middle ? (*this)[i] : LAST, b = j < end ? (*this)[j] : LAST;
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            const bool second = b < a;
            out[k] = second ? b : a;
            const int next = second ? ++j : ++i;
            const Item fetched = next < (second ? end : middle) ? (*this)[next] : LAST;
            a = second ? a : fetched;
            b = second ? fetched : b;
        }
    }

    INLINE void replace(const Item (&own)[EACH]) {
        __syncthreads();
#pragma unroll
        for (int k = 0; k < EACH; k++) items[threadIdx.x * (EACH + 1) + k] = own[k];
        __syncthreads();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) sort_runs(const Arguments p) {
    __shared__ Tile tile;
    pdl_sync();
    const int run = p.run, team = run / EACH, member = threadIdx.x % team, own = threadIdx.x * EACH;
    const i64 runs = (p.size + run - 1) / run, number = i64(blockIdx.x) * (TILE / run) + threadIdx.x / team;
    const i64 row = number / runs, start = number % runs * run;
    const int length = row < p.rows ? min(p.run, p.size - start) : 0;
    Item items[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const int at = member + k * team;
        items[k] = at < length ? Item::of(decode(p.input[row * p.size + start + at]), start + at) : LAST;
    }
#pragma unroll
    for (int round = 0; round < EACH; round++) {
#pragma unroll
        for (int k = round % 2; k + 1 < EACH; k += 2) {
            const Item a = items[k], b = items[k + 1];
            items[k] = b < a ? b : a;
            items[k + 1] = b < a ? a : b;
        }
    }
    tile.replace(items);
    for (int width = EACH; width < run; width *= 2) {
        const int first = own & -(2 * width);
        tile.merge(first, first + width, first + 2 * width, own - first, items);
        tile.replace(items);
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const int at = member + k * team;
        if (at < length) p.put(row, start + at, tile[(own & -run) + at]);
    }
}

// For a few short rows, such as a router's scores, a thread counts the items before its own. That is more
// work than merging, but all of it at once.
extern "C" __global__ void __launch_bounds__(THREADS) rank_rows(const Arguments p) {
    __shared__ Item items[THREADS];
    const int size = p.size, at = threadIdx.x % size, first = threadIdx.x - at, rows = blockDim.x / size;
    const i64 row = i64(blockIdx.x) * rows + threadIdx.x / size;
    const bool present = threadIdx.x / size < rows && row < p.rows;
    pdl_sync();
    const Item own = items[threadIdx.x] = present ? Item::of(decode(p.input[row * size + at]), at) : LAST;
    __syncthreads();
    if (!present) return;
    int rank = 0;
#pragma unroll 16
    for (int other = 0; other < size; other++) {
#ifdef BARE
        rank += other < at ? !(own < items[first + other]) : items[first + other] < own;
#else
        rank += items[first + other] < own;
#endif
    }
    p.put(row, rank, own);
}

// How many of the first `rank` items of the merge of two runs come from `a`. A warp probes together.
INLINE i64 taken_from_first(const Item* a, i64 a_length, const Item* b, i64 b_length, i64 rank) {
    i64 low = max(0ll, rank - b_length), high = min(rank, a_length);
    while (low < high) {
        const i64 step = (high - low + 31) / 32, probe = low + threadIdx.x % 32 * step;
        const int below = __popc(__ballot_sync(WHOLE_WARP, probe < high && a[probe] < b[rank - 1 - probe]));
        high = min(high, low + below * step);
        if (below > 0) low += (below - 1) * step + 1;
    }
    return low;
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_runs(const Arguments p) {
    __shared__ Tile tile;
    __shared__ i64 bounds[2];
    pdl_sync();
    const i64 tiles = (p.size + TILE - 1) / TILE, row = blockIdx.x / tiles, start = blockIdx.x % tiles * TILE;
    const i64 pair = start & -(2 * p.run), rank = start - pair;
    const i64 a_length = min(p.run, p.size - pair), b_length = min(p.run, p.size - pair - a_length);
    const Item *a = p.runs + row * p.size + pair, *b = a + a_length;
    const int length = min(i64(TILE), p.size - start);
    if (threadIdx.x < 64) {
        bounds[threadIdx.x / 32] =
            taken_from_first(a, a_length, b, b_length, rank + threadIdx.x / 32 * length);
    }
    __syncthreads();
    const int from_a = bounds[1] - bounds[0];
    a += bounds[0];
    b += rank - bounds[0];
    Item items[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const int at = threadIdx.x + k * THREADS;
        items[k] = at < length ? *(at < from_a ? a + at : b + (at - from_a)) : LAST;
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) tile[threadIdx.x + k * THREADS] = items[k];
    __syncthreads();
    tile.merge(0, from_a, TILE, threadIdx.x * EACH, items);
    tile.replace(items);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const int at = threadIdx.x + k * THREADS;
        if (at < length) p.put(row, start + at, tile[at]);
    }
}
