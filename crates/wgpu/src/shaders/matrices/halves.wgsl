// For matrices.wgsl: factors of 16 bits. If they are `bfloat16`, native/spirv.rs makes `f16` mean that.

alias Half = f16;
// The elements of `cells` that make up one.
const CELL = 1;

var<workgroup> cells: array<vec4f, CELLS>;

fn read_cell(at: i32) -> vec4f { return cells[at]; }
fn write_cell(at: i32, values: vec4f) { cells[at] = values; }

// The bits of a `float32` that a factor has, and half of its last place.
const KEPT = ~((1u << u32(23 - FRACTION_BITS)) - 1u);
const HALF_STEP = 0.5 / f32(1 << u32(FRACTION_BITS));

// Cut to KEPT, these are the nearest factors. A conversion may round either way, and NVIDIA's truncates.
fn nudged(values: vec4f) -> vec4f {
    return fma(bitcast<vec4f>(bitcast<vec4u>(values) & vec4u(0xff800000u)), vec4f(HALF_STEP), values);
}

// Two factors, rounded towards zero.
fn pair(values: vec2f) -> u32 {
    let bits = bitcast<vec2u>(values) & vec2u(KEPT);
    if FRACTION_BITS == 7 { return (bits.x >> 16u) | bits.y; }
    return bitcast<u32>(vec2<Half>(bitcast<vec2f>(bits)));
}

fn packed(first: vec4f, second: vec4f) -> vec4f {
    return bitcast<vec4f>(vec4u(pair(first.xy), pair(first.zw), pair(second.xy), pair(second.zw)));
}

// What is multiplied in place of these values.
fn rounded(values: vec4f) -> vec4f {
    if PLANES == 2 { return values; }
    let cut = bitcast<vec4f>(bitcast<vec4u>(nudged(values)) & vec4u(KEPT));
    if FRACTION_BITS == 7 { return cut; }
    return vec4f(vec2f(vec2<Half>(cut.xy)), vec2f(vec2<Half>(cut.zw)));
}

// It is finite and rounded towards zero. So both parts have one sign, and an infinity meets only high parts.
fn high_part(values: vec4f) -> vec4f {
    let finite = clamp(values, vec4f(-0x1.fep127f), vec4f(0x1.fep127f));
    return bitcast<vec4f>(bitcast<vec4u>(finite) & vec4u(0xffff0000u));
}

fn stage(tile: Tile, values: array<vec4f, 2>) {
    if PLANES == 1 {
        write_cell(tile.start, packed(nudged(values[0]), nudged(values[1])));
        return;
    }
    let high = array(high_part(values[0]), high_part(values[1]));
    write_cell(tile.start, packed(high[0], high[1]));
    write_cell(tile.start + tile.plane, packed(nudged(values[0] - high[0]), nudged(values[1] - high[1])));
}
