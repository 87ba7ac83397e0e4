// The table of a grouped GEMM. For each row, sorted by its matrix: where it starts, and its row of the
// result. Then the first row of each group, and the end of the last. A pair whose index is out of range joins
// the first. Operands: the table, the offsets of the left matrices, the sorted right indices as keys, their
// positions.

fn each(place: i32) {
    if place < p.rows {
        let pair = i32(load3(place / p.each));
        store0(2 * place, max(load1(pair), 0) + place % p.each * p.left_row);
        store0(2 * place + 1, pair * p.each + place % p.each);
    }
    if place <= p.groups {
        var first = 0;
        for (var beyond = select(0, p.rows / p.each, place > 0); first < beyond;) {
            let middle = (first + beyond) / 2;
            if load2(2 * middle) < key(place).x { first = middle + 1; } else { beyond = middle; }
        }
        store0(2 * p.rows + place, first * p.each);
    }
}
