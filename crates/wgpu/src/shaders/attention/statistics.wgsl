// In place of result.wgsl: what the backward pass needs to know of each query. That is its peak, one over its
// total weight, the product of its result and its cotangent, which are operands 6 and 7 with FULL_WIDTH
// features, and its term in the cotangent of the sink.

fn finish(batch: i32, head: i32, query: i32, feature: i32, sums: vec4f, peak: f32, total: f32) {
    if feature != 0 { return; }
    let result = batch * p.o_batch + head * p.o_head + query * p.o_line;
    let cotangent = batch * p.g_batch + head * p.g_head + query * p.g_line;
    var products = vec4f();
    for (var at = 0; at < FULL_WIDTH; at += 4) {
        products += run6(result + at, FULL_WIDTH - at)[0] * run7(cotangent + at, FULL_WIDTH - at)[0];
    }
    var shares = vec2f(select(0.0, 1.0 / total, is_nonzero_f32(total)), 0.0);
    if SINKS != 0 { shares = with_sink(peak, total, f32(load1(head))); }
    let overlap = dot(products, vec4f(1.0));
    put0(4 * ((batch * p.heads + head) * p.queries + query), 4,
        vec4f(peak, shares.x, overlap, -shares.y * overlap));
}
