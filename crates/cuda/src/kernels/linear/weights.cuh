// Reads weights of BITS each, a CHUNK at a time. Sixteen bits and more are plain floats.

constexpr bool DENSE = BITS >= 16;
constexpr int CHUNK = DENSE ? 128 / BITS : GROUP < 32 ? GROUP : 32, WORDS = CHUNK * BITS / 32;
// The words of a chunk that one copy takes.
constexpr int PIECE = WORDS % 4 == 0 ? 4 : WORDS % 2 == 0 ? 2 : 1;

#if AFFINE
typedef T Scale;
#else
typedef u8 Scale;
#endif

// N elements, by the widest loads that their size allows.
template <int N, class E> INLINE void load_run(const E* from, E (&to)[N]) {
    constexpr int bytes = N * sizeof(E), each = (bytes % 16 == 0 ? 16 : bytes % 8 == 0 ? 8 : 4) / sizeof(E);
#pragma unroll
    for (int first = 0; first < N; first += each) {
        const Pack<E, each> pack = load_pack<each>(from + first);
#pragma unroll
        for (int i = 0; i < each; i++) to[first + i] = pack.items[i];
    }
}

// The code at `place`, moved so that its highest bit is bit TOP, with other codes' bits around it.
template <int TOP> INLINE u32 code_at(const u32 (&words)[WORDS], int place) {
    const int word = place * BITS / 32, shift = place * BITS % 32 + BITS - 1 - TOP;
    if (shift <= 0) return words[word] << -shift;
    const bool straddles = place * BITS % 32 + BITS > 32;
    return straddles ? __funnelshift_r(words[word], words[word + 1], shift) : words[word] >> shift;
}

// An E2M1 or E4M3 float whose sign is bit 31. As a float's fields it is too small by a power of two.
template <int WIDTH> INLINE f32 minifloat(u32 top) {
    constexpr int exponent = WIDTH == 4 ? 2 : 4;
    const u32 magnitude = top & (((1u << (WIDTH - 1)) - 1) << (32 - WIDTH));
    const f32 value =
        __uint_as_float(top & 0x80000000 | magnitude >> (8 - exponent)) * (WIDTH == 4 ? 0x1p126f : 0x1p120f);
    return magnitude == 0x7f000000 ? __uint_as_float(0x7fc00000) : value;
}

// The scale of a group of small floats.
INLINE f32 scale_of(u32 byte) {
    return GROUP == 16 ? minifloat<8>(byte << 24) : __uint_as_float(max(byte << 23, 1u << 22));
}

constexpr bool BRAIN = NAME_OF(T)[0] == 'b';

// A sum may take its terms in any order, so a chunk is decoded in pairs in the order that is cheapest, and
// `x` is shuffled to match. This is how far apart the two weights of a pair are.
constexpr int SPAN = TENSOR && (AFFINE || BRAIN) && BITS <= 4 && BITS != 3 ? 16 / BITS : 1;

INLINE int first_of_pair(int index) { return index / SPAN * 2 * SPAN + index % SPAN; }

// The pair of `x` that goes with a pair of weights.
template <int N> INLINE u32 matching(const u32 (&words)[N], int index) {
    const int low = first_of_pair(index);
    return SPAN == 1 ? words[low / 2] : halves(words[low / 2], low % 2, words[(low + SPAN) / 2], low % 2);
}

// Under the exponent of BASE a code of up to seven bits is BASE + code, with no conversion to pay for.
constexpr f32 BASE = BRAIN ? 128 : 1024;
constexpr u32 BASE_BITS = BRAIN ? 0x43004300 : 0x64006400;

INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn." NAME_OF(T) "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Weights from the start of a group on.
struct Line {
    const u32* words;
    const Scale *scales, *biases;

    INLINE Line advanced(i64 chunks) const {
        const i64 groups = u64(chunks) / (GROUP / CHUNK);
        return {words + chunks * WORDS, scales + groups, biases + groups};
    }

