// For matmul.wgsl: one matrix of quantized weights.

fn select_batch(batch: i32) -> vec2i { return vec2i(0, p.k); }
fn first_stored_line() -> i32 { return 0; }
