//! Operations that rearrange an array without moving its bytes.

use smallvec::SmallVec;
use unipool_ir::{
    AxisSet, Dtype, Layout, MAX_RANK, Primitive, Result, Shape, Slice, Spec, Tuple, View, ensure, error,
    small_copy, small_from_fn,
};
use unipool_runtime::Tensor;

use super::axes::resolve_set;
use super::{Axes, resolve_axis};
use crate::Array;
use crate::deferred::Call;
use crate::graph::Trace;

#[inline]
pub(crate) fn view_as(a: &Array, view: View) -> Result<Array> {
    Array::apply(Primitive::View(view), &[a])
}

pub(crate) fn reshape_to(a: &Array, shape: &[usize]) -> Result<Array> {
    Trace::note_fixed_shape();
    if a.shape() == shape { Ok(a.clone()) } else { view_as(a, View::Reshape(small_copy(shape))) }
}

pub(crate) fn permute(a: &Array, order: impl IntoIterator<Item = usize>) -> Result<Array> {
    reorder(a, order.into_iter().collect())
}

fn reorder(a: &Array, order: Shape) -> Result<Array> {
    if order.iter().copied().eq(0..a.ndim()) {
        return Ok(a.clone());
    }
    if order.len() != a.ndim() || order.iter().copied().collect::<AxisSet>() != AxisSet::all(a.ndim()) {
        return view_as(a, View::Transpose(order));
    }
    if !a.is_traced() {
        // Layers transpose their weights at every call, which need not cost the planner a step.
        let transposed = |tensor: &Tensor| {
            let Layout { shape, strides, offset } = &tensor.layout;
            tensor.with_layout(Layout {
                shape: picked(shape, &order),
                strides: picked(strides, &order),
                offset: *offset,
            })
        };
        if let Some(view) = a.scheduled_view(transposed) {
            return Ok(view);
        }
        // Nor need undoing a transposition, as callers of attention do.
        if let Some(Primitive::View(View::Transpose(first))) = a.0.primitive()
            && order.iter().map(|&axis| first[axis]).eq(0..a.ndim())
            && let Some(source) = a.inputs().pop()
            && source.alias_set() == a.alias_set()
        {
            return Ok(source);
        }
    }
    let spec = Spec { shape: picked(a.shape(), &order), dtype: a.dtype() };
    Array::inferred(Primitive::View(View::Transpose(order)), spec, &[a])
}

#[inline(always)]
fn picked<T: Copy + Default>(items: &[T], order: &[usize]) -> SmallVec<[T; 4]> {
    small_from_fn(order.len(), |axis| items[order[axis]])
}

pub(crate) fn squeeze_set(a: &Array, axes: AxisSet) -> Result<Array> {
    if axes.is_empty() { Ok(a.clone()) } else { view_as(a, View::Squeeze(axes)) }
}

pub(crate) fn expand_set(a: &Array, axes: AxisSet) -> Result<Array> {
    let rank = a.ndim() + axes.len();
    ensure!(rank <= MAX_RANK, "[expand_dims] An array has at most {MAX_RANK} axes, not {rank}.");
    if axes.is_empty() { Ok(a.clone()) } else { view_as(a, View::ExpandDims(axes)) }
}

#[inline]
pub(crate) fn take_slice(a: &Array, slice: Slice) -> Result<Array> {
    if slice.is_whole(a.shape()) { Ok(a.clone()) } else { view_as(a, View::Slice(slice)) }
}

/// `length` elements of `axis`, from `start` on.
pub(crate) fn narrow(a: &Array, axis: usize, start: usize, length: usize) -> Result<Array> {
    Trace::note_fixed_shape();
    let mut slice = Slice::whole(a.shape());
    (slice.start[axis], slice.shape[axis]) = (start, length);
    take_slice(a, slice)
}

/// `lengths`, with a -1 replaced by what makes `size` elements.
#[inline]
fn complete(op: &str, lengths: &[isize], size: usize) -> Result<Shape> {
    let unknown = lengths.iter().filter(|&&length| length < 0).count();
    let known = lengths.iter().filter_map(|&n| usize::try_from(n).ok()).fold(1usize, usize::saturating_mul);
    ensure!(
        unknown <= 1 && lengths.iter().all(|&length| length >= -1),
        "[{op}] Only one length of shape {} may be negative, and only -1.",
        Tuple(lengths)
    );
    ensure!(
        unknown == 0 || known > 0,
        "[{op}] The -1 in the empty shape {} could be anything.",
        Tuple(lengths)
    );
    let shape =
        small_from_fn(lengths.len(), |axis| usize::try_from(lengths[axis]).unwrap_or_else(|_| size / known));
    let fits = if unknown == 0 { known == size } else { size.is_multiple_of(known) };
    ensure!(fits, "[{op}] An array of size {size} does not fit shape {}.", Tuple(lengths));
    Ok(shape)
}

