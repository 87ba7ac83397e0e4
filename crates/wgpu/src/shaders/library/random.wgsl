// Threefry-2x32 with 20 rounds.

fn threefry_round(x: vec2u, rotation: u32) -> vec2u {
    return vec2u(x.x + x.y, ((x.y << rotation) | (x.y >> (32u - rotation))) ^ (x.x + x.y));
}

fn threefry_rounds(x: vec2u, by: vec4u) -> vec2u {
    return threefry_round(threefry_round(threefry_round(threefry_round(x, by.x), by.y), by.z), by.w);
}

fn threefry(a: u32, b: u32, counters: vec2u) -> vec2u {
    let c = a ^ b ^ 0x1bd11bdau;
    let even = vec4u(13u, 15u, 26u, 6u);
    let odd = vec4u(17u, 29u, 16u, 24u);
    var x = threefry_rounds(counters + vec2u(a, b), even) + vec2u(b, c + 1u);
    x = threefry_rounds(x, odd) + vec2u(c, a + 2u);
    x = threefry_rounds(x, even) + vec2u(a, b + 3u);
    x = threefry_rounds(x, odd) + vec2u(b, c + 4u);
    return threefry_rounds(x, even) + vec2u(c, a + 5u);
}
