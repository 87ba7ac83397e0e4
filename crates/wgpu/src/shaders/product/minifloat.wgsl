// Quantized weights that are E2M1 or E4M3 floats. Their scales are E4M3 for groups of 16, and else E8M0.

alias Scale = u32;
const LOW = 0u;

// Small floats with so many bits after the sign, and in the mantissa.
fn widened(codes: vec4u, bits: u32, mantissa: u32) -> vec4f {
    let size = codes & vec4u((1u << bits) - 1u);
    let rebias = 128u - (1u << (bits - mantissa - 1u));
    let normal = (size << vec4u(23u - mantissa)) + (rebias << 23u);
    let subnormal = vec4f(size) * bitcast<f32>((rebias + 1u - mantissa) << 23u);
    let finite = select(normal, bitcast<vec4u>(subnormal), size < vec4u(1u << mantissa));
    let sign = (codes >> vec4u(bits)) << vec4u(31u);
    return bitcast<vec4f>(select(finite | sign, vec4u(0x7fc00000u ^ p.zero), size == vec4u(127u)));
}

fn weights(codes: vec4u) -> vec4f { return widened(codes, BITS - 1u, select(3u, 1u, BITS == 4)); }

fn rescaled(products: vec4f, sum: f32, scales: vec4u, biases: vec4u) -> vec4f {
    if GROUP == 16 { return products * widened(scales, 7u, 3u); }
    return products * bitcast<vec4f>(max(scales << vec4u(23u), vec4u(1u << 22u)));
}

fn dequantized(codes: vec4u, scale: u32, bias: u32) -> vec4f {
    return rescaled(weights(codes), 1.0, vec4(scale), vec4(bias));
}
