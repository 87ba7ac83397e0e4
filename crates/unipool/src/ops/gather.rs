//! Reading and writing elements at computed indices.
//!
//! Negative indices count from the end. One that is out of range makes the result fail with an
//! [`ErrorKind::Index`](crate::ErrorKind::Index) error when it is evaluated, on every device. With
//! `UNIPOOL_INDEX_CHECK=clamp` it names the nearest entry instead.

use unipool_ir::{AxisSet, Dtype, Primitive, ReduceOp, Result, Routine, Tuple, ensure, error};

use super::clamp::{admit, clamps};
use super::matmul::reordered_product;
use super::{
    add, astype, equal, expand_set, flatten, index_dtype, iota, minimum, narrow, permute, reshape_to,
    resolve_axis, select, zeros_like,
};
use crate::deferred::Call;
use crate::graph::{Composition, Trace};
use crate::transforms::{CustomRules, custom_function};
use crate::{Array, Operand};

/// The indices in one dtype that kernels take, and that changes none of their values.
pub(super) fn common_indices(indices: &[Array]) -> Result<Vec<Array>> {
    for index in indices {
        ensure!(index.dtype().is_integer(), "[index] Indices must be integers, not {}.", index.dtype());
    }
    let first = indices.first().map_or(Dtype::I32, Array::dtype);
    let all = |test: &dyn Fn(Dtype) -> bool| indices.iter().all(|index| test(index.dtype()));
    let dtype = if first.size() >= 4 && all(&|dtype| dtype == first) {
        first
    } else if all(&|dtype| dtype.size() < 4 || dtype == Dtype::I32) {
        Dtype::I32
    } else {
        Dtype::I64
    };
    let convert = |index: &Array| match index.dtype() {
        // Saturated, since wrapping would make a huge index negative and so valid.
        Dtype::U64 if dtype != Dtype::U64 => astype(minimum(index, i64::MAX)?, dtype),
        _ => astype(index, dtype),
    };
    indices.iter().map(convert).collect()
}

/// Refuses what kernels are never given: an index into an empty axis.
fn check_nonempty(a: &Array, axes: AxisSet, indices: &[Array]) -> Result<()> {
    let asked = indices.iter().all(|index| index.size() > 0);
    match axes.iter().find(|&axis| asked && a.shape().get(axis) == Some(&0)) {
        Some(axis) => Err(error!(Axis, "[index] Every index is out of range for the empty axis {axis}.")),
        None => Ok(()),
    }
}

/// The result has the indices' broadcast shape, followed by the axes of `a` that are not indexed.
pub(crate) fn gather(a: &Array, axes: AxisSet, indices: &[Array]) -> Result<Array> {
    let indices = common_indices(indices)?;
    check_nonempty(a, axes, &indices)?;
    let inputs: Vec<&Array> = [a].into_iter().chain(&indices).collect();
    let gathered = Array::apply(Primitive::Routine(Routine::Gather(axes)), &inputs)?;
    if axes == AxisSet::all(1)
        && let Some(product) = reordered_product(a, &indices[0])?
    {
        return Ok(Array::unless_needed(std::slice::from_ref(a), &product, &gathered));
    }
    Ok(gathered)
}

/// `a` with `updates`, which broadcast to the shape of the same [`gather`], applied.
pub(crate) fn scatter(
    a: &Array,
    axes: AxisSet,
    indices: &[Array],
    updates: &Array,
    combine: Option<ReduceOp>,
) -> Result<Array> {
    let (indices, updates) = (common_indices(indices)?, astype(updates, a.dtype())?);
    check_nonempty(a, axes, &indices)?;
    let combine = match (combine, a.dtype()) {
        (Some(ReduceOp::Sum), Dtype::Bool) => Some(ReduceOp::Max),
        (Some(ReduceOp::Prod), Dtype::Bool) => Some(ReduceOp::Min),
        _ => combine,
    };
    let inputs: Vec<&Array> = [a, &updates].into_iter().chain(&indices).collect();
    let result = Array::apply(Primitive::Routine(Routine::Scatter { axes, combine }), &inputs)?;
    Ok(if indices.iter().any(|index| index.size() == 0) { a.clone() } else { result })
}

/// The order of axes that moves the first `count` of `rank` to `place`.
pub(super) fn leading_moved_to(place: usize, count: usize, rank: usize) -> impl Iterator<Item = usize> {
    (count..count + place).chain(0..count).chain(count + place..rank)
}

