// Quantized weights that are `scale * code + bias`.

alias Scale = f32;
const LOW = 23u - BITS;

// At the top of a mantissa a code is `1 + code / 2^BITS`, with no conversion to pay for.
fn weights(codes: vec4u) -> vec4f { return bitcast<vec4f>(codes | vec4u(0x3f800000u)); }

// The true weights.
fn dequantized(codes: vec4u, scale: f32, bias: f32) -> vec4f {
    let step = scale * f32(1 << BITS);
    return fma(weights(codes), vec4f(step), vec4f(bias - step));
}

// Sums of terms times `weights`, as sums of the terms times the true weights. The terms add up to `sum`.
fn rescaled(products: vec4f, sum: f32, scales: vec4f, biases: vec4f) -> vec4f {
    return (products - sum) * f32(1 << BITS) * scales + sum * biases;
}
