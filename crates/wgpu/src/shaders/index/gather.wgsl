// Copies the slices at checked offsets. Operands: result, source, offsets. Walk: a slice.

fn each(place: i32) {
    let offset = load2(place / p.slice);
    var value = T();
    if offset != -2147483647 - 1 { value = load1(offset + walk(0, place % p.slice)); }
    store0(place, value);
}
