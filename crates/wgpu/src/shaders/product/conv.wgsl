// A convolution as a product for tiles.wgsl or conv_direct.wgsl, with a group for a batch. ROLE is 0 for the
// output, 1 for the input and 2 for the weight.

var<private> channel_start: i32;
var<private> filter_start: i32;

fn select_batch(batch: i32) -> vec2i {
    channel_start = batch * p.channels;
    filter_start = batch * p.filters;
    return vec2i(0, p.k);
}

// The index on the three spatial axes, then what is left over.
fn spread(place: i32, sizes: vec3i) -> vec4i {
    let plane = place / sizes.z;
    return vec4i(plane / sizes.y % sizes.x, plane % sizes.y, place % sizes.z, plane / sizes.y / sizes.x);
}

fn flatten(image: i32, at: vec3i, sizes: vec3i) -> i32 {
    let inside = all(at >= vec3i()) & all(at < sizes);
    return select(-1, ((image * sizes.x + at.x) * sizes.y + at.y) * sizes.z + at.z, inside);
}

// The pixel of the input that a tap of the window reads for this pixel of the output, or the
// reverse; negative if there is none.
fn partner(pixel: i32, tap: i32, of_output: bool) -> i32 {
    let input = vec3i(p.input0, p.input1, p.input2);
    let output = vec3i(p.output0, p.output1, p.output2);
    let stride = vec3i(p.stride0, p.stride1, p.stride2);
    let offset = spread(tap, vec3i(p.window0, p.window1, p.window2)).xyz * vec3i(p.dilation0, p.dilation1, p.dilation2)
        - vec3i(p.padding0, p.padding1, p.padding2);
    let at = spread(pixel, select(input, output, of_output));
    if of_output { return flatten(at.w, at.xyz * stride + offset, input); }
    let steps = (at.xyz - offset) / stride;
    return select(-1, flatten(at.w, steps, output), all(steps * stride == at.xyz - offset));
}

fn input_at(pixel: i32, term: i32) -> i32 {
    let source = partner(pixel, term / p.channels, true);
    return select(-1, source * p.channels * p.batches + channel_start + term % p.channels, source >= 0);
}

fn left(row: i32, term: i32) -> i32 {
    if ROLE == 0 { return input_at(row, term); }
    if ROLE == 2 { return term * p.filters * p.batches + filter_start + row; }
    let source = partner(row, term / p.filters, false);
    return select(-1, source * p.filters * p.batches + filter_start + term % p.filters, source >= 0);
}

fn right(term: i32, column: i32) -> i32 {
    if ROLE == 0 { return (filter_start + column) * p.k + term; }
    if ROLE == 2 { return input_at(term, column); }
    let taps = p.window0 * p.window1 * p.window2;
    return ((filter_start + term % p.filters) * taps + term / p.filters) * p.channels + column;
}
