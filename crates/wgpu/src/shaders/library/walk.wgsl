// The offset of the element that is `place`-th in one of a routine's strided walks. Entry `which`
// of the table gives the range of the entries that hold the length and stride of its axes.

fn walk(which: i32, place: i32) -> i32 {
    let axes = table(which);
    if axes.x == axes.y { return 0; }
    var left = u32(place);
    var offset = 0;
    for (var axis = axes.y - 1; axis > axes.x; axis--) {
        offset += i32(left % u32(table(axis).x)) * table(axis).y;
        left /= u32(table(axis).x);
    }
    return offset + i32(left) * table(axes.x).y;
}