    INLINE void load_factors(u32 group, Scale& scale, Scale& bias) const {
        // Addresses that went through shared memory are no longer known to be global.
        if (!DENSE) __builtin_assume(__isGlobal(scales)), scale = scales[group];
        if (AFFINE) __builtin_assume(__isGlobal(biases)), bias = biases[group];
    }

    INLINE void prefetch_chunks(i64 chunks) const {
        prefetch(words, chunks * WORDS);
        if (!DENSE) prefetch(scales, chunks / (GROUP / CHUNK));
        if (AFFINE) prefetch(biases, chunks / (GROUP / CHUNK));
    }
};

#if TENSOR
// The codes at the bottom of a word's halves, each plus BASE.
INLINE u32 raised(u32 codes) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;"
        : "+r"(codes)
        : "n"(((1u << BITS % 16) - 1) * 0x10001), "n"(BASE_BITS));
    return codes;
}

// The scale and the bias of a group. They make pairs of values, rounded to T as if those were decoded
// beforehand.
struct Factors {
    u32 both;

    Factors() = default;
    INLINE Factors(u32 both) : both(both) {}

#if AFFINE
    INLINE static u32 packed(Scale scale, Scale bias) { return halves(scale.bits, 0, bias.bits, 0); }

    INLINE u32 of_raised(u32 codes) const {
        constexpr u32 ONE = BRAIN ? 0x3f803f80 : 0x3c003c00;
        const u32 plain = multiply_add(codes, ONE, BASE_BITS | 0x80008000);
        return multiply_add(plain, halves(both, 0, both, 0), halves(both, 1, both, 1));
    }

    // Of a word's bytes from an even `place` on.
    INLINE u32 of_bytes(u32 word, int place) const {
        const auto value = [&](int byte) {
            const f32 code = __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - 0x1p23f;
            return fmaf(code, decode(T{u16(both)}), decode(T{u16(both >> 16)}));
        };
        return pair(value(place), value(place + 1));
    }
#else
    INLINE static u32 packed(Scale scale, Scale) { return __float_as_uint(scale_of(scale)); }

    // Of two E2M1 floats as the fields of two `bf16`, which are then 2^126 too small. The scale fits one
    // exactly.
    INLINE u32 of_fields(u32 fields) const {
        return multiply_add(multiply_add(fields, 0x7e807e80, 0x80008000), halves(both, 1, both, 1),
                            0x80008000);
    }

    // Of two small floats whose signs are bit 31.
    INLINE u32 of_tops(u32 low, u32 high) const {
        return pair(minifloat<BITS>(low) * __uint_as_float(both),
                    minifloat<BITS>(high) * __uint_as_float(both));
    }
#endif

    // One of the four pairs of neighbours in eight weights of a chunk. Only `which` need not be a constant.
    INLINE u32 neighbours(const u32 (&words)[WORDS], int octet, int which) const {
        const int word = octet * BITS / 4, next = min(word + 1, WORDS - 1);
        const u32 two =
            BITS == 4 ? __byte_perm(words[word], 0, 0x4440 + which)
                      : (u64(words[next]) << 32 | words[word]) >> (octet * 8 * BITS % 32 + 2 * BITS * which);
        // A product moves both codes at once, and leaves the shifter free.
        const u32 apart = BITS == 4 ? two * 0x1001 : halves(two, 0, two >> BITS % 32, 0);
#if AFFINE
        return BITS == 8 ? of_bytes(two, 0) : of_raised(raised(apart));
#else
        if (BITS == 4 && BRAIN) return of_fields((apart & 0x000f000f) * 0x1040 & 0x81c081c0);
        return of_tops(two << (32 - BITS), two << (32 - 2 * BITS) % 32);
#endif
    }
};
#endif

struct Chunk {
    u32 words[WORDS];
    Scale scale, bias;

