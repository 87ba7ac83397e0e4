// Checks one array of indices and adds its steps to the offsets of the indexed slices, where the
// least integer marks a slice that is out of range. Operands: offsets, the report, indices.

fn each(place: i32) {
    let at = walk(0, place) * p.words;
    let low = load2(at);
    var high = select(0u, ~0u, (p.is_signed != 0) & (low >= 0x80000000u));
    if p.words == 2 { high = load2(at + 1); }
    let negative = (p.is_signed != 0) & (high == ~0u);
    let index = low + select(0u, u32(p.size), negative);
    let inside = (index < u32(p.size)) & select(high == 0u, index < low, negative);
    var offset = 0;
    if p.continues != 0 { offset = load0(place); }
    let outside = -2147483647 - 1;
    store0(place, select(outside, offset + i32(index) * p.stride, inside & (offset != outside)));
    if !inside {
        if atomicExchange(&m1[p.offset1], 1u) == 0u {
            atomicStore(&m1[p.offset1 + 3], u32(p.size));
            atomicStore(&m1[p.offset1 + 1], low);
            atomicStore(&m1[p.offset1 + 2], high);
        }
    }
}
