// Tensor cores, for a 16-bit float T. Of a 16 by 8 product, a lane holds two neighbours in rows lane / 4 and
// lane / 4 + 8; that is also how the next product wants its left side.

#define QUOTE(text) #text
#define NAME_OF(type) QUOTE(type)

INLINE void multiply_add(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME_OF(T) "." NAME_OF(T) ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE u32 pair(f32 low, f32 high) {
    u32 bits;
    asm("cvt.rn." NAME_OF(T) "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// One half of each word as a pair: 0 is the lower, and 1 the upper.
INLINE u32 halves(u32 first, int of_first, u32 second, int of_second) {
    return __byte_perm(first, second, 0x5410 + 0x22 * of_first + 0x2200 * of_second);
}

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four 8 by 8 matrices, whose lines start where the lanes point.
template <bool TRANSPOSED> INLINE void load_matrices(u32 (&to)[4], const void* from) {
#define LOAD(suffix)                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
                 : "r"(shared_address(from))                                                  \
                 : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// The fold of `x` over the four lanes that share a row.
INLINE f32 row_sum(f32 x) {
    return x += __shfl_xor_sync(WHOLE_WARP, x, 1), x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}
INLINE f32 row_max(f32 x) {
    return x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1)), fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}
