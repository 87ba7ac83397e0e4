// Joins updates of type T into wide slices, as in the gradients of an embedding and of sorting tokens by
// expert.
//
// The positions that name one slice are linked into a list. If they are at most FEW, the threads of the slice
// read their updates and join them in registers. Only the updates of a *crowded* slice take atomics and
// totals.

typedef Unsigned<I> Count;
typedef Pack<T, PACK> Unit;

// What is known of a slice. `crowd` is its place among the crowded ones.
struct Record {
    Count positions, head, crowd;
};

struct Arguments {
    Indexing indexing;
    const Unit* updates;
    Unit* target;
    // How many slices are named, and how many are crowded.
    Count* tallies;
    Record* records;
    // For each position the next in its list, and one position of each named and of each crowded slice.
    Count *links, *named, *crowded;
    TOTAL* totals;
};

// Only the device knows how much most kernels have to do, so their threads stride over that.
template <class Visit> INLINE void each_of(I count, I parts, Visit visit) {
    for (I at = I(blockIdx.x) * 256 + threadIdx.x; at < count * parts; at += I(gridDim.x) * 256)
        visit(at / parts, at % parts);
}

extern "C" __global__ void clear_lists(const Arguments p) {
    pdl_sync();
    each_of(p.indexing.count, 1, [&](I position, I) {
        if (position == 0) p.tallies[0] = p.tallies[1] = 0;
        p.records[p.indexing.at(position).number].positions = 0;
    });
}

extern "C" __global__ void link_updates(const Arguments p) {
    pdl_sync();
    each_of(p.indexing.count, 1, [&](I position, I) {
        const Slice slice = p.indexing.at(position);
        if (!slice.valid) return;
        Record& record = p.records[slice.number];
        const Count before = atomicAdd(&record.positions, 1);
        p.links[position] = atomicExch(&record.head, position);
        if (before == 0) p.named[atomicAdd(p.tallies, 1)] = position;
        if (before == FEW) p.crowded[record.crowd = atomicAdd(p.tallies + 1, 1)] = position;
    });
}

INLINE TOTAL widened(T x) { return convert<TOTAL>(decode(x)); }
INLINE T rounded(TOTAL total) { return encode<T>(convert<Value<T>>(total)); }

INLINE TOTAL* totals_of(const Arguments& p, Record record) {
    return p.totals + i64(record.crowd) * p.indexing.slice_size.value * PACK;
}

// It also starts the totals of crowded slices. A thread takes EACH units.
extern "C" __global__ void __launch_bounds__(256) join_lists(const Arguments p) {
    const I units = p.indexing.slice_size.value, apart = (units + EACH - 1) / EACH;
    pdl_sync();
    each_of(p.tallies[0], apart, [&](I entry, I first) {
        const Slice slice = p.indexing.at(p.named[entry]);
        const Record record = p.records[slice.number];
        I offsets[EACH][2] = {};
        TOTAL sums[EACH][PACK];
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            p.indexing.within.advance(min(first + k * apart, units - 1), offsets[k]);
            const Unit old = load_pack<PACK>(p.target[slice.starts[0] + offsets[k][0]].items);
#pragma unroll
            for (int n = 0; n < PACK; n++) sums[k][n] = widened(old.items[n]);
        }
        const bool is_crowded = record.positions > FEW;
        for (Count left = is_crowded ? 0 : record.positions, member = record.head; left > 0; left--) {
            const Unit* const updates = p.updates + p.indexing.other_start(member);
            member = p.links[member];
#pragma unroll
            for (int k = 0; k < EACH; k++) {
                const Unit update = load_pack<PACK>(updates[offsets[k][1]].items);
#pragma unroll
                for (int n = 0; n < PACK; n++) sums[k][n] = joined(sums[k][n], widened(update.items[n]));
            }
        }
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            if (first + k * apart >= units) return;
            Unit result;
#pragma unroll
            for (int n = 0; n < PACK; n++) {
                if (is_crowded) totals_of(p, record)[n * units + first + k * apart] = sums[k][n];
                result.items[n] = rounded(sums[k][n]);
            }
            store_pack(p.target[slice.starts[0] + offsets[k][0]].items, result);
        }
    });
}

// The totals of one unit lie apart, so that the atomics of a warp are neighbours.
extern "C" __global__ void join_crowds(const Arguments p) {
    const I units = p.indexing.slice_size.value;
    pdl_sync();
    each_of(p.tallies[1] > 0 ? p.indexing.count : 0, units, [&](I position, I unit) {
        Slice slice = p.indexing.at(position);
        if (!slice.valid || p.records[slice.number].positions <= FEW) return;
        p.indexing.within.advance(unit, slice.starts);
        const Unit update = load_pack<PACK>(p.updates[slice.starts[1]].items);
        TOTAL* const totals = totals_of(p, p.records[slice.number]) + unit;
#pragma unroll
        for (int n = 0; n < PACK; n++) join(totals + n * units, widened(update.items[n]));
    });
}

extern "C" __global__ void finish_crowds(const Arguments p) {
    const I units = p.indexing.slice_size.value;
    pdl_sync();
    each_of(p.tallies[1], units, [&](I crowd, I unit) {
        Slice slice = p.indexing.at(p.crowded[crowd]);
        p.indexing.within.advance(unit, slice.starts);
        const TOTAL* const totals = totals_of(p, p.records[slice.number]) + unit;
        Unit result;
#pragma unroll
        for (int n = 0; n < PACK; n++) result.items[n] = rounded(totals[n * units]);
        store_pack(p.target[slice.starts[0]].items, result);
    });
}
