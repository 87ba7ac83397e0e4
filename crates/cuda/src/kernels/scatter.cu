// Applies updates of type T to slices, in phases that are separate launches.
//
// Of all the positions that name one slice, the last is its owner. Without COMBINE only the owner
// writes. With it, updates are joined by atomics on totals: either in the target itself, or beside the
// owner's update, and then the owner rounds them into the target.

enum Phase { CLEAR, CLAIM, REPLACE, SEED, JOIN, FINISH, JOIN_IN_PLACE };

struct Arguments {
    Indexing indexing;
    const T* updates;
    void* target;
    // Null if there is only one position.
    Unsigned<I>* owners;
    void* totals;
    i64 phase;
};

extern "C" __global__ void scatter(const Arguments p) {
    pdl_sync();
    I position = I(blockIdx.x) * 256 + threadIdx.x;
    const I column = p.phase > CLAIM ? p.indexing.slice_size.split(position) : 0;
    if (position >= I(p.indexing.count)) return;
    Slice slice = p.indexing.at(position);
    if (!slice.valid) return;
    if (p.phase == CLEAR) p.owners[slice.number] = 0;
    if (p.phase == CLAIM) atomicMax(p.owners + slice.number, Unsigned<I>(position));
    if (p.phase <= CLAIM) return;

    const I owner = p.owners ? I(p.owners[slice.number]) : position;
    if (owner != position && p.phase != JOIN && p.phase != JOIN_IN_PLACE) return;
    p.indexing.within.advance(column, slice.starts);
    T& target = ((T*)p.target)[slice.starts[0]];
    const T& update = p.updates[slice.starts[1]];
#ifdef COMBINE
    TOTAL* total = p.phase == JOIN_IN_PLACE
                       ? (TOTAL*)p.target + slice.starts[0]
                       : (TOTAL*)p.totals + owner * I(p.indexing.slice_size.value) + column;
    if (p.phase == SEED) *total = convert<TOTAL>(decode(target));
    else if (p.phase == FINISH) target = encode<T>(convert<Value<T>>(*total));
    else join(total, convert<TOTAL>(decode(update)));
#else
    target = update;
#endif
}
