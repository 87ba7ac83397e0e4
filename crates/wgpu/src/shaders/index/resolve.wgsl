// Adds the steps of one array of indices to the offsets of the indexed slices. Operands: offsets, indices,
// the report.

fn each(place: i32) {
    var offset = 0;
    if p.continues != 0 { offset = load0(place); }
    let at = walk(0, place) * p.words;
    store0(place, stepped(offset, load1(at), load1(at + p.words - 1), p.size0, p.stride0));
}
