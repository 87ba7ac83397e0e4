// Keys and values that are stored as they are.

fn key_at(key: i32, feature: i32) -> vec4f {
    let inside = min(feature, (DEPTH - 1) / 4 * 4);
    return select(vec4f(), run3(starts.y + key * p.k_line + inside, DEPTH - inside)[0], feature < DEPTH);
}

fn value_at(key: i32, feature: i32) -> vec4f {
    let inside = min(feature, (WIDTH - 1) / 4 * 4);
    return run4(starts.z + key * p.v_line + inside, WIDTH - inside)[0];
}

alias Eight = mat2x4f;

fn decoded(eight: Eight, feature: i32) -> mat2x4f { return eight; }

fn eight_of_key(key: i32, feature: i32) -> Eight {
    return mat2x4f(key_at(key, feature), key_at(key, feature + 4));
}

fn eight_of_value(key: i32, feature: i32) -> Eight {
    return mat2x4f(value_at(key, feature), value_at(key, feature + 4));
}