/// The entries of `axis`, or of the flattened array, at `indices`, whose axes take its place.
pub fn take(a: &Array, indices: &Array, axis: Option<isize>) -> Result<Array> {
    let Some(axis) = axis else { return take(&flatten(a, 0, -1)?, indices, Some(0)) };
    let axis = resolve_axis("take", axis, a.ndim())?;
    let taken = gather(a, AxisSet::EMPTY.with(axis), &[admit(indices, a.shape()[axis])?])?;
    permute(&taken, leading_moved_to(axis, indices.ndim(), taken.ndim()))
}

/// `a` broadcast against `indices`, and one index array for each axis that stays in place but for `axis`.
fn along_axis(op: &str, a: &Array, indices: &Array, axis: isize) -> Result<(Array, Vec<Array>)> {
    let (rank, axis) = (a.ndim(), resolve_axis(op, axis, a.ndim())?);
    ensure!(
        indices.ndim() == rank,
        "[{op}] Indices of shape {} do not have the {rank} axes of the array.",
        Tuple(indices.shape())
    );
    let only = AxisSet::EMPTY.with(axis);
    let mut shape =
        unipool_ir::broadcast_shapes(op, &only.collapse(a.shape()), &only.collapse(indices.shape()))?;
    shape[axis] = a.shape()[axis];
    let indices = common_indices(&[admit(indices, shape[axis])?])?.swap_remove(0);
    let index = |other: usize| {
        let dtype = if index_dtype(shape[other]) == Dtype::I32 { indices.dtype() } else { Dtype::I64 };
        if other == axis { Ok(indices.clone()) } else { iota(shape[other], rank - 1 - other, dtype) }
    };
    Ok((super::broadcast_to(a, &shape)?, (0..rank).map(index).collect::<Result<_>>()?))
}

/// From each line along `axis`, the elements that the matching line of `indices` names.
pub fn take_along_axis(a: &Array, indices: &Array, axis: Option<isize>) -> Result<Array> {
    if Trace::defers() {
        return Call::TakeAlongAxis { axis }.defer(&[Some(a), Some(indices)]);
    }
    let Some(axis) = axis else { return take_along_axis(&flatten(a, 0, -1)?, indices, Some(0)) };
    const OP: &str = "take_along_axis";
    let axis = resolve_axis(OP, axis, a.ndim())?;
    let pick = |a: &Array, indices: &Array| -> Result<_> {
        let (a, indices) = along_axis(OP, a, indices, axis as isize)?;
        // Axes of length one need no index, and a decoded token has two of them.
        let kept: AxisSet = (0..a.ndim()).filter(|&other| other == axis || a.shape()[other] != 1).collect();
        let needed: Vec<_> = kept.iter().map(|other| indices[other].clone()).collect();
        let picked = gather(&reshape_to(&a, &kept.select(a.shape()))?, AxisSet::all(kept.len()), &needed)?;
        Ok((a, indices, picked))
    };
    if !a.is_traced() {
        return Composition::TakeAlongAxis(axis)
            .record_one(&[a, indices], |inputs| Ok(pick(inputs[0], inputs[1])?.2));
    }
    let (a, indices, picked) = pick(a, indices)?;
    if picked.shape()[axis] != 1 || a.size() == 0 {
        return Ok(picked);
    }
    // With one element from each line, as a loss picks classes, the gradient is a comparison. That fuses with
    // what follows, where a scatter would take an array as large as `a`, and another for its bookkeeping.
    let rules = CustomRules::default().vjp(move |primals, cotangents, _| {
        let (length, later_axes) = (primals[0].shape()[axis], primals[0].ndim() - 1 - axis);
        let checked = take(&iota(length, 0, index_dtype(length))?, &primals[1], Some(0))?;
        let is_picked = equal(iota(length, later_axes, checked.dtype())?, checked)?;
        Ok(vec![select(is_picked, &cotangents[0], false)?, zeros_like(&primals[1])?])
    });
    custom_function(|_: &(Array, Array)| Ok(picked.clone()), rules)(&(a, indices[axis].clone()))
}

pub(crate) fn scatter_along_axis(
    a: &Array,
    indices: &Array,
    values: &Array,
    axis: isize,
    combine: Option<ReduceOp>,
) -> Result<Array> {
    let (a, indices) = along_axis("put_along_axis", a, indices, axis)?;
    scatter(&a, AxisSet::all(a.ndim()), &indices, values, combine)
}

