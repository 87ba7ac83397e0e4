// Loads for quantized.wgsl. A matrix starts at a column. More operands: the scales, and the biases or the
// scales again.

fn fetch(columns: vec4i, chunk: i32) -> Chunks {
    let at = (starts.y + columns) * p.chunks + chunk;
    let group = vec4i(vec4u(at) / (GROUP / 8 / OCTETS));
    return Chunks(
        array(run2(at.x * WORDS, WORDS), run2(at.y * WORDS, WORDS), run2(at.z * WORDS, WORDS),
            run2(at.w * WORDS, WORDS)),
        vec4(load3(group.x), load3(group.y), load3(group.z), load3(group.w)),
        vec4(load4(group.x), load4(group.y), load4(group.z), load4(group.w)),
    );
}
