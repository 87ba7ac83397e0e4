// A warp's ring of STAGES tiles of weights that are on their way from memory.
//
// A tile is OCTETS times eight chunks of each of eight lines. A lane has one chunk of each octet, of two lines that
// are four apart. The first EARLY_STAGES are asked for before the kernel before has ended.

#if BITS >= 16
// Plain weights go straight into registers, which streams them fastest.
constexpr int UNROLLED_STAGES = STAGES, EARLY_STAGES = STAGES, SHARED_TILES = 0;

INLINE void commit_copies() {}
INLINE void await_tile() {}

struct Tile {
    Chunk chunks[OCTETS][2];

    // Starts to load a line from chunk `first` on, and zeros from chunk `end` on.
    INLINE void fetch(int line, const Line& from, u32 first, u32 end) {
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            if (!RAGGED || first + threadIdx.x % 8 + 8 * octet < end) chunks[octet][line].load(from.advanced(8 * octet), first + threadIdx.x % 8);
            else chunks[octet][line] = {};
        }
    }

    INLINE Chunk chunk(int octet, int line, const Line&) const { return chunks[octet][line]; }
};

struct Ring {
    Tile tiles[STAGES];

    INLINE Ring(void*) {}
};
#else
// Packed weights are copied into shared memory. Loads into registers share a scoreboard, so waiting for one tile
// would wait for all, and memory would be idle while they are decoded.
constexpr int UNROLLED_STAGES = 1, EARLY_STAGES = 1, SHARED_TILES = THREADS / 32 * STAGES;

// Copies `present` bytes, and zeros up to BYTES.
template <int BYTES> INLINE void start_copy(void* to, const void* from, int present) {
#if __CUDA_ARCH__ >= 800
    if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(present) : "memory");
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)), "l"(from), "r"(present), "n"(BYTES) : "memory");
#else
    Pack<u8, BYTES> bytes = {};
    if (present == BYTES) bytes = load_pack<BYTES>((const u8*)from);
#pragma unroll
    for (int at = 0; at < 3; at++) {
        if (at < present && present < BYTES) bytes.items[at] = ((const u8*)from)[at];
    }
    store_pack((u8*)to, bytes);
#endif
}

// Ends the copies of a tile.
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for the oldest of the warp's STAGES tiles.
INLINE void await_tile() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
#endif
    __syncwarp();
}

// The words of a chunk that one copy takes, and the arrays that have an element for each group.
constexpr int PIECE = WORDS % 4 == 0 ? 4 : WORDS % 2 == 0 ? 2 : 1, FACTORS = AFFINE ? 2 : 1;

INLINE const u8* factors_of(const Line& line, int factor) { return (const u8*)(factor ? line.biases : line.scales); }

// How far into a word they start. Only SKEWED lines have them anywhere but at its start.
INLINE int skew_of(const Line& line, int factor) { return SKEWED ? u64(factors_of(line, factor)) % 4 : 0; }

struct Tile {
    // The chunks by octet, line and lane; and then the scales and biases by line, array and lane.
    // The eight lanes of a line share the latter: they copy whole words, from the one in which the first starts.
    alignas(16) u32 words[OCTETS * 2 * WORDS + 2 * FACTORS][32];

    INLINE u32* octet_of(int octet, int line) { return words[(octet * 2 + line) * WORDS] + threadIdx.x % 32 / 8 * 8 * WORDS; }
    INLINE u32* factors(int line, int factor) { return words[OCTETS * 2 * WORDS + line * FACTORS + factor] + threadIdx.x % 32 / 8 * 8; }

    // Starts to copy a line from chunk `first` on, and zeros from chunk `end` on.
    INLINE void fetch(int line, const Line& from, u32 first, u32 end) {
        const u32 lane = threadIdx.x % 8;
        const u32* const own = from.words + u64(first) * WORDS + lane * PIECE;
        // Neighbouring lanes copy neighbouring pieces, whoever's chunks they are.
#pragma unroll
        for (int at = 0; at < 8 * OCTETS * WORDS; at += 8 * PIECE) {
            const bool present = !RAGGED || first + (at + lane * PIECE) / WORDS < end;
            start_copy<4 * PIECE>(octet_of(at / (8 * WORDS), line) + at % (8 * WORDS) + lane * PIECE, own + at, present ? 4 * PIECE : 0);
        }
        const int bytes = (RAGGED ? min(end - first, 8 * OCTETS) : 8 * OCTETS) / (GROUP / CHUNK) * sizeof(Scale);
#pragma unroll
        for (int factor = 0; factor < FACTORS; factor++) {
            const int skew = skew_of(from, factor), present = max(0, min(skew + bytes - 4 * int(lane), 4));
            const u8* const word = factors_of(from, factor) - skew + (first / (GROUP / CHUNK) * u32(sizeof(Scale)) + 4 * lane);
            if (SKEWED || RAGGED) start_copy<4>(factors(line, factor) + lane, word, present);
            else if (present) start_copy<4>(factors(line, factor) + lane, word, 4);
        }
    }

    // This lane's chunk of an octet of the line that was fetched `from` there.
    INLINE Chunk chunk(int octet, int line, const Line& from) {
        Chunk chunk;
        load_run(octet_of(octet, line) + threadIdx.x % 8 * WORDS, chunk.words);
#pragma unroll
        for (int factor = 0; factor < FACTORS; factor++) {
            const Scale* const groups = (const Scale*)((const u8*)factors(line, factor) + skew_of(from, factor));
            (factor ? chunk.bias : chunk.scale) = groups[threadIdx.x % 8 / (GROUP / CHUNK) + octet * 8 / (GROUP / CHUNK)];
        }
        return chunk;
    }
};
static_assert(8 * OCTETS / (GROUP / CHUNK) * sizeof(Scale) + 4 - sizeof(Scale) <= 32, "the lanes of a line cover its scales");

struct Ring {
    Tile* const tiles;

    INLINE Ring(void* room) : tiles((Tile*)room + threadIdx.x / 32 * STAGES) {}
};
#endif
