// For matmul.wgsl and gemv.wgsl: matrices at checked offsets, which are two more operands.

fn select_batch(batch: i32) -> vec2i {
    starts = max(vec2i(load3(batch), load4(batch)), vec2i());
    return vec2i(0, p.k);
}
