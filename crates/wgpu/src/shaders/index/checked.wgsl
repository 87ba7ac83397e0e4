// Checks indices, which are read as `p.words` words each. The last operand is the report.

// The offset of a slice that is out of range.
const OUTSIDE = -2147483647 - 1;

// `offset` plus the step to the index with this first and last word, on an axis of this size and stride.
fn stepped(offset: i32, low: u32, last: u32, size: i32, stride: i32) -> i32 {
    let high = select(select(0u, ~0u, (p.is_signed != 0) & (low >= 0x80000000u)), last, p.words == 2);
    let negative = (p.is_signed != 0) & (high == ~0u);
    let index = low + select(0u, u32(size), negative);
    let inside = (index < u32(size)) & select(high == 0u, index < low, negative);
    if !inside {
        if atomicExchange(&mLAST[p.offsetLAST], 1u) == 0u {
            atomicStore(&mLAST[p.offsetLAST + 3], u32(size));
            atomicStore(&mLAST[p.offsetLAST + 1], low);
            atomicStore(&mLAST[p.offsetLAST + 2], high);
        }
    }
    return select(OUTSIDE, offset + i32(index) * stride, inside & (offset != OUTSIDE));
}
