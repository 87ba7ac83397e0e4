// For quantized.wgsl: E2M1 or E4M3 floats. One more operand: their scales, E4M3 for chunks of 16 and
// else E8M0.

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

fn grid_at(at: vec4i) -> vec4f {
    let bytes = vec4u(load3(at.x), load3(at.y), load3(at.z), load3(at.w));
    if OCTETS == 2 { return widened(bytes, 7u, 3u); }
    return bitcast<vec4f>(max(bytes << vec4u(23u), vec4u(1u << 22u)));
}

fn rescaled(products: vec4f, sum: f32, scales: vec4f) -> vec4f { return products * scales; }