/// The elements in row-major order under a new shape, in which one length may be -1.
pub fn reshape(a: &Array, shape: &[isize]) -> Result<Array> {
    let spec = Spec { shape: complete("reshape", shape, a.size())?, dtype: a.dtype() };
    spec.validate("reshape")?;
    Array::inferred(Primitive::View(View::Reshape(small_copy(&spec.shape))), spec, &[a])
}

/// Merges the axes from `start` to `end` inclusive; both are clamped to the array.
pub fn flatten(a: &Array, start: isize, end: isize) -> Result<Array> {
    let rank = a.ndim() as isize;
    if rank == 0 {
        return view_as(a, View::Flatten(0, 0));
    }
    let [first, last] = [start, end].map(|axis| if axis < 0 { axis + rank } else { axis });
    let (first, last) = (first.max(0), last.min(rank - 1));
    ensure!(first <= last, "[flatten] Axes {start} to {end} are no range of the {rank} axes.");
    if first == last { Ok(a.clone()) } else { view_as(a, View::Flatten(first as usize, last as usize + 1)) }
}

/// Splits `axis` into several, one of whose lengths may be -1.
pub fn unflatten(a: &Array, axis: isize, lengths: &[isize]) -> Result<Array> {
    if Trace::defers() {
        return Call::Unflatten { axis, lengths: lengths.to_vec() }.defer(&[Some(a)]);
    }
    ensure!(!lengths.is_empty(), "[unflatten] At least one length is needed.");
    let axis = resolve_axis("unflatten", axis, a.ndim())?;
    let parts = complete("unflatten", lengths, a.shape()[axis])?;
    reshape_to(a, &[&a.shape()[..axis], &parts, &a.shape()[axis + 1..]].concat())
}

/// Removes axes of length one: those named, or with `..` all there are.
pub fn squeeze(a: &Array, axes: impl Axes) -> Result<Array> {
    match axes.listed() {
        None => reshape_to(a, &a.shape().iter().copied().filter(|&length| length != 1).collect::<Shape>()),
        listed => squeeze_set(a, resolve_set("squeeze", listed, a.ndim())?),
    }
}

/// Inserts axes of length one, named by their places in the result.
pub fn expand_dims(a: &Array, axes: impl Axes) -> Result<Array> {
    let axes = axes.listed().ok_or_else(|| error!(Value, "[expand_dims] The new axes must be named."))?;
    let rank = a.ndim() + axes.len();
    ensure!(rank <= MAX_RANK, "[expand_dims] An array has at most {MAX_RANK} axes, not {rank}.");
    expand_set(a, resolve_set("expand_dims", Some(axes), rank)?)
}

/// Puts the axes in the listed order, or with `..` reverses them.
pub fn transpose(a: &Array, axes: impl Axes) -> Result<Array> {
    let rank = a.ndim();
    let Some(axes) = axes.listed() else { return reorder(a, small_from_fn(rank, |axis| rank - 1 - axis)) };
    let mut order = Shape::new();
    for &axis in axes {
        order.push(resolve_axis("transpose", axis, rank)?);
    }
    reorder(a, order)
}

/// Exchanges two axes.
pub fn swapaxes(a: &Array, first: isize, second: isize) -> Result<Array> {
    let mut order = small_from_fn(a.ndim(), |axis| axis);
    order.swap(resolve_axis("swapaxes", first, a.ndim())?, resolve_axis("swapaxes", second, a.ndim())?);
    reorder(a, order)
}

/// Moves one axis, keeping the order of the others.
pub fn moveaxis(a: &Array, source: isize, destination: isize) -> Result<Array> {
    let mut order = small_from_fn(a.ndim(), |axis| axis);
    let moved = order.remove(resolve_axis("moveaxis", source, a.ndim())?);
    order.insert(resolve_axis("moveaxis", destination, a.ndim())?, moved);
    reorder(a, order)
}

/// Exchanges the last two axes.
pub fn matrix_transpose(a: &Array) -> Result<Array> {
    ensure!(a.ndim() >= 2, "[matrix_transpose] Shape {} has fewer than two axes.", Tuple(a.shape()));
    swapaxes(a, -2, -1)
}

/// Repeats `a` to fill `shape`, without copying.
pub fn broadcast_to(a: &Array, shape: &[usize]) -> Result<Array> {
    Trace::note_fixed_shape();
    if a.shape() == shape { Ok(a.clone()) } else { view_as(a, View::Broadcast(small_copy(shape))) }
}

/// The shape that all of `shapes` broadcast to.
pub fn broadcast_shapes<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Shape> {
    shapes
        .into_iter()
        .try_fold(Shape::new(), |all, shape| unipool_ir::broadcast_shapes("broadcast_shapes", &all, shape))
}

