// The two sides of a tiled GEMM on their way from memory, STEP terms to a stage.
//
// A block has LINES lines of weights and up to ROWS rows of `x`. The weights are the left side of the tensor
// cores' products, which may come from registers, so they are decoded there. A lane has OWN neighbouring
// lines.

constexpr int THREADS = 32 * WARPS, OWN = 2 * BANDS, LINES = 8 * OWN * WARPS;

// The left sides of a warp's products over 32 terms.
typedef u32 Fragments[2][BANDS][4];

// Keeps a value in a register. The compiler would work it out again at every step, and the main loop is bound
// by its count of instructions.
INLINE void keep(u32& value) { asm volatile("" : "+r"(value)); }
template <class E> INLINE void keep(const E*& pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
}

// Rows are stored as panels of 64 terms, whose 128-byte lines are swizzled.
struct Rows {
    static constexpr int PANEL = ROWS * 128, BYTES = STEP / 64 * PANEL;
    // A thread copies 16 bytes of every few rows in each panel, or with very few rows, in every few panels.
    static constexpr int APART = THREADS / 8 < ROWS ? THREADS / 8 : ROWS,
                         FETCHED = (ROWS + APART - 1) / APART, PANELS_APART = THREADS / 8 / APART;
    static_assert(STEP / 64 % PANELS_APART == 0);
    const T* sources[FETCHED];
    // Where its copies go in a stage, and the rows and terms from its first on.
    u32 place, rows_left, terms_left;

    // Rows beyond `count` are zeros.
    template <class Source> INLINE Rows(int count, int depth, Source source) {
        const int row = threadIdx.x / 8 % APART, panel = threadIdx.x / 8 / APART,
                  term = 64 * panel + threadIdx.x % 8 * 8;
#pragma unroll
        for (int n = 0; n < FETCHED; n++)
            sources[n] = source(min(row + n * APART, count - 1)) + term, keep(sources[n]);
        place = panel * PANEL + row * 128 + (threadIdx.x ^ row) % 8 * 16, rows_left = count - row,
        terms_left = depth - term;
        keep(place), keep(rows_left);
    }

    // Starts to copy the next step.
    INLINE void fetch(u32 stage) {
#pragma unroll
        for (int n = 0; n < FETCHED; n++) {
            if ((n + 1) * APART > ROWS && threadIdx.x / 8 >= ROWS % APART) break;
#pragma unroll
            for (int panel = 0; panel < STEP / 64; panel += PANELS_APART) {
                const bool present = n * APART < int(rows_left) && (!RAGGED || 64 * panel < int(terms_left));
                start_copy<16>(stage + place + panel * PANEL + n * APART * 128, sources[n] + 64 * panel,
                               present ? 16 : 0);
            }
            sources[n] += STEP, keep(sources[n]);
        }
        terms_left -= STEP;
    }
};

#if !ACROSS
// Weights whose chunks run along the terms. They stay packed in shared memory.
//
// A thread copies one UNIT of a line. Copies of 16 bytes are only joined into one request if they are
// neighbours in shared memory too, so those are swizzled within 128 bytes. Lines of other units are padded.
struct Weights {
    static constexpr bool SWIZZLED = PIECE == 4;
    static constexpr int LENGTH = STEP * BITS / 32, UNIT = SWIZZLED ? 4 : WORDS, UNITS = LENGTH / UNIT;
    static constexpr int PITCH = SWIZZLED ? LENGTH : LENGTH + PIECE;
    static constexpr int BYTES = 4 * LINES * PITCH, APART = THREADS / UNITS, FETCHED = LINES / APART;
    // The lines of a warp's quads are stored in sets of eight, which a load reads together.
    static constexpr int SET = 8 * PITCH;
    const u32* sources[FETCHED];
    // In a stage, the bytes to where it copies and to where it reads.
    u32 place, own, words_left;
    // Each lane of a quad has the factors of one group in four, and those of the next four on their way.
    Line groups[OWN];
    u32 groups_left, held[OWN];
    Scale coming[OWN][2];
    Factors factors[OWN];

    // Each of the block's `lines` has so many `chunks`, from the start of a group on.
    template <class Lines> INLINE Weights(Lines lines, int chunks) {
#pragma unroll
        for (int n = 0; n < FETCHED; n++) {
            const int stored = threadIdx.x / UNITS + n * APART;
            sources[n] = lines((stored / (8 * OWN) * 8 + stored % 8) * OWN + stored / 8 % OWN).words
                         + threadIdx.x % UNITS * UNIT;
            keep(sources[n]);
        }
#pragma unroll
        for (int line = 0; line < OWN; line++)
            groups[line] = lines(threadIdx.x / 4 * OWN + line).advanced(threadIdx.x % 4 * (GROUP / CHUNK));
        place = byte_of(threadIdx.x / UNITS, threadIdx.x % UNITS);
        own =
            byte_of(threadIdx.x / 32 * 8 * OWN + threadIdx.x % 32 / 4, 0) + (DENSE ? threadIdx.x % 4 * 4 : 0);
        words_left = chunks * WORDS - threadIdx.x % UNITS * UNIT,
        groups_left = chunks / (GROUP / CHUNK) - threadIdx.x % 4;
        keep(place), keep(own);
    }

    INLINE static u32 byte_of(u32 stored, u32 unit) {
        const u32 swizzle = !SWIZZLED ? 0 : UNITS < 8 ? stored % 8 * UNITS / 8 : stored % 8;
        return 4 * (stored * PITCH + (unit ^ swizzle) * UNIT);
    }

