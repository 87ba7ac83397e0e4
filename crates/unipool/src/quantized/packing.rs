//! Codes of a few bits to and from a stream of words, along the last axis.

use unipool_ir::{Dtype, Result};

use crate::Array;
use crate::ops::{
    astype, bitwise_and, expand_dims, flatten, left_shift, multiply, narrow, reshape_to, right_shift, sum,
    view,
};

/// `0, bits, 2 * bits` and so on.
fn offsets(count: usize, bits: usize, dtype: Dtype) -> Result<Array> {
    multiply(crate::ops::iota(count, 0, dtype)?, bits)
}

/// The last axis in runs of `count`.
pub(super) fn in_runs(a: &Array, count: usize) -> Result<Array> {
    let (outer, last) = a.shape().split_at(a.ndim() - 1);
    reshape_to(a, &[outer, &[last[0] / count, count]].concat())
}

/// Each run of `count` fields of `bits` as one number.
fn joined(fields: &Array, count: usize, bits: usize, dtype: Dtype) -> Result<Array> {
    sum(&left_shift(astype(in_runs(fields, count)?, dtype)?, offsets(count, bits, dtype)?)?, -1, true)
}

pub(super) fn pack(codes: &Array, bits: usize) -> Result<Array> {
    if bits.is_power_of_two() {
        return flatten(&joined(codes, 32 / bits, bits, Dtype::U32)?, -2, -1);
    }
    // Eight codes fill a whole number of bytes.
    let bytes = view(&joined(codes, 8, bits, Dtype::U64)?, Dtype::U8)?;
    view(&flatten(&narrow(&bytes, codes.ndim(), 0, bits)?, -2, -1)?, Dtype::U32)
}

/// The codes, in runs along a new last axis, which is left to the caller so that its work fuses with this.
pub(super) fn unpack(words: &Array, bits: usize) -> Result<Array> {
    let (runs, count) = match bits.is_power_of_two() {
        true => (expand_dims(words, -1)?, 32 / bits),
        false => (joined(&view(words, Dtype::U8)?, bits, 8, Dtype::U64)?, 8),
    };
    astype(
        bitwise_and(right_shift(&runs, offsets(count, bits, runs.dtype())?)?, (1 << bits) - 1)?,
        Dtype::U32,
    )
}
