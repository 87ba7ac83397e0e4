// Sorts runs of 32 elements of each row, by counting. Operands: keys, positions, input.

fn each(place: i32) {
    let position = place % p.size;
    let first = place - position % 32;
    let own = key(load2(place));
    var rank = first;
    for (var other = first; other < min(first + 32, place - position + p.size); other++) {
        let theirs = key(load2(other));
        rank += i32(select(key_precedes(theirs, own), !key_precedes(own, theirs), other < place));
    }
    store0(2 * rank, own.x);
    store0(2 * rank + 1, own.y);
    store1(rank, u32(position));
}
