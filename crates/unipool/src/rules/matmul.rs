//! The matrix products, which are linear in each of their first two inputs.

use unipool_ir::{AxisSet, Dtype, Primitive, ReduceOp, Result, Routine};

use super::{Batched, Call, Derivatives, Rules, align_all, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::linalg::adjoint;
use crate::ops::{
    add, argsort, astype, broadcast_arrays, expand_dims, flatten, greater, greater_equal, iota, is_sorted,
    less, logical_and, moveaxis, multiply, narrow, product, remainder, reshape_to, scatter, searchsorted,
    select, stack, take, zeros_like,
};

pub(super) struct Product<'a>(pub(super) &'a Routine);

/// All rows of a batch of matrices as one matrix.
fn all_rows(a: &Array) -> Result<Array> {
    flatten(a, 0, -2)
}

impl Product<'_> {
    /// A mixed product is a plain one and a cast.
    fn plain(&self) -> Routine {
        if let Routine::MixedMatmul { tf32, .. } = *self.0 {
            Routine::Matmul { tf32 }
        } else {
            self.0.clone()
        }
    }
}

impl Rules for Product<'_> {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let [a, b, indices @ ..] = call.inputs else { unreachable!("a product has two sides") };
        sum_of_terms(&tangents[..2], |side, tangent| {
            let (a, b) = if side == 0 { (tangent, b) } else { (a, tangent) };
            product(self.plain(), a, b, indices).map(Some)
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, &wanted[..2], |side, cotangent| {
            match (&self.plain(), call.inputs) {
                (&Routine::Matmul { tf32 }, [a, b]) => plain_vjp(tf32, a, b, side, cotangent),
                (&Routine::GatherMatmul { tf32 }, [a, b, left, right]) => {
                    gathered_vjp(tf32, [a, b], [left, right], side, cotangent)
                }
                (&Routine::SegmentedMatmul { tf32 }, [a, b, segments]) => {
                    // Each segment is a plain product with the other rows of `b` zeroed.
                    let (rows, bounds) = (iota(b.shape()[0], 1, Dtype::U32)?, expand_dims(segments, -2)?);
                    let bound = |place| narrow(&bounds, segments.ndim(), place, 1);
                    let inside = logical_and(greater_equal(&rows, bound(0)?)?, less(&rows, bound(1)?)?)?;
                    let pulled = plain_vjp(tf32, a, &select(&inside, b, 0)?, side, cotangent)?;
                    if side == 0 { Ok(pulled) } else { select(inside, pulled, 0) }
                }
                _ => unreachable!("shape inference has checked the inputs"),
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let (routine, [a, b]) = (self.plain(), [&inputs[0], &inputs[1]]);
        let result = match routine {
            Routine::GatherMatmul { .. } => {
                let (a, left) = stacked_matrices(a, &inputs[2], size)?;
                let (b, right) = stacked_matrices(b, &inputs[3], size)?;
                product(routine, &a, &b, &broadcast_arrays(&[left, right])?)?
            }
            Routine::SegmentedMatmul { .. } => {
                // The members lie one after another along the inner axis.
                let (inner, segments) = (b.shape()[0], inputs[2].spread(size)?);
                let moved = add(&segments, multiply(iota(size, segments.ndim() - 1, Dtype::U32)?, inner)?)?;
                let a = flatten(&moveaxis(&a.spread(size)?, 0, 1)?, 1, 2)?;
                product(
                    routine,
                    &a,
                    &all_rows(&b.spread(size)?)?,
                    &[select(greater(segments, inner)?, u32::MAX, moved)?],
                )?
            }
            _ => {
                let sides = align_all(inputs)?;
                product(routine, &sides[0], &sides[1], &[])?
            }
        };
        let dtype = if let Routine::MixedMatmul { dtype, .. } = *self.0 { dtype } else { result.dtype() };
        Ok(vec![astype(result, dtype)?])
    }
}

fn plain_vjp(tf32: bool, a: &Array, b: &Array, side: usize, cotangent: &Array) -> Result<Array> {
    let multiply = |a: &Array, b: &Array| product(Routine::Matmul { tf32 }, a, b, &[]);
    match side {
        0 => multiply(cotangent, &adjoint(b)?),
        // A weight that the whole batch shares gets one product, not one for each member and their sum.
        _ if b.ndim() == 2 => multiply(&adjoint(&all_rows(a)?)?, &all_rows(cotangent)?),
        _ => multiply(&adjoint(a)?, cotangent),
    }
}

/// Whether flat `indices` take each matrix of `stack` in turn.
fn takes_all(stack: &Array, indices: &Array) -> bool {
    // Once it has bytes, a view may have written to them.
    let is_range = matches!(indices.0.primitive(), Some(Primitive::Iota(..))) && !indices.is_scheduled();
    is_range && indices.size() == stack.shape()[0]
}

/// The cotangent of `stack`, from that of `each` matrix that the flat `indices` took from it.
pub(super) fn sum_by_matrix(stack: &Array, indices: Array, each: Array) -> Result<Array> {
    if takes_all(stack, &indices) {
        return Ok(each);
    }
    scatter(&zeros_like(stack)?, AxisSet::all(1), &[indices], &each, Some(ReduceOp::Sum))
}

fn gathered_vjp(
    tf32: bool,
    [a, b]: [&Array; 2],
    [left, right]: [&Array; 2],
    side: usize,
    cotangent: &Array,
) -> Result<Array> {
    let (count, matrix) = (left.size(), &cotangent.shape()[left.ndim()..]);
    let (left, right) = (reshape_to(left, &[count])?, reshape_to(right, &[count])?);
    let cotangent = reshape_to(cotangent, &[&[count], matrix].concat())?;
    if count == 0 {
        return zeros_like([a, b][side]);
    }
    if side == 0 {
        let indices = [iota(count, 0, right.dtype())?, right];
        let each = product(Routine::GatherMatmul { tf32 }, &cotangent, &adjoint(b)?, &indices)?;
        return sum_by_matrix(a, left, each);
    }
    // Sorted by the matrix of `b` that they use, the products that sum into one are a segment.
    let matrices = b.shape()[0];
    let in_order = !right.dtype().is_signed() && is_sorted(&right);
    // Resolves negative indices, and fails at one that is out of range.
    let right = take(&iota(matrices, 0, right.dtype())?, &right, None)?;
    let [left, right, cotangent] = if in_order {
        [left, right, cotangent]
    } else {
        let order = argsort(&right, None)?;
        let sorted = |array| take(array, &order, Some(0));
        [sorted(&left)?, sorted(&right)?, sorted(&cotangent)?]
    };
    let starts = multiply(searchsorted(&right, &iota(matrices + 1, 0, right.dtype())?, false)?, matrix[0])?;
    let segments = stack(&[narrow(&starts, 0, 0, matrices)?, narrow(&starts, 0, 1, matrices)?], 1)?;
    let rows = if takes_all(a, &left) { a.clone() } else { take(a, &left, Some(0))? };
    product(
        Routine::SegmentedMatmul { tf32 },
        &adjoint(&all_rows(&rows)?)?,
        &all_rows(&cotangent)?,
        &[segments],
    )
}

/// The matrices of all members in one list, with the indices into that.
fn stacked_matrices(matrices: &Batched, indices: &Batched, size: usize) -> Result<(Array, Array)> {
    let indices = astype(indices.spread(size)?, Dtype::I64)?;
    if !matrices.is_batched {
        return Ok((matrices.array.clone(), indices));
    }
    let count = matrices.shape()[0];
    let moved =
        add(remainder(&indices, count)?, multiply(iota(size, indices.ndim() - 1, Dtype::I64)?, count)?)?;
    // An index that is out of range must stay so, and not land in a neighbour.
    let valid = logical_and(greater_equal(&indices, -(count as isize))?, less(&indices, count)?)?;
    Ok((flatten(&matrices.array, 0, 1)?, select(valid, moved, i64::MAX)?))
}
