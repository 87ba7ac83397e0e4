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

// From the `total` of a row's weights: what they are to be multiplied by, and the weight of the `sink`.
fn with_sink(peak: f32, total: f32, sink: f32) -> vec2f {
    let top = max(peak, sink);
    let own = vec2f(weight(peak, top), weight(sink, top));
    let whole = total * own.x + own.y;
    return select(vec2f(), own / whole, is_nonzero_f32(whole));
}
