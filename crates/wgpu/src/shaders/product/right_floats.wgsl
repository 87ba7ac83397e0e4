// For tiles.wgsl: a right side that is not quantized, whose elements `right` finds as `left` does.

fn right_quad(at: vec2i, along: vec2i, end: i32) -> vec4<T> {
    var quad = vec4<T>();
    for (var i = 0; i < loads(WHOLE2); i++) {
        let each = at + i * along;
        let place = select(-1, right(each.x, each.y), (each.x < end) & (each.y < p.n));
        if place >= 0 { if WHOLE2 { quad = run2(place, 4)[0]; } else { quad[i] = load2(place); } }
    }
    return quad;
}
