// For gemv.wgsl: matrices of two stacks, whose indices are operands 5 and 6 and the two walks.

fn select_batch(batch: i32) -> i32 {
    let at = vec2i(walk(0, batch), walk(1, batch)) * p.words;
    let left = stepped(0, load5(at.x), load5(at.x + p.words - 1), p.size0, p.stride0);
    let right = stepped(0, load6(at.y), load6(at.y + p.words - 1), p.size1, p.stride1);
    starts = max(vec2i(left, right), vec2i()) * vec2i(p.k, 1);
    return 0;
}
