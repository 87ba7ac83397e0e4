// The end of the forward pass.

// Writes four features of the result from their weighted `sums`, and the `total` of the weights.
fn finish(batch: i32, head: i32, query: i32, feature: i32, sums: vec4f, peak: f32, total: f32) {
    var shrink = 1.0;
    var whole = total;
    if SINKS != 0 {
        let sink = f32(load1(head));
        shrink = weight(peak, max(peak, sink));
        whole = total * shrink + weight(sink, max(peak, sink));
    }
    let share = select(0.0, shrink / whole, is_nonzero_f32(whole));
    if feature < WIDTH {
        put0(((batch * p.queries + query) * p.heads + head) * WIDTH + feature, WIDTH - feature, sums * share);
    }
}
