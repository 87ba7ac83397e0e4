// The totals of type TOTAL in which a scatter joins its updates: `joined` in registers, and `join` by
// atomics.

#ifdef COMBINE
struct alignas(16) c128 {
    f64 re, im;
};

template <class To, class From> INLINE To convert(From x) { return To(x); }
template <> INLINE c128 convert<c128, c64>(c64 x) { return {x.re, x.im}; }
template <> INLINE c64 convert<c64, c128>(c128 x) { return {f32(x.re), f32(x.im)}; }

#if IS_SUM
template <class V> INLINE V joined(V a, V b) { return a + b; }
INLINE c128 joined(c128 a, c128 b) { return {a.re + b.re, a.im + b.im}; }

template <class V> INLINE void join(V* total, V x) { atomicAdd(total, x); }
INLINE void join(i64* total, i64 x) { atomicAdd((u64*)total, u64(x)); }
INLINE void join(c128* total, c128 x) {
    atomicAdd(&total->re, x.re);
    atomicAdd(&total->im, x.im);
}
#else
INLINE TOTAL joined(TOTAL a, TOTAL b) { return COMBINE(a, b); }

INLINE void join(TOTAL* total, TOTAL x) {
    typedef Unsigned<TOTAL> Bits;
    for (Bits seen = *(volatile Bits*)total;;) {
        const Bits expected = seen, wanted = reinterpret<Bits>(joined(reinterpret<TOTAL>(seen), x));
        if (wanted == expected || (seen = atomicCAS((Bits*)total, expected, wanted)) == expected) return;
    }
}
#endif
#endif