    INLINE void load(const Line from, u32 place) {
        __builtin_assume(__isGlobal(from.words));
        if constexpr (WORDS == 4) {
            // They are read once, and should not push anything else out of the caches.
            const uint4 four = __ldcs((const uint4*)from.words + place);
            memcpy(words, &four, sizeof words);
        } else {
            load_run(from.words + u64(place) * WORDS, words);
        }
        from.load_factors(place / (GROUP / CHUNK), scale, bias);
    }

#if TENSOR
    // Two of its codes, each plus BASE.
    INLINE u32 raised_codes(int index) const {
        const int first = first_of_pair(index);
        u32 codes = code_at<BITS - 1>(words, first);
        if (SPAN == 1) codes = halves(codes, 0, code_at<BITS - 1>(words, first + 1), 0);
        return raised(codes);
    }

    // Two of its values.
    INLINE u32 values(int index) const {
        if (DENSE) return words[index];
        const int first = first_of_pair(index);
        const Factors factors = Factors::packed(scale, bias);
#if AFFINE
        return BITS == 8 ? factors.of_bytes(words[first / 4], first % 4)
                         : factors.of_raised(raised_codes(index));
#else
        if (SPAN == 1) return factors.of_tops(code_at<31>(words, first), code_at<31>(words, first + 1));
        // A product moves the signs and the magnitudes at once, and leaves the shifter free.
        const u32 word = words[first / 8] >> first % 4 / 2 * 8;
        return factors.of_fields((first % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040)
                                 & 0x81c081c0);
#endif
    }

    // Its values at any two places.
    INLINE u32 any_two(int low, int high) const {
        const auto index = [](int place) { return place / (2 * SPAN) * SPAN + place % SPAN; };
        return halves(values(index(low)), low / SPAN % 2, values(index(high)), high / SPAN % 2);
    }
#else
    INLINE f32 value(int place) const {
#if BITS >= 16
        return decode(reinterpret<Pack<T, CHUNK> >(*this).items[place]);
#elif AFFINE
        const u32 raised = code_at<BITS - 1>(words, place) & (1u << BITS) - 1 | 0x4b000000;
        return fmaf(__uint_as_float(raised) - 0x1p23f, decode(scale), decode(bias));
#else
        return minifloat<BITS>(code_at<31>(words, place)) * scale_of(scale);
#endif
    }

    // Its dot product with `x`, whose sum is `total`.
    INLINE f32 dot(const f32 (&x)[CHUNK], f32 total) const {
        f32 sum = 0;
#pragma unroll
        for (int place = 0; place < CHUNK; place++) {
#if BITS >= 16
            sum = fmaf(x[place], value(place), sum);
#elif AFFINE
            // As the top of a mantissa the code is 1 + code / 2^BITS, with no conversion to pay for.
            const u32 mantissa = code_at<22>(words, place) & (((1u << BITS) - 1) << (23 - BITS));
            sum = fmaf(x[place], __uint_as_float(mantissa | 0x3f800000), sum);
#else
            sum = fmaf(x[place], minifloat<BITS>(code_at<31>(words, place)), sum);
#endif
        }
#if BITS >= 16
        return sum;
#elif AFFINE
        return fmaf((sum - total) * (1 << BITS), decode(scale), total * decode(bias));
#else
        return sum * scale_of(scale);
#endif
    }
#endif
};

#if TENSOR
// Adds the products of a lane's chunks of two lines in each band with those terms of a row in each tile.
template <int N, int M> INLINE void multiply_chunks(f32 (&sums)[N][M][4], const Chunk (&lines)[2 * N],
                                                    const u32 (&rows)[M][CHUNK / 2]) {
#pragma unroll
    for (int index = 0; index < CHUNK / 2; index += 2) {
#pragma unroll
        for (int band = 0; band < N; band++) {
            const Chunk &upper = lines[2 * band], &lower = lines[2 * band + 1];
            const u32 a[4] = {upper.values(index), lower.values(index), upper.values(index + 1),
                              lower.values(index + 1)};
#pragma unroll
            for (int tile = 0; tile < M; tile++) {
                multiply_add(sums[band][tile], a, matching(rows[tile], index),
                             matching(rows[tile], index + 1));
            }
        }
    }
}
#endif
