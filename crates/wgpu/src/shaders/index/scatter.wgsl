// Applies updates in the order of their sorted offsets, so that no two threads meet.
// Operands: target, totals, updates, sorted offsets as keys, their positions.
// Walks: the updates' positions, the updates' slice, the target's slice.
//
// The updates of one place form a run. Each pass folds 256 totals that are `p.gap` apart into the
// first of them, until the run's first total holds them all.

fn key_at(rank: i32) -> u32 { return load3(2 * rank); }
fn update(rank: i32, column: i32) -> T { return load2(walk(0, i32(load4(rank))) + walk(1, column)); }

fn each(place: i32) {
    let rank = place / p.slice;
    let column = place % p.slice;
    let key = key_at(rank);
    if key == 0u { return; }
    let at = bitcast<i32>(key ^ 0x80000000u) + walk(2, column);
    if p.gap == 0 {
        if (rank + 1 == p.positions) | (key_at(min(rank + 1, p.positions - 1)) != key) {
            store0(at, update(rank, column));
        }
        return;
    }
    var first = 0;
    for (var beyond = rank; first < beyond;) {
        let middle = (first + beyond) / 2;
        if key_at(middle) < key { first = middle + 1; } else { beyond = middle; }
    }
    if ((rank - first) % p.gap != 0) | ((rank - first) / p.gap % 256 != 0) { return; }
    var total = T();
    for (var step = 0; step <= min(255, (p.positions - 1 - rank) / p.gap); step++) {
        let other = rank + step * p.gap;
        if key_at(other) != key { break; }
        var term = T();
        if p.gap == 1 { term = update(other, column); } else { term = load1(other * p.slice + column); }
        total = select(combine(total, term), term, step == 0);
    }
    if p.last != 0 { store0(at, combine(load0(at), total)); } else { store1(place, total); }
}
