// For gemv.wgsl: matrices of two stacks. Operands 5 and 6 are their checked first rows.

fn select_batch(batch: i32) -> i32 {
    starts = max(vec2i(load5(batch), load6(batch)), vec2i()) * vec2i(p.k, 1);
    return 0;
}
