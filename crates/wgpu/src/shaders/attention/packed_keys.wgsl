// Keys and values that are quantized to BITS each, with a scale and a bias for each GROUP.

// Eight features from a multiple of eight on. Their codes are in one word, or with eight bits in two.
struct Eight { words: vec2u, scale: f32, bias: f32 }

fn decoded(eight: Eight, feature: i32) -> mat2x4f {
    const LOW = 23u - BITS;
    const CODE = ((1u << BITS) - 1u) << LOW;
    let words = eight.words >> vec2u(select(0u, u32(feature * BITS) & 31u, BITS < 4));
    // At the top of a mantissa a code is `1 + code / 2^BITS`, with no conversion to pay for.
    let step = eight.scale * f32(1 << BITS);
    var values: mat2x4f;
    unroll place < 8 {
        const bit = u32(place * BITS % 32);
        let moved = (words[place * BITS / 32] >> (max(bit, LOW) - LOW)) << (LOW - min(bit, LOW));
        let unit = bitcast<f32>((moved & CODE) | 0x3f800000u);
        values[place / 4][place % 4] = fma(unit, step, eight.bias - step);
    }
    return values;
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
