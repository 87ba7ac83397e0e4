// Keys and values that are quantized to BITS each, with a scale and a bias for each GROUP.

// Eight features from a multiple of eight on. Their codes are in one word, or with eight bits in two.
struct Eight { words: vec2u, scale: f32, bias: f32 }

fn decoded(eight: Eight, feature: i32) -> mat2x4f {
    let shifts = (u32(feature * BITS) & 31u) + vec4u(0u, 1u, 2u, 3u) * u32(BITS);
    let mask = vec4u((1u << u32(BITS)) - 1u);
    let low = (vec4u(eight.words.x) >> shifts) & mask;
    let high = (vec4u(eight.words[BITS / 8]) >> (shifts + u32(4 * BITS % 32))) & mask;
    let scale = vec4f(eight.scale);
    return mat2x4f(fma(vec4f(low), scale, vec4f(eight.bias)), fma(vec4f(high), scale, vec4f(eight.bias)));
}

// Where the scales and biases of a line start: those of the keys, and then those of the values.
fn factors_at(key: i32) -> vec4i {
    return example * vec4i(p.ks_batch, p.kb_batch, p.vs_batch, p.vb_batch)
        + key_head * vec4i(p.ks_head, p.kb_head, p.vs_head, p.vb_head)
        + key * vec4i(p.ks_line, p.kb_line, p.vs_line, p.vb_line);
}

fn eight_of_key(key: i32, feature: i32) -> Eight {
    let inside = u32(min(feature, DEPTH - 8));
    let at = factors_at(key) + i32(inside / GROUP);
    let words = run3(starts.y + key * p.k_line + i32(inside * BITS / 32), 2)[0];
    let factors = select(vec2f(), vec2f(f32(load6(at.x)), f32(load7(at.y))), feature < DEPTH);
    return Eight(words.xy, factors.x, factors.y);
}

fn eight_of_value(key: i32, feature: i32) -> Eight {
    let inside = u32(min(feature, WIDTH - 8));
    let at = factors_at(key) + i32(inside / GROUP);
    let words = run4(starts.z + key * p.v_line + i32(inside * BITS / 32), 2)[0];
    return Eight(words.xy, f32(load8(at.z)), f32(load9(at.w)));
}