    // Starts to copy the next step.
    INLINE void fetch(u32 stage) {
        static_assert(APART % 8 == 0);
        const int present = !RAGGED || int(words_left) > 0 ? 4 * PIECE : 0;
#pragma unroll
        for (int n = 0; n < FETCHED; n++) {
#pragma unroll
            for (int word = 0; word < UNIT; word += PIECE) {
                start_copy<4 * PIECE, true>(stage + place + 4 * (n * APART * PITCH + word), sources[n] + word,
                                            present);
            }
            sources[n] += LENGTH, keep(sources[n]);
        }
        words_left -= LENGTH;
    }

    INLINE void load_factors() {
#pragma unroll
        for (int line = 0; line < OWN && !DENSE; line++) {
            Line& from = groups[line];
            if (RAGGED) coming[line][0] = coming[line][1] = {};
            if (int(groups_left) > 0) from.load_factors(0, coming[line][0], coming[line][1]);
            from.scales += 4, keep(from.scales);
            if (AFFINE) from.biases += 4, keep(from.biases);
        }
        groups_left -= 4;
    }

    INLINE void begin() { load_factors(); }

    // Has the factors ready of the chunk that starts at a constant `term` of a step.
    INLINE void reach(u32 step, int term) {
        if (DENSE || term % min(GROUP, STEP)) return;
        const u32 passed = step * STEP + term;
        if (term % min(4 * GROUP, STEP) == 0 && passed % (4 * GROUP) == 0) {
#pragma unroll
            for (int line = 0; line < OWN; line++)
                held[line] = Factors::packed(coming[line][0], coming[line][1]);
            load_factors();
        }
#pragma unroll
        for (int line = 0; line < OWN; line++) {
            factors[line] = __shfl_sync(WHOLE_WARP, held[line], passed / GROUP % 4, 4);
        }
    }

    INLINE void decode(const u8* stage, u32 step, int first, Fragments& to) {
#pragma unroll
        for (int term = 0; term < 32; term += CHUNK) {
            reach(step, first + term);
#pragma unroll
            for (int line = 0; line < OWN; line++) {
                const auto from = [&](int word) {
                    const u32 bytes = 4 * ((first + term) * BITS / 32 + word);
                    return (const u32*)(stage + (SWIZZLED ? own ^ bytes : own + bytes)) + line * SET;
                };
                u32 words[WORDS];
#pragma unroll
                for (int word = 0; word < WORDS && !DENSE; word += UNIT)
                    load_run(from(word), (u32(&)[UNIT])words[word]);
#pragma unroll
                for (int octet = 0; octet < CHUNK / 8; octet++) {
                    const int at = term / 8 + octet;
                    to[at / 2][line / 2][at % 2 * 2 + line % 2] =
                        DENSE ? *from(0) : factors[line].neighbours(words, octet, threadIdx.x % 4);
                }
            }
        }
    }
};
#else
// Weights whose chunks run across the lines. A thread decodes one term of all the lines of a warp, and they
// are transposed through shared memory. Neighbouring threads take one term for different warps, so their
// loads coalesce.
struct Weights {
    static constexpr int CHUNKS = 8 * OWN / CHUNK, PITCH = 4 * OWN + 4, BYTES = 0;
    static_assert(CHUNKS > 0);
    Line first;
    int terms, stride, present;
    Chunk coming[STEP / 32][CHUNKS];

    // From one term to the next are `stride` chunks, of which the block's start at `chunk`.
    INLINE Weights(Line matrix, int terms, int stride, int chunk) : terms(terms), stride(stride) {
        first = matrix.advanced(i64(threadIdx.x / WARPS) * stride);
        present = chunk + threadIdx.x % WARPS * CHUNKS;
    }

    INLINE void fetch(u32) {}

    INLINE void begin() {
#pragma unroll
        for (int term = 0; term < STEP; term += 32) load(term, coming[term / 32]);
    }

    INLINE void load(int term, Chunk (&to)[CHUNKS]) const {
        const Line from = first.advanced(i64(term) * stride);
#pragma unroll
        for (int n = 0; n < CHUNKS; n++) {
            to[n] = {};
            if (term + int(threadIdx.x / WARPS) < terms && present + n < stride)
                to[n].load(from, present + n);
        }
    }

    INLINE void decode(const u8*, int step, int term, Fragments& to) {
        __shared__ __align__(16) u32 staged[WARPS][32 * PITCH + 32 / WARPS];
        u32* const decoded = staged[threadIdx.x % WARPS] + threadIdx.x / WARPS * PITCH;
        const int lane = threadIdx.x % 32;
        Chunk(&chunks)[CHUNKS] = coming[term / 32];
        // Each step begins with a barrier.
        if (term > 0) __syncthreads();
#pragma unroll
        for (int line = 0; line < OWN; line++) {
            // That line of each of the eight lanes that share a column.
            Pack<u32, 4> eight;
#pragma unroll
            for (int word = 0; word < 4; word++) {
                const int low = 2 * word * OWN + line, high = low + OWN;
                eight.items[word] = chunks[low / CHUNK].any_two(low % CHUNK, high % CHUNK);
            }
            store_pack(decoded + 4 * line, eight);
        }
        load((step + 1) * STEP + term, chunks);
        __syncthreads();
#pragma unroll
        for (int at = 0; at < 2 * BANDS; at++) {
            const int half = at / BANDS, band = at % BANDS;
            const int row = 16 * half + lane / 16 * 8 + lane % 8;
            load_matrices<true>(to[half][band],
                                staged[threadIdx.x / 32] + row * PITCH + 8 * band + lane / 8 % 2 * 4);
        }
    }
};
#endif
