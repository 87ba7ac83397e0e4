//! Matrix products and their relatives.

use unipool_ir::{AxisSet, Dtype, Primitive, Result, Routine, Shape, Tuple, broadcasts_to, ensure};

use super::axes::resolve_set;
use super::clamp::{admit, clamps};
use super::gather::common_indices;
use super::low_rank::widening_product;
use super::{
    add, any, astype, broadcast_arrays, broadcast_to, conjugate, expand_dims, expand_set, flatten,
    index_dtype, iota, moveaxis, multiply, narrow, not_equal, permute, repeat, reshape_to, resolve_axis,
    select, squeeze, sum, zeros,
};
use crate::deferred::Call;
use crate::graph::Trace;
use crate::{Array, Operand, Stream, tf32};

fn product_dtype(a: &Array, b: &Array) -> Dtype {
    a.dtype().promote(b.dtype())
}

/// Runs a product, unless its inner axis is empty and it is all zeros.
pub(crate) fn product(routine: Routine, a: &Array, b: &Array, indices: &[Array]) -> Result<Array> {
    if let Routine::Matmul { tf32 } = routine
        && let Some(product) = widening_product(tf32, a, b)?
    {
        return Ok(product);
    }
    let dtype = product_dtype(a, b);
    let summed = if dtype == Dtype::Bool { Dtype::I32 } else { dtype };
    let sides = [astype(a, summed)?, astype(b, summed)?];
    let result = Array::apply(Primitive::Routine(routine), &sides.iter().chain(indices).collect::<Vec<_>>())?;
    if a.shape().last() == Some(&0) { zeros(result.shape(), dtype) } else { astype(result, dtype) }
}

/// Lends vectors the axes that make them matrices for the length of `work`.
fn as_matrices(
    op: &str,
    a: &Array,
    b: &Array,
    work: impl FnOnce(&Array, &Array) -> Result<Array>,
) -> Result<Array> {
    ensure!(a.ndim() > 0 && b.ndim() > 0, "[{op}] Both arrays need at least one axis.");
    let left = if a.ndim() == 1 { expand_dims(a, 0)? } else { a.clone() };
    let right = if b.ndim() == 1 { expand_dims(b, 1)? } else { b.clone() };
    let lent: Vec<isize> =
        [(a, -2), (b, -1)].iter().filter(|(side, _)| side.ndim() == 1).map(|side| side.1).collect();
    squeeze(&work(&left, &right)?, lent)
}

/// The matrix product over the last two axes; the others broadcast. A vector counts as a row on the left
/// and as a column on the right.
pub fn matmul(a: &Array, b: &Array) -> Result<Array> {
    let routine = Routine::Matmul { tf32: tf32() };
    if a.dtype() == b.dtype() && a.dtype() != Dtype::Bool && a.ndim().min(b.ndim()) > 1 && a.size() > 0 {
        return Array::apply(Primitive::Routine(routine), &[a, b]);
    }
    as_matrices("matmul", a, b, |a, b| product(routine, a, b, &[]))
}

/// `alpha * (a @ b) + beta * c`, where `c` broadcasts to the product. With `beta` zero, `c` is ignored.
pub fn addmm(c: &Array, a: &Array, b: &Array, alpha: f64, beta: f64) -> Result<Array> {
    let dtype = product_dtype(a, b).promote(c.dtype());
    // A product that overflows `float16` may fit once it is scaled down.
    let roomy = if dtype == Dtype::F16 && alpha.abs() < 1.0 { Dtype::F32 } else { dtype };
    let product = matmul(&*a.arg().cast(roomy)?, &*b.arg().cast(roomy)?)?;
    let mismatch =
        || format!("[addmm] Shape {} cannot be broadcast to {}.", Tuple(c.shape()), Tuple(product.shape()));
    // A bias suits any number of rows.
    if c.ndim() > 1 {
        Trace::note_fixed_shape();
    }
    ensure!(broadcasts_to(c.shape(), product.shape()), "{}", mismatch());
    let scaled = |x: &Array, by: f64| {
        if by == 1.0 { Ok(x.clone()) } else { multiply(astype(x, dtype.widened())?, by) }
    };
    let total =
        if beta == 0.0 { scaled(&product, alpha)? } else { add(scaled(&product, alpha)?, scaled(c, beta)?)? };
    if dtype.is_inexact() { astype(total, dtype) } else { Ok(total) }
}