/// `a` with `values` where [`take_along_axis`] would read. Of several for one place, the last stays.
pub fn put_along_axis(
    a: &Array,
    indices: &Array,
    values: impl Operand,
    axis: Option<isize>,
) -> Result<Array> {
    let values = astype(values, a.dtype())?;
    if Trace::defers() {
        return Call::PutAlongAxis { axis }.defer(&[Some(a), Some(indices), Some(&values)]);
    }
    match axis {
        Some(axis) => scatter_along_axis(a, indices, &values, axis, None),
        None => reshape_to(&scatter_along_axis(&flatten(a, 0, -1)?, indices, &values, 0, None)?, a.shape()),
    }
}

/// A box of `lengths` whose corner along `axes` is `starts`: the set of those axes, their
/// indices, and the order of axes that puts them first.
fn window(
    op: &str,
    a: &Array,
    starts: &Array,
    axes: &[isize],
    lengths: &[usize],
) -> Result<(AxisSet, Vec<Array>, Vec<usize>)> {
    let set = super::axes::resolve_set(op, Some(axes), a.ndim())?;
    ensure!(
        starts.ndim() <= 1 && starts.size() == axes.len() && starts.dtype().is_integer(),
        "[{op}] {} axes need as many integer start indices, not {starts:?}.",
        axes.len()
    );
    let fits =
        lengths.len() == a.ndim() && lengths.iter().zip(a.shape()).all(|(length, whole)| length <= whole);
    ensure!(fits, "[{op}] A slice of shape {} does not fit in shape {}.", Tuple(lengths), Tuple(a.shape()));
    let starts = common_indices(&[flatten(starts, 0, -1)?])?.swap_remove(0);
    let index = |(place, axis): (usize, usize)| {
        let given =
            axes.iter().position(|&named| resolve_axis(op, named, a.ndim()).ok() == Some(axis)).unwrap_or(0);
        let start = reshape_to(&narrow(&starts, 0, given, 1)?, &[])?;
        // Made absolute first, so that a window cannot wrap around the end.
        let start = super::select(super::less(&start, 0)?, add(&start, a.shape()[axis])?, &start)?;
        let start = match clamps()? {
            true => minimum(super::maximum(&start, 0)?, a.shape()[axis] - lengths[axis])?,
            false => select(super::less(&start, 0)?, a.shape()[axis], minimum(&start, a.shape()[axis])?)?,
        };
        add(start, iota(lengths[axis], axes.len() - 1 - place, starts.dtype())?)
    };
    let order = set.iter().chain((0..a.ndim()).filter(|&axis| !set.contains(axis))).collect();
    Ok((set, set.iter().enumerate().map(index).collect::<Result<_>>()?, order))
}

/// The part of `a` from index zero on that is `lengths` long, along all axes but `except`.
fn corner(a: &Array, except: AxisSet, lengths: &[usize]) -> unipool_ir::Slice {
    let length = |axis: usize| if except.contains(axis) { a.shape()[axis] } else { lengths[axis] };
    unipool_ir::Slice::whole(&(0..a.ndim()).map(length).collect::<Vec<_>>())
}

/// The box of `lengths` that begins at the computed `starts` along `axes`, and at zero along the rest.
pub fn slice(a: &Array, starts: &Array, axes: &[isize], lengths: &[usize]) -> Result<Array> {
    let (set, indices, order) = window("slice", a, starts, axes, lengths)?;
    let part = super::take_slice(a, corner(a, set, lengths))?;
    if set.is_empty() { Ok(part) } else { permute(&gather(&part, set, &indices)?, inverse_order(&order)) }
}

/// `a` with `update` where [`slice()`] would read.
pub fn slice_update(a: &Array, update: &Array, starts: &Array, axes: &[isize]) -> Result<Array> {
    if Trace::defers() {
        return Call::SliceUpdate { axes: axes.to_vec() }.defer(&[Some(a), Some(update), Some(starts)]);
    }
    let update =
        expand_set(&astype(update, a.dtype())?, AxisSet::all(a.ndim().saturating_sub(update.ndim())))?;
    let (set, indices, order) = window("slice_update", a, starts, axes, update.shape())?;
    let corner = corner(a, set, update.shape());
    let part = super::take_slice(a, corner.clone())?;
    let part =
        if set.is_empty() { update } else { scatter(&part, set, &indices, &permute(&update, order)?, None)? };
    if part.shape() == a.shape() { Ok(part) } else { super::update_slice(a, corner, &part) }
}

/// The order of axes that undoes `order`.
pub(crate) fn inverse_order(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
    inverse
}
