// Loads for floats.wgsl.

fn fetch(columns: vec4i, chunk: i32) -> Chunks {
    let term = chunk * 4 * QUADS;
    let at = starts.y + columns * p.right_column + term;
    return array(run2(at.x, p.k - term), run2(at.y, p.k - term), run2(at.z, p.k - term),
        run2(at.w, p.k - term));
}
