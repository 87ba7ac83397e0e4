// Copies slices. Operands: result, source, one or two INDICES or else resolved offsets, the report.
// Walks: a slice, and the indices.

fn slice_offset(position: i32) -> i32 {
    if INDICES == 0 { return i32(load2(position)); }
    let first = walk(1, position) * p.words;
    let offset = stepped(0, u32(load2(first)), u32(load2(first + p.words - 1)), p.size0, p.stride0);
    if INDICES == 1 { return offset; }
    let second = walk(2, position) * p.words;
    return stepped(offset, load3(second), load3(second + p.words - 1), p.size1, p.stride1);
}

fn each(place: i32) {
    let position = i32(u32(place) / u32(p.slice));
    let offset = slice_offset(position);
    var value = T();
    if offset != OUTSIDE { value = load1(offset + walk(0, place - position * p.slice)); }
    store0(place, value);
}
