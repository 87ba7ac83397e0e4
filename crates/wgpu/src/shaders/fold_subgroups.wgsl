// Gives each of a power of two of neighbouring threads the fold of their values. Only the totals of whole
// subgroups pass through workgroup memory.

fn FOLD(value: VALUE, thread: i32, lanes: i32) -> VALUE {
    var total = value;
    unroll step < 7 {
        const reach = 1 << step;
        if reach < min(lanes, subgroup_width) { total = FOLD_two(total, subgroupShuffleXor(total, u32(reach))); }
    }
    if lanes > subgroup_width {
        if thread % subgroup_width == 0 { parts_VALUE[thread / subgroup_width] = total; }
        workgroupBarrier();
        let first = (thread & -lanes) / subgroup_width;
        total = parts_VALUE[first];
        for (var other = 1; other < lanes / subgroup_width; other++) {
            total = FOLD_two(total, parts_VALUE[first + other]);
        }
        workgroupBarrier();
    }
    return total;
}