/// The sums of products over `a_axes` of `a` and `b_axes` of `b`, paired in order. The result has the
/// other axes of `a`, then those of `b`.
pub fn tensordot(a: &Array, b: &Array, a_axes: &[isize], b_axes: &[isize]) -> Result<Array> {
    // The side as a matrix `[free, summed]`, with the lengths of both kinds of axes.
    let arrange = |side: &Array, axes: &[isize]| -> Result<(Array, Shape, Shape)> {
        let set = resolve_set("tensordot", Some(axes), side.ndim())?;
        let summed = axes
            .iter()
            .map(|&axis| resolve_axis("tensordot", axis, side.ndim()))
            .collect::<Result<Shape>>()?;
        let ordered = permute(side, (0..side.ndim()).filter(|&axis| !set.contains(axis)).chain(summed))?;
        let (free, summed) = ordered.shape().split_at(side.ndim() - set.len());
        Ok((
            reshape_to(&ordered, &[free.iter().product(), summed.iter().product()])?,
            free.into(),
            summed.into(),
        ))
    };
    let ((left, rows, inner), (right, columns, other)) = (arrange(a, a_axes)?, arrange(b, b_axes)?);
    ensure!(
        inner == other,
        "[tensordot] The summed axes have lengths {} and {}.",
        Tuple(&inner),
        Tuple(&other)
    );
    reshape_to(&matmul(&left, &permute(&right, [1, 0])?)?, &[&rows[..], &columns].concat())
}

/// The sums of products over the last axes; a plain product if either side has none.
pub fn inner(a: &Array, b: &Array) -> Result<Array> {
    if a.ndim() == 0 || b.ndim() == 0 { multiply(a, b) } else { tensordot(a, b, &[-1], &[-1]) }
}

/// The matrix of all products of an element of `a` and one of `b`.
pub fn outer(a: &Array, b: &Array) -> Result<Array> {
    multiply(expand_dims(&flatten(a, 0, -1)?, 1)?, flatten(b, 0, -1)?)
}

/// The dot product along `axis`, with `a` conjugated; the other axes broadcast.
pub fn vecdot(a: &Array, b: &Array, axis: isize) -> Result<Array> {
    let (a, b) = (moveaxis(a, axis, -1)?, moveaxis(b, axis, -1)?);
    ensure!(a.shape().last() == b.shape().last(), "[vecdot] The arrays differ in length along axis {axis}.");
    let dtype = product_dtype(&a, &b);
    let total = sum(&multiply(conjugate(astype(a, dtype.widened())?)?, b)?, -1, false)?;
    if dtype.is_half() { astype(total, dtype) } else { Ok(total) }
}

/// The Kronecker product: `b`, times each element of `a`, as blocks.
pub fn kron(a: &Array, b: &Array) -> Result<Array> {
    ensure!(a.size() > 0 && b.size() > 0, "[kron] The arrays cannot be empty.");
    let rank = a.ndim().max(b.ndim());
    let [a, b] = [a, b].map(|side| expand_set(side, AxisSet::all(rank - side.ndim())));
    let (a, b) = (a?, b?);
    let interleave = |side, first| expand_set(side, (first..2 * rank).step_by(2).collect());
    let blocks = multiply(interleave(&a, 1)?, interleave(&b, 0)?)?;
    reshape_to(&blocks, &a.shape().iter().zip(b.shape()).map(|(m, n)| m * n).collect::<Shape>())
}

/// The products `a[left] @ b[right]`, without making the gathered matrices. The indices count through
/// all but the last two axes, and default to all matrices as they stand.
pub fn gather_mm(a: &Array, b: &Array, left: Option<&Array>, right: Option<&Array>) -> Result<Array> {
    if Trace::defers() {
        return Call::GatherMm.defer(&[Some(a), Some(b), left, right]);
    }
    if left.is_none() && right.is_none() {
        return matmul(a, b);
    }
    if let Some([source, picked]) = repeated_matrices(a)?.filter(|_| left.is_none() && b.ndim() >= 2) {
        return gather_mm(&source, b, Some(&picked), right);
    }
    as_matrices("gather_mm", a, b, |a, b| {
        let ([a, b], indices) = stacks_and_indices([a, b], [left, right])?;
        product(Routine::GatherMatmul { tf32: tf32() }, &a, &b, &indices)
    })
}

/// The source and the indices of `a`, if it only repeats the matrices of a stack and has yet to be computed. A
/// mixture of experts sorts its tokens that way, and a gathered product can pick them by itself.
pub(crate) fn repeated_matrices(a: &Array) -> Result<Option<[Array; 2]>> {
    let is_gather = a.0.primitive() == Some(&Primitive::Routine(Routine::Gather(AxisSet::all(1))));
    if !is_gather
        || a.ndim() != 3
        || a.is_traced()
        || a.is_scheduled()
        || a.0.stream != Some(Stream::current()?)
    {
        return Ok(None);
    }
    let operands = <[Array; 2]>::try_from(a.inputs().into_vec()).ok();
    Ok(operands.filter(|[source, _]| source.ndim() == 3 && source.size() <= a.size()))
}

/// From so many elements on, reordering a gathered product costs more than reordering its indices.
pub(crate) const LARGE_PRODUCT: usize = 1 << 20;

