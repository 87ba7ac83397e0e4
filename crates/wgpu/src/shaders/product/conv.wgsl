// A convolution as an implicit GEMM for tiles.wgsl or conv_direct.wgsl, with a group for a batch. ROLE is 0
// for the output, 1 for the input and 2 for the weight. Of the three spatial axes, only the last RANK are
// longer than one.
//
// A pixel and a tap are each a position and an offset in memory. Their sums are those of the element that
// they meet.

var<private> channel_start: i32;
var<private> filter_start: i32;

fn select_batch(batch: i32) -> vec2i {
    channel_start = batch * p.channels;
    filter_start = batch * p.filters;
    return vec2i(0, p.k);
}

fn spatial(values: vec3i, absent: i32) -> vec3i {
    return select(vec3i(absent), values, vec3i(RANK) > vec3i(2, 1, 0));
}
fn input() -> vec3i { return spatial(vec3i(p.input0, p.input1, p.input2), 1); }
fn window() -> vec3i { return spatial(vec3i(p.window0, p.window1, p.window2), 1); }
fn output() -> vec3i { return spatial(vec3i(p.output0, p.output1, p.output2), 1); }
fn stride() -> vec3i { return spatial(vec3i(p.stride0, p.stride1, p.stride2), 1); }
fn dilation() -> vec3i { return spatial(vec3i(p.dilation0, p.dilation1, p.dilation2), 1); }
fn padding() -> vec3i { return spatial(vec3i(p.padding0, p.padding1, p.padding2), 0); }

// The quotient and the remainder.
fn divided(number: i32, by: i32) -> vec2i {
    let quotient = i32(u32(number) / u32(by));
    return vec2i(quotient, number - quotient * by);
}

// The index on the three spatial axes, then what is left over.
fn spread(place: i32, sizes: vec3i) -> vec4i {
    let z = divided(place, sizes.z);
    let y = divided(z.x, sizes.y);
    let x = divided(y.x, sizes.x);
    return vec4i(x.y, y.y, z.y, x.x);
}

fn flatten(image: i32, at: vec3i, sizes: vec3i) -> i32 {
    return ((image * sizes.x + at.x) * sizes.y + at.y) * sizes.z + at.z;
}

fn is_inside(at: vec3i, sizes: vec3i) -> bool { return all(vec3u(at) < vec3u(sizes)); }

// How far a tap reaches, and its channel out of `count`.
fn tap_of(term: i32, count: i32) -> vec4i {
    let tap = divided(term, count);
    // The first axis takes what is left over, which spares a division.
    let sizes = select(window(), vec3i(1 << 30), vec3i(RANK) == vec3i(3, 2, 1));
    return vec4i(spatial(spread(tap.x, sizes).xyz, 0) * dilation(), tap.y);
}

// A pixel of the output and a tap, in the input.
fn window_corner(pixel: i32) -> vec4i {
    let at = spread(pixel, output());
    let corner = at.xyz * stride() - padding();
    return vec4i(corner, flatten(at.w, corner, input()) * p.channels * p.batches + channel_start);
}

fn window_tap(term: i32) -> vec4i {
    let tap = tap_of(term, p.channels);
    return vec4i(tap.xyz, flatten(0, tap.xyz, input()) * p.channels * p.batches + tap.w);
}

fn input_at(sum: vec4i) -> i32 { return select(-1, sum.w, is_inside(sum.xyz, input())); }

// The reverse: a pixel of the input and a tap, in the output. With STRIDED their offsets leave the position
// out.
fn reader_corner(pixel: i32) -> vec4i {
    let at = spread(pixel, input());
    let corner = at.xyz + padding();
    let first = flatten(at.w, select(corner, vec3i(), STRIDED != 0), output());
    return vec4i(corner, first * p.filters * p.batches + filter_start);
}

fn reader_tap(term: i32) -> vec4i {
    let tap = tap_of(term, p.filters);
    let back = flatten(0, select(tap.xyz, vec3i(), STRIDED != 0), output());
    return vec4i(-tap.xyz, tap.w - back * p.filters * p.batches);
}

fn output_at(sum: vec4i) -> i32 {
    if STRIDED == 0 { return select(-1, sum.w, is_inside(sum.xyz, output())); }
    let steps = vec3i(vec3u(max(sum.xyz, vec3i())) / vec3u(stride()));
    let is_read = is_inside(steps, output()) & all(steps * stride() == sum.xyz);
    return select(-1, sum.w + flatten(0, steps, output()) * p.filters * p.batches, is_read);
}

fn left_line(row: i32) -> vec4i {
    if ROLE == 0 { return window_corner(row); }
    if ROLE == 1 { return reader_corner(row); }
    return vec4i(filter_start + row);
}

fn left_term(term: i32) -> vec4i {
    if ROLE == 0 { return window_tap(term); }
    if ROLE == 1 { return reader_tap(term); }
    return vec4i(term * p.filters * p.batches);
}

fn left_at(line: vec4i, term: vec4i) -> i32 {
    if ROLE == 0 { return input_at(line + term); }
    if ROLE == 1 { return output_at(line + term); }
    return line.w + term.w;
}

fn right_line(column: i32) -> vec4i {
    if ROLE == 0 { return vec4i((filter_start + column) * p.k); }
    if ROLE == 1 { return vec4i(column); }
    return window_tap(column);
}

fn right_term(term: i32) -> vec4i {
    if ROLE == 0 { return vec4i(term); }
    if ROLE == 2 { return window_corner(term); }
    let tap = divided(term, p.filters);
    return vec4i(((filter_start + tap.y) * p.window0 * p.window1 * p.window2 + tap.x) * p.channels);
}

fn right_at(line: vec4i, term: vec4i) -> i32 {
    if ROLE == 2 { return input_at(line + term); }
    return line.w + term.w;
}
