//! `UNIPOOL_INDEX_CHECK=clamp`: an index out of range names the nearest entry, rather than fail.
//!
//! Indices are clamped as they are recorded, so kernels, gradients and batching only ever see valid ones.

use std::sync::LazyLock;

use unipool_ir::{Dtype, INDEX_CHECK, Result, error};

use super::gather::common_indices;
use super::{astype, index_dtype, maximum, minimum};
use crate::Array;
use crate::graph::Trace;

/// Whether indices are clamped.
pub(super) fn clamps() -> Result<bool> {
    static CLAMPS: LazyLock<Result<bool>> =
        LazyLock::new(|| match &*std::env::var_os(INDEX_CHECK).unwrap_or_default().to_string_lossy() {
            "" | "raise" => Ok(false),
            "clamp" => Ok(true),
            other => Err(error!(Value, "[index] {INDEX_CHECK} must be raise or clamp, not {other:?}.")),
        });
    CLAMPS.clone()
}

/// A user's `indices` into an axis of `length`, clamped if that was asked for.
pub(super) fn admit(indices: &Array, length: usize) -> Result<Array> {
    if length == 0 || !clamps()? {
        return Ok(indices.clone());
    }
    Trace::note_fixed_shape();
    let mut indices = common_indices(std::slice::from_ref(indices))?.swap_remove(0);
    if indices.dtype().size() == 4 && index_dtype(length) != Dtype::I32 {
        indices = astype(indices, Dtype::I64)?;
    }
    if indices.dtype().is_signed() {
        indices = maximum(indices, -(length as isize))?;
    }
    minimum(indices, length - 1)
}
