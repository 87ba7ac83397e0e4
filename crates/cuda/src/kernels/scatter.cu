// Applies updates of type T to slices, in phases that are separate launches.
//
// Of all the positions that name one slice, the last is its owner. Without COMBINE only the owner
// writes. With it, updates are joined by atomics on totals of type TOTAL: either in the target itself,
// or beside the owner's update, and then the owner rounds them into the target.
//
// A thread takes EACH elements of a slice. Where those are several, as in the gradient of an embedding, a
// count of its positions follows each slice's owner, and a slice with only one needs no totals.

#ifndef EACH
#define EACH 1
#endif
constexpr int OWNER_WORDS = EACH > 1 ? 2 : 1;

enum Phase { CLEAR, CLAIM, REPLACE, SEED, JOIN, FINISH, JOIN_IN_PLACE };

struct alignas(16) c128 {
    f64 re, im;
};

struct Arguments {
    Indexing indexing;
    const T* updates;
    void* target;
    // Null if there is only one position.
    Unsigned<I>* owners;
    void* totals;
    i64 phase;
};

#ifdef COMBINE
template <class To, class From> INLINE To convert(From x) { return To(x); }
template <> INLINE c128 convert<c128, c64>(c64 x) { return {x.re, x.im}; }
template <> INLINE c64 convert<c64, c128>(c128 x) { return {f32(x.re), f32(x.im)}; }

#if IS_SUM
template <class V> INLINE void join(V* total, V x) { atomicAdd(total, x); }
INLINE void join(i64* total, i64 x) { atomicAdd((u64*)total, u64(x)); }
INLINE void join(c128* total, c128 x) {
    atomicAdd(&total->re, x.re);
    atomicAdd(&total->im, x.im);
}
#else
INLINE void join(TOTAL* total, TOTAL x) {
    typedef Unsigned<TOTAL> Bits;
    for (Bits seen = *(volatile Bits*)total;;) {
        const Bits expected = seen, wanted = reinterpret<Bits>(COMBINE(reinterpret<TOTAL>(seen), x));
        if (wanted == expected || (seen = atomicCAS((Bits*)total, expected, wanted)) == expected) return;
    }
}
#endif
#endif

extern "C" __global__ void scatter(const Arguments p) {
    pdl_sync();
    const I place = I(blockIdx.x) * 256 + threadIdx.x, columns = p.indexing.slice_size.value;
    const I pieces = (columns + EACH - 1) / EACH;
    I position = place, first = 0;
    if (p.phase > CLAIM && EACH == 1) first = p.indexing.slice_size.split(position);
    if (p.phase > CLAIM && EACH > 1) position = place / pieces, first = place % pieces;
    if (position >= I(p.indexing.count)) return;
    const Slice slice = p.indexing.at(position);
    if (!slice.valid) return;
    Unsigned<I>* claim = p.owners + i64(slice.number) * OWNER_WORDS;
    if (p.phase == CLEAR) claim[0] = claim[OWNER_WORDS - 1] = 0;
    if (p.phase == CLAIM) atomicMax(claim, Unsigned<I>(position));
    if (p.phase == CLAIM && EACH > 1) atomicAdd(claim + 1, 1);
    if (p.phase <= CLAIM) return;

    const I owner = p.owners ? I(claim[0]) : position;
    const bool is_alone = EACH > 1 && p.owners && claim[1] == 1;
    if (is_alone ? p.phase != SEED : owner != position && p.phase != JOIN && p.phase != JOIN_IN_PLACE) return;
    // All loads come before the first store.
    I targets[EACH];
    T updates[EACH], olds[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        I offsets[2] = {slice.starts[0], slice.starts[1]};
        p.indexing.within.advance(min(first + k * pieces, columns - 1), offsets);
        targets[k] = offsets[0];
        if (is_alone || p.phase != SEED && p.phase != FINISH) updates[k] = p.updates[offsets[1]];
        if (p.phase == SEED) olds[k] = ((T*)p.target)[offsets[0]];
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        const I column = first + k * pieces;
        if (column >= columns) return;
        T& target = ((T*)p.target)[targets[k]];
#ifdef COMBINE
        TOTAL* total = p.phase == JOIN_IN_PLACE ? (TOTAL*)p.target + targets[k]
                                                : (TOTAL*)p.totals + owner * columns + column;
        if (is_alone) target = encode<T>(COMBINE(decode(olds[k]), decode(updates[k])));
        else if (p.phase == SEED) *total = convert<TOTAL>(decode(olds[k]));
        else if (p.phase == FINISH) target = encode<T>(convert<Value<T>>(*total));
        else join(total, convert<TOTAL>(decode(updates[k])));
#else
        target = updates[k];
#endif
    }
}
