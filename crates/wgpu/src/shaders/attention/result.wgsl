// The end of the forward pass.

// Writes four features of the result from their weighted `sums`, and the `total` of the weights.
fn finish(batch: i32, head: i32, query: i32, feature: i32, sums: vec4f, peak: f32, total: f32) {
    var share = select(0.0, 1.0 / total, is_nonzero_f32(total));
    if SINKS != 0 { share = with_sink(peak, total, f32(load1(head))).x; }
    if feature < WIDTH {
        put0(((batch * p.queries + query) * p.heads + head) * WIDTH + feature, WIDTH - feature, sums * share);
    }
}
