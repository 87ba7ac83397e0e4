// Tensor cores for TF32.

INLINE u32 as_tf32(f32 x) {
    u32 bits;
#if __CUDA_ARCH__ >= 900
    // This is one instruction, and the other several.
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return bits;
}

// A lane has rows g and g + 8 of `a` at depths t and t + 4, column g of `b` at those depths, and columns 2t
// and 2t + 1 of those rows of the sums, where g is lane / 4 and t is lane % 4.
INLINE void mma_tf32(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for whole `float32` factors (3xTF32): each is a TF32 and a remainder.
INLINE void mma_3xtf32(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto high = [](u32 x) { return as_tf32(__uint_as_float(x)); };
    const auto low = [&](u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))); };
    const u32 a_high[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
    f32 terms[4] = {};
    mma_tf32(terms, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, high(b0), high(b1));
    mma_tf32(terms, a_high, low(b0), low(b1));
    // An infinity has NaN for its remainder, which must not hide it.
#pragma unroll
    for (f32& term : terms) term = fmaxf(term, -0x1p127f);
    mma_tf32(terms, a_high, high(b0), high(b1));
    // Tensor cores truncate their sums, which would add up to a bias.
#pragma unroll
    for (int n = 0; n < 4; n++) sums[n] += terms[n];
}