/// The matrices of `a` in a new `order`, if it is a gathered product that has yet to be computed. A mixture of experts
/// unsorts its tokens that way, and the product can put them there by itself.
pub(super) fn reordered_product(a: &Array, order: &Array) -> Result<Option<Array>> {
    let (primitive, places) = match a.0.primitive() {
        Some(primitive @ Primitive::Routine(Routine::GatherMatmul { .. })) => (primitive, 2..4),
        Some(primitive @ Primitive::Routine(Routine::GatherQuantizedMatmul(_))) => (primitive, 1..3),
        _ => return Ok(None),
    };
    let mut inputs = a.inputs();
    let is_pending =
        !a.is_scheduled() && !a.is_traced() && !order.is_traced() && a.0.stream == Some(Stream::current()?);
    if !is_pending || a.size() < LARGE_PRODUCT || a.ndim() != 3 || order.shape() != &a.shape()[..1] {
        return Ok(None);
    }
    for indices in &mut inputs[places] {
        *indices = super::gather(indices, AxisSet::all(1), std::slice::from_ref(order))?;
    }
    Array::apply(primitive.clone(), &inputs.iter().collect::<Vec<_>>()).map(Some)
}

/// Each side of a gathered product as one stack of matrices, and the indices with one shape and dtype.
pub(crate) fn stacks_and_indices(
    [a, b]: [&Array; 2],
    [left, right]: [Option<&Array>; 2],
) -> Result<([Array; 2], Vec<Array>)> {
    let given_dtype =
        left.or(right).map(Array::dtype).filter(|dtype| dtype.is_integer() && dtype.size() >= 4);
    let prepare = |side: &Array, given: Option<&Array>| -> Result<(Array, Array)> {
        let (batch, matrix) = side.shape().split_at(side.ndim() - 2);
        let count = batch.iter().product();
        let all = || reshape_to(&iota(count, 0, given_dtype.unwrap_or(index_dtype(count)))?, batch);
        let indices = given.map_or_else(all, |given| admit(given, count))?;
        if count == 0 && indices.size() > 0 {
            return Err(unipool_ir::index_error(0, 0));
        }
        Ok((reshape_to(side, &[&[count], matrix].concat())?, indices))
    };
    let ((a, left), (b, right)) = (prepare(a, left)?, prepare(b, right)?);
    Ok(([a, b], broadcast_arrays(&common_indices(&[left, right])?)?))
}

/// For each pair `(start, end)` in the last axis of `segments`, `a[:, start..end] @ b[start..end]`.
pub fn segmented_mm(a: &Array, b: &Array, segments: &Array) -> Result<Array> {
    ensure!(a.ndim() == 2 && b.ndim() == 2, "[segmented_mm] Both arrays must be matrices.");
    ensure!(
        segments.shape().last() == Some(&2) && segments.dtype().is_integer(),
        "[segmented_mm] The segments must be pairs of integers, not {segments:?}."
    );
    let mut bounds = astype(segments, Dtype::U32)?;
    if clamps()? {
        crate::graph::Trace::note_fixed_shape();
        let wide = common_indices(std::slice::from_ref(segments))?.swap_remove(0);
        bounds = astype(super::minimum(super::maximum(wide, 0)?, a.shape()[1])?, Dtype::U32)?;
    } else if segments.dtype() != Dtype::U32 {
        // A pair that does not fit gets an end that is out of range, rather than wrap around.
        let is_lost = not_equal(astype(&bounds, Dtype::I64)?, astype(segments, Dtype::I64)?)?;
        bounds = select(any(&is_lost, -1, true)?, u32::MAX, bounds)?;
    }
    product(Routine::SegmentedMatmul { tf32: tf32() }, a, b, &[bounds])
}

/// The masks of [`block_masked_mm`], each with one element for a block of a matrix. A `bool` mask keeps
/// or zeroes the block, and any other scales it.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockMasks<'a> {
    /// For the product.
    pub output: Option<&'a Array>,
    /// For the left side.
    pub left: Option<&'a Array>,
    /// For the right side.
    pub right: Option<&'a Array>,
}

/// [`matmul`] with square blocks of `block_size`, 32 or 64, masked in its inputs and result.
pub fn block_masked_mm(a: &Array, b: &Array, block_size: usize, masks: BlockMasks) -> Result<Array> {
    ensure!(
        matches!(block_size, 32 | 64),
        "[block_masked_mm] The block size must be 32 or 64, not {block_size}."
    );
    let masked = |matrix: &Array, mask: Option<&Array>| {
        let Some(mask) = mask else { return Ok(matrix.clone()) };
        let (batch, sides) =
            (&mask.shape()[..mask.ndim().saturating_sub(2)], &matrix.shape()[matrix.ndim() - 2..]);
        let blocks = [sides[0].div_ceil(block_size), sides[1].div_ceil(block_size)];
        let mut mask = broadcast_to(mask, &[batch, &blocks].concat())?;
        for (axis, &length) in (batch.len()..).zip(sides) {
            mask = narrow(&repeat(&mask, block_size, Some(axis as isize))?, axis, 0, length)?;
        }
        if mask.dtype() == Dtype::Bool {
            select(mask, matrix, false)
        } else {
            multiply(astype(mask, matrix.dtype())?, matrix)
        }
    };
    as_matrices("block_masked_mm", a, b, |a, b| {
        masked(&matmul(&masked(a, masks.left)?, &masked(b, masks.right)?)?, masks.output)
    })
}
