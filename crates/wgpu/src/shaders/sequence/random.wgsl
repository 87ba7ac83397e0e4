// Threefry-2x32 with 20 rounds. Operands: the first words, the second words, the keys.

fn mixed(x: vec2u, rotation: u32) -> vec2u {
    return vec2u(x.x + x.y, ((x.y << rotation) | (x.y >> (32u - rotation))) ^ (x.x + x.y));
}

fn even_rounds(x: vec2u) -> vec2u { return mixed(mixed(mixed(mixed(x, 13u), 15u), 26u), 6u); }
fn odd_rounds(x: vec2u) -> vec2u { return mixed(mixed(mixed(mixed(x, 17u), 29u), 16u), 24u); }

fn each(place: i32) {
    let row = place / p.pairs;
    let pair = place % p.pairs;
    let a = load2(2 * row);
    let b = load2(2 * row + 1);
    let c = a ^ b ^ 0x1bd11bdau;
    let whole = pair < p.whole_pairs;
    var x = vec2u(u32(p.first + pair), select(0u, u32(p.first + pair) + u32(p.second), whole)) + vec2u(a, b);
    x = even_rounds(x) + vec2u(b, c + 1u);
    x = odd_rounds(x) + vec2u(c, a + 2u);
    x = even_rounds(x) + vec2u(a, b + 3u);
    x = odd_rounds(x) + vec2u(b, c + 4u);
    x = even_rounds(x) + vec2u(c, a + 5u);
    store0(row * p.words + pair, x.x);
    if whole { store1(row * p.words + pair, x.y); }
}
