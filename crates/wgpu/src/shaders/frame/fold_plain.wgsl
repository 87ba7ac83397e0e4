// Gives each of a power of two of neighbouring threads the fold of their values, through workgroup memory.

fn FOLD(value: VALUE, thread: i32, lanes: i32) -> VALUE {
    var total = value;
    for (var reach = 1; reach < lanes; reach *= 2) {
        parts_VALUE[thread] = total;
        workgroupBarrier();
        total = FOLD_two(total, parts_VALUE[thread ^ reach]);
        workgroupBarrier();
    }
    return total;
}
