// For grouped.wgsl: quantized weights, decoded four of a line at a time. The lines are the columns if
// `p.right_along_terms`, and else the terms; a matrix starts at one.
// More operands: the scales, and the biases or the scales again.

fn right_quad(at: vec2i, along: vec2i, end: i32) -> vec4f {
    if (at.x >= end) | (at.y >= p.n) { return vec4f(); }
    let by_columns = p.right_along_terms != 0;
    let line = matrix_start + select(at.x, at.y, by_columns);
    let first = select(at.y, at.x, by_columns);
    let length = select(p.n, p.k, by_columns);
    let bit = u32(first * BITS);
    let word = line * (length / 8 * BITS / 4) + i32(bit / 32u);
    let skipped = bit % 32u;
    var bits = load2(word) >> skipped;
    if (32 % BITS != 0) & (skipped + 4 * BITS > 32u) { bits |= load2(word + 1) << (32u - skipped); }
    let codes = (vec4u(bits) >> (vec4u(0, 1, 2, 3) * BITS)) & vec4u((1u << BITS) - 1u);
    let group = line * (length / GROUP) + first / GROUP;
    return rescaled(weights(codes << vec4u(LOW)), 1.0, vec4(load4(group)), vec4(load5(group)));
}
