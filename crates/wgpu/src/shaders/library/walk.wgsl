// The offset of the element that is `place`-th in one of a routine's strided walks. Entry `which`
// of the table gives the range of the entries that hold the length and stride of its axes.

fn walk(which: i32, place: i32) -> i32 {
    var left = place;
    var offset = 0;
    for (var axis = table(which).y - 1; axis >= table(which).x; axis--) {
        offset += left % table(axis).x * table(axis).y;
        left /= table(axis).x;
    }
    return offset;
}
