// Keys and values that are quantized to BITS each, with a scale and a bias for each GROUP.

fn decoded(word: u32, feature: i32, scale: f32, bias: f32) -> vec4f {
    let shifts = u32(feature * BITS % 32) + vec4u(0u, 1u, 2u, 3u) * u32(BITS);
    return vec4f((vec4u(word) >> shifts) & vec4u((1u << u32(BITS)) - 1u)) * scale + bias;
}

// Where the scales and biases of a line start: those of the keys, and then those of the values.
fn factors_at(key: i32) -> vec4i {
    return example * vec4i(p.ks_batch, p.kb_batch, p.vs_batch, p.vb_batch)
        + key_head * vec4i(p.ks_head, p.kb_head, p.vs_head, p.vb_head)
        + key * vec4i(p.ks_line, p.kb_line, p.vs_line, p.vb_line);
}

fn key_at(key: i32, feature: i32) -> vec4f {
    let inside = min(feature, DEPTH - 4);
    let at = factors_at(key) + inside / GROUP;
    let values = decoded(load3(starts.y + key * p.k_line + inside * BITS / 32), inside, f32(load6(at.x)),
        f32(load7(at.y)));
    return select(vec4f(), values, feature < DEPTH);
}

fn value_at(key: i32, feature: i32) -> vec4f {
    let inside = min(feature, WIDTH - 4);
    let at = factors_at(key) + inside / GROUP;
    return decoded(load4(starts.z + key * p.v_line + inside * BITS / 32), inside, f32(load8(at.z)),
        f32(load9(at.w)));
}
