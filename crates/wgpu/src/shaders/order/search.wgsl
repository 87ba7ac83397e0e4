// Finds where values belong in sorted rows. Operands: result, rows, values.

fn each(place: i32) {
    let row = place / p.values * p.size;
    let own = key(load2(place));
    var low = 0;
    for (var high = p.size; low < high;) {
        let middle = (low + high) / 2;
        let theirs = key(load1(row + middle));
        if select(key_precedes(theirs, own), !key_precedes(own, theirs), p.right != 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    store0(place, u32(low));
}