/// The arrays, each broadcast to their common shape.
pub fn broadcast_arrays(arrays: &[Array]) -> Result<Vec<Array>> {
    if Trace::defers() {
        return Call::BroadcastArrays.defer_many(&Vec::from_iter(arrays.iter().map(Some)));
    }
    let shape = broadcast_shapes(arrays.iter().map(Array::shape))?;
    arrays.iter().map(|array| broadcast_to(array, &shape)).collect()
}

/// `a` with at least one axis.
pub fn atleast_1d(a: &Array) -> Result<Array> {
    expand_set(a, (a.ndim()..1).collect())
}

/// `a` with at least two axes, the new ones in front.
pub fn atleast_2d(a: &Array) -> Result<Array> {
    expand_set(a, AxisSet::all(2usize.saturating_sub(a.ndim())))
}

/// `a` with at least three axes: a vector becomes `[1, N, 1]` and a matrix `[M, N, 1]`.
pub fn atleast_3d(a: &Array) -> Result<Array> {
    if a.ndim() >= 3 { Ok(a.clone()) } else { expand_dims(&atleast_2d(a)?, -1) }
}

/// Any layout over the elements of `a` in row-major order; `strides` default to contiguous. One that
/// reaches outside the array is refused.
pub fn as_strided(a: &Array, shape: &[usize], strides: Option<&[isize]>, offset: usize) -> Result<Array> {
    Spec::new(shape, a.dtype()).validate("as_strided")?;
    Trace::note_fixed_shape();
    let strides = strides.map_or_else(|| Layout::contiguous(shape).strides, Into::into);
    view_as(a, View::Strided { shape: small_copy(shape), strides, offset })
}

/// The same bytes as `dtype`. If its size differs, the last axis grows or shrinks.
pub fn view(a: &Array, dtype: Dtype) -> Result<Array> {
    if dtype == a.dtype() { Ok(a.clone()) } else { view_as(a, View::Bitcast(dtype)) }
}

/// `a`, stored in row-major order or, if allowed and already so, in column-major order.
pub fn contiguous(a: &Array, allow_column_major: bool) -> Result<Array> {
    Array::apply(Primitive::Contiguous { allow_column_major }, &[a])
}

/// Reverses the order of the elements along `axes`.
pub fn flip(a: &Array, axes: impl Axes) -> Result<Array> {
    let mut slice = Slice::whole(a.shape());
    for axis in resolve_set("flip", axes.listed(), a.ndim())?.iter() {
        (slice.start[axis], slice.step[axis]) = (a.shape()[axis].saturating_sub(1), -1);
    }
    take_slice(a, slice)
}

/// The diagonal that lies `offset` above the main one of two axes, as a new last axis in their place.
pub fn diagonal(a: &Array, offset: isize, row_axis: isize, column_axis: isize) -> Result<Array> {
    ensure!(a.ndim() >= 2, "[diagonal] Shape {} has fewer than two axes.", Tuple(a.shape()));
    let both = resolve_set("diagonal", Some(&[row_axis, column_axis]), a.ndim())?;
    let row = resolve_axis("diagonal", row_axis, a.ndim())?;
    let column = resolve_axis("diagonal", column_axis, a.ndim())?;
    let (skipped, other) = if offset < 0 { (row, column) } else { (column, row) };
    let length = a.shape()[skipped].saturating_sub(offset.unsigned_abs()).min(a.shape()[other]);
    let whole = Layout::contiguous(a.shape()).strides;
    let (mut shape, mut strides) = (both.remove(a.shape()), both.remove(&whole));
    shape.push(length);
    strides.push(whole[row] + whole[column]);
    let start = if length == 0 { 0 } else { offset.unsigned_abs() * whole[skipped] as usize };
    as_strided(a, &shape, Some(&strides), start)
}

/// `a`, which gradients treat as a constant.
pub fn stop_gradient(a: &Array) -> Result<Array> {
    if a.is_traced() || Trace::innermost().is_some() { view_as(a, View::StopGradient) } else { Ok(a.clone()) }
}

/// The `inputs`, such that evaluating any of them first evaluates the `dependencies`. It only orders the work:
/// the failure of a dependency stays with that array.
pub fn depends(inputs: &[Array], dependencies: &[Array]) -> Result<Vec<Array>> {
    let after = |input: &Array, dependencies: &[Array]| {
        Array::apply(Primitive::Depends, &[input].into_iter().chain(dependencies).collect::<Vec<_>>())
    };
    // Through one node, so that the edges are not the product of the two counts.
    let joined = match dependencies {
        [first, rest @ ..] if inputs.len().min(rest.len()) > 4 => &[after(first, rest)?],
        _ => dependencies,
    };
    inputs.iter().map(|input| after(input, joined)).collect()
}
