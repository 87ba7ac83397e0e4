// Reads weights of BITS each, a CHUNK at a time. Sixteen bits are plain floats.

constexpr int CHUNK = BITS == 16 ? 8 : GROUP < 32 ? GROUP : 32, WORDS = CHUNK * BITS / 32;

#if AFFINE
typedef T Scale;
#else
typedef u8 Scale;
#endif

// N elements, by the widest loads that their alignment allows.
template <int N, class E> INLINE void load_run(const E* from, E (&to)[N]) {
    constexpr int bytes = N * sizeof(E), each = ALIGNED ? (bytes % 16 == 0 ? 16 : bytes % 8 == 0 ? 8 : 4) / sizeof(E) : 1;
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
    const f32 value = __uint_as_float(top & 0x80000000 | magnitude >> (8 - exponent)) * (WIDTH == 4 ? 0x1p126f : 0x1p120f);
    return magnitude == 0x7f000000 ? __uint_as_float(0x7fc00000) : value;
}

// The scale of a group of small floats.
INLINE f32 scale_of(u32 byte) { return GROUP == 16 ? minifloat<8>(byte << 24) : __uint_as_float(max(byte << 23, 1u << 22)); }
