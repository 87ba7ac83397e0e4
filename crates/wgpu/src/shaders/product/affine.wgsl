// For quantized.wgsl: `scale * code + bias`. More operands: the scales and the biases.

const LOW = 23u - BITS;

// At the top of a mantissa a code is `1 + code / 2^BITS`, with no conversion to pay for.
fn weights(codes: vec4u) -> vec4f { return bitcast<vec4f>(codes | vec4u(0x3f800000u)); }

fn grid_at(at: vec4i) -> mat2x4f {
    return mat2x4f(load3(at.x), load3(at.y), load3(at.z), load3(at.w), load4(at.x), load4(at.y), load4(at.z), load4(at.w));
}

fn rescaled(products: vec4f, sum: f32, grid: mat2x4f) -> vec4f {
    return (products - sum) * f32(1 << BITS) * grid[0] + sum * grid[1];
}
