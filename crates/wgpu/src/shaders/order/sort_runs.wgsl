// Sorts runs of `p.run` elements of each row, by counting. Operands: keys, positions, input.

fn precedes(other: i32, place: i32, own: vec2u) -> bool {
    let theirs = key(load2(other));
    return select(key_precedes(theirs, own), !key_precedes(own, theirs), other < place);
}

fn each(place: i32) {
    let position = place % p.size;
    let first = place - position % p.run;
    let end = min(first + p.run, place - position + p.size);
    let own = key(load2(place));
    var rank = first;
    // Several loads are in flight at once. Beyond the end an element meets itself.
    for (var other = first; other < end; other += 8) {
        unroll i < 8 { rank += i32(precedes(select(place, other + i, other + i < end), place, own)); }
    }
    store0(2 * rank, own.x);
    store0(2 * rank + 1, own.y);
    store1(rank, u32(position));
}
