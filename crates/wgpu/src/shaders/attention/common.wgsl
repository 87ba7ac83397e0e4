// What the attention shaders share. Queries and keys have DEPTH features, and values WIDTH. The softmax is
// rescaled as its greatest score grows, so that scores are never stored.
// Operands: result, sinks; then queries, keys, values, mask.

// A finite start for the greatest score, so that a masked score gives zero and not NaN.
const LOWEST = -0x1.fffffep127f;

fn weight(score: f32, peak: f32) -> f32 { return exp(fit_f32(score - peak)); }

fn weights_of(scores: vec4f, peaks: vec4f) -> vec4f {
    return exp(bitcast<vec4f>(bitcast<vec4u>(scores - peaks) ^ vec4u(p.zero)));
}

fn greatest(scores: vec4f) -> f32 { return max(max(scores.x, scores.y), max(scores.z, scores.w)); }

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
