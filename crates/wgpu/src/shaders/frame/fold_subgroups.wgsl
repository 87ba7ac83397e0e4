// Gives each of a power of two of neighbouring threads the fold of their values. Only the totals of whole
// subgroups pass through workgroup memory.

fn FOLD_within(value: VALUE, lanes: i32) -> VALUE {
    var total = value;
    unroll step < 7 {
        const reach = 1 << step;
        if reach < min(lanes, subgroup_width) {
            total = FOLD_two(total, subgroupShuffleXor(total, u32(reach)));
        }
    }
    return total;
}

fn FOLD(value: VALUE, thread: i32, lanes: i32) -> VALUE {
    var total = FOLD_within(value, lanes);
    if lanes > subgroup_width {
        let shift = countTrailingZeros(u32(subgroup_width));
        if (thread & (subgroup_width - 1)) == 0 { parts_VALUE[thread >> shift] = total; }
        workgroupBarrier();
        let count = lanes >> shift;
        let first = ((thread & -lanes) >> shift) + (thread & (min(count, subgroup_width) - 1));
        total = parts_VALUE[first];
        for (var other = subgroup_width; other < count; other += subgroup_width) {
            total = FOLD_two(total, parts_VALUE[first + other]);
        }
        workgroupBarrier();
        total = FOLD_within(total, count);
    }
    return total;
}
