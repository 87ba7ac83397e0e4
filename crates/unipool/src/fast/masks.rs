//! Recognises the masks that programs spell out, from nodes that have not been scheduled.

use unipool_ir::{BinaryOp, Dtype, Primitive, Result, Scalar, View};

use crate::Array;
use crate::ops::{any, logical_not, logical_or};

/// The mask and the plain scores, if `scores` is `where(mask, plain, least)` with the least finite number.
pub(super) fn unmasked(scores: &Array) -> Option<(Array, Array)> {
    let [mask, plain, hidden] = operands_of(scores, |op| *op == Primitive::Select)?;
    let least = match scores.dtype() {
        Dtype::F16 => half::f16::MIN.into(),
        Dtype::BF16 => half::bf16::MIN.into(),
        _ => f32::MIN.into(),
    };
    (constant(&hidden.original())? == least && plain.shape() == scores.shape()).then_some((mask, plain))
}

/// Whether each query of such a mask sees any key, and the mask with all keys shown to those that see none.
///
/// Scores that are all the least number are equal, so such a query sees all keys alike. It must be made zero.
pub(super) fn with_blind_queries_opened(mask: &Array) -> Result<(Array, Array)> {
    let sees_any = if mask.ndim() == 0 { mask.clone() } else { any(mask, -1, true)? };
    let opened = logical_or(mask, logical_not(&sees_any)?)?;
    Ok((sees_any, opened))
}

/// What `array` is computed from, if its primitive `is_wanted` and it has not been scheduled.
pub(super) fn operands_of<const N: usize>(
    array: &Array,
    is_wanted: impl Fn(&Primitive) -> bool,
) -> Option<[Array; N]> {
    let array = array.original();
    array.0.primitive().filter(|primitive| is_wanted(primitive) && !array.is_scheduled())?;
    array.inputs().into_vec().try_into().ok()
}

fn constant(array: &Array) -> Option<Scalar> {
    match *array.0.primitive()? {
        // Once it has bytes, a view may have written to them.
        Primitive::Fill(value, _) if !array.is_scheduled() => Some(value),
        _ => None,
    }
}

/// Whether `mask` is `arange(length - queries, length)[:, None] >= arange(length)`.
pub(super) fn is_causal(mask: &Array, queries: usize, length: usize) -> bool {
    let sides = operands_of(mask, |op| *op == Primitive::Binary(BinaryOp::LessEqual));
    sides.is_some_and(|[columns, rows]| {
        rows.shape().ends_with(&[queries, 1])
            && columns.shape().last() == Some(&length)
            && Some(start(&rows, queries)) == length.checked_sub(queries).map(|first| Some(first as f64))
            && start(&columns, length) == Some(0.0)
    })
}

/// The first of `length` consecutive integers, if that is what `line` is.
fn start(line: &Array, length: usize) -> Option<f64> {
    match (line.0.primitive().filter(|_| !line.is_scheduled() && line.size() == length)?, &line.inputs()[..])
    {
        (Primitive::Iota(..), []) => Some(0.0),
        (Primitive::View(View::Reshape(_) | View::ExpandDims(_)), [source]) => start(source, length),
        (Primitive::Binary(BinaryOp::Add), [source, offset]) => {
            Some(start(source, length)? + constant(offset)?.to_f64())
        }
        _ => None,
    }
}
