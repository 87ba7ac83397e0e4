// For matmul.wgsl: one pair of matrices and many ranges of terms. More operands: those, and the report.

fn select_batch(batch: i32) -> vec2i {
    let range = vec2u(load3(2 * batch), load3(2 * batch + 1));
    let inside = range.y <= u32(p.k);
    if !inside {
        if atomicExchange(&m4[p.offset4], 1u) == 0u {
            atomicStore(&m4[p.offset4 + 1], range.y);
            atomicStore(&m4[p.offset4 + 3], u32(p.k));
        }
    }
    return select(vec2i(), vec2i(range), inside & (range.x < range.y));
}
