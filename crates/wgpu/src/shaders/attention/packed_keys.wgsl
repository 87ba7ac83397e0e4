// Keys and values that are quantized to BITS each, with a scale and a bias for each GROUP.

// Eight features from a multiple of eight on. Their codes are in one word, or with eight bits in two.
fn decoded(words: vec2u, feature: i32, scale: f32, bias: f32) -> mat2x4f {
    let shifts = u32(feature * BITS % 32) + vec4u(0u, 1u, 2u, 3u) * u32(BITS);
    let mask = vec4u((1u << u32(BITS)) - 1u);
    let low = (vec4u(words.x) >> shifts) & mask;
    let high = (vec4u(words.y) >> (shifts + u32(4 * BITS % 32))) & mask;
    return mat2x4f(vec4f(low) * scale + bias, vec4f(high) * scale + bias);
}

// Where the scales and biases of a line start: those of the keys, and then those of the values.
fn factors_at(key: i32) -> vec4i {
    return example * vec4i(p.ks_batch, p.kb_batch, p.vs_batch, p.vb_batch)
        + key_head * vec4i(p.ks_head, p.kb_head, p.vs_head, p.vb_head)
        + key * vec4i(p.ks_line, p.kb_line, p.vs_line, p.vb_line);
}

fn eight_of_key(key: i32, feature: i32) -> mat2x4f {
    let inside = min(feature, DEPTH - 8);
    let at = factors_at(key) + inside / GROUP;
    let word = starts.y + key * p.k_line + inside * BITS / 32;
    let factors = select(vec2f(), vec2f(f32(load6(at.x)), f32(load7(at.y))), feature < DEPTH);
    return decoded(vec2u(load3(word), load3(word + BITS / 8)), inside, factors.x, factors.y);
}

fn eight_of_value(key: i32, feature: i32) -> mat2x4f {
    let inside = min(feature, WIDTH - 8);
    let at = factors_at(key) + inside / GROUP;
    let word = starts.z + key * p.v_line + inside * BITS / 32;
    return decoded(vec2u(load4(word), load4(word + BITS / 8)), inside, f32(load8(at.z)), f32(load9(at.w)));
}
