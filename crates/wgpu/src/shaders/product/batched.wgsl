// For matmul.wgsl and gemv.wgsl: matrices along batch axes, which are the two walks.

fn select_batch(batch: i32) -> vec2i {
    starts = vec2i(walk(0, batch), walk(1, batch));
    return vec2i(0, p.k);
}
