//! Sorting and selecting by rank. NaN ranks above everything, and `None` flattens the array first.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Dtype, Primitive, Result, Routine, Tuple, ensure};

use super::axes::resolve_set;
use super::compare::lack_common_integer;
use super::{
    Axes, add, any, astype, count, expand_set, flatten, greater, iota, isnan, less, max, multiply, narrow,
    permute, reshape_to, resolve_axis, scatter, select, squeeze, swapaxes,
};
use crate::Array;
use crate::deferred::Call;
use crate::graph::Trace;

/// Runs `work`, which looks at the last axis, on `axis` instead.
fn along(
    name: &str,
    a: &Array,
    axis: Option<isize>,
    work: impl FnOnce(&Array, usize) -> Result<Array>,
) -> Result<Array> {
    let Some(axis) = axis else { return along(name, &flatten(a, 0, -1)?, Some(0), work) };
    let length = a.shape()[resolve_axis(name, axis, a.ndim())?];
    swapaxes(&work(&swapaxes(a, axis, -1)?, length)?, axis, -1)
}

fn run(routine: Routine, inputs: &[&Array]) -> Result<Array> {
    Array::apply(Primitive::Routine(routine), inputs)
}

/// The elements in ascending order along `axis`.
pub fn sort(a: &Array, axis: Option<isize>) -> Result<Array> {
    along("sort", a, axis, |a, _| run(Routine::Sort { indices: false }, &[a]))
}

/// The `uint32` indices that sort `axis`. Equal elements keep their order.
pub fn argsort(a: &Array, axis: Option<isize>) -> Result<Array> {
    /// A shorter sort is one quick kernel.
    const LONG: usize = 4096;
    along("argsort", a, axis, |a, length| {
        // Sorting a permutation inverts it, which is how mixtures of experts unsort their tokens.
        if length > LONG && Trace::innermost().is_none() && sorted_by(a).is_some() {
            return scatter(a, AxisSet::all(1), std::slice::from_ref(a), &iota(length, 0, Dtype::U32)?, None);
        }
        run(Routine::Sort { indices: true }, &[a])
    })
}

/// The inputs of a vector that `routine` has yet to compute. Once it has bytes, a view may have written to them.
fn pending(a: &Array, routine: Routine) -> Option<SmallVec<[Array; 4]>> {
    (a.ndim() == 1 && a.0.primitive() == Some(&Primitive::Routine(routine)) && !a.is_scheduled())
        .then(|| a.inputs())
}

/// The vector that `order` is the [`argsort`] of.
fn sorted_by(order: &Array) -> Option<Array> {
    pending(order, Routine::Sort { indices: true })?.pop()
}

/// Whether `a` is known to ascend, as `v[argsort(v)]` does.
pub(crate) fn is_sorted(a: &Array) -> bool {
    let inputs = pending(a, Routine::Gather(AxisSet::all(1)));
    matches!(inputs.as_deref(), Some([values, order]) if sorted_by(order).is_some_and(|keys| keys.id() == values.id()))
}

fn partitioned(name: &str, a: &Array, kth: isize, axis: Option<isize>, indices: bool) -> Result<Array> {
    if Trace::defers() {
        return Call::Partition { kth, axis, indices }.defer(&[Some(a)]);
    }
    along(name, a, axis, |a, length| {
        let place = resolve_axis(name, kth, length);
        ensure!(place.is_ok(), "[{name}] There is no element {kth} in an axis of length {length}.");
        run(Routine::Partition { kth: place?, indices }, &[a])
    })
}

/// The elements with the `kth` in its sorted place, none greater before it and none less after it.
pub fn partition(a: &Array, kth: isize, axis: Option<isize>) -> Result<Array> {
    partitioned("partition", a, kth, axis, false)
}

/// The `uint32` indices that [`partition`] `axis`.
pub fn argpartition(a: &Array, kth: isize, axis: Option<isize>) -> Result<Array> {
    partitioned("argpartition", a, kth, axis, true)
}

/// The `k` greatest elements along `axis`, in any order.
pub fn topk(a: &Array, k: usize, axis: Option<isize>) -> Result<Array> {
    if Trace::defers() {
        return Call::Topk { k, axis }.defer(&[Some(a)]);
    }
    along("topk", a, axis, |a, length| {
        ensure!(k <= length, "[topk] An axis of length {length} has no {k} elements.");
        let ranked = if k == 0 || k == length { a.clone() } else { partition(a, -(k as isize), Some(-1))? };
        narrow(&ranked, a.ndim() - 1, length - k, k)
    })
}

/// The middle element over `axes`, or the mean of the two middle ones; NaN if there is one.
pub fn median(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    let axes = resolve_set("median", axes.listed(), a.ndim())?;
    let (length, dtype) = (count(a, axes), a.dtype().inexact());
    ensure!(length > 0, "[median] An empty axis of shape {} has no median.", Tuple(a.shape()));
    let mut shape = axes.remove(a.shape());
    let last = shape.len();
    shape.push(length);
    let rows = reshape_to(
        &permute(a, (0..a.ndim()).filter(|&axis| !axes.contains(axis)).chain(axes.iter()))?,
        &shape,
    )?;
    let ranked = partition(&rows, (length / 2) as isize, Some(-1))?;
    let mut middle = astype(squeeze(&narrow(&ranked, last, length / 2, 1)?, -1)?, dtype.widened())?;
    if length.is_multiple_of(2) {
        let below = astype(max(&narrow(&ranked, last, 0, length / 2)?, -1, false)?, dtype.widened())?;
        middle = add(multiply(below, 0.5)?, multiply(middle, 0.5)?)?;
    }
    if a.dtype().is_inexact() {
        middle = select(any(&isnan(&rows)?, -1, false)?, f64::NAN, middle)?;
    }
    expand_set(&astype(middle, dtype)?, if keepdims { axes } else { AxisSet::EMPTY })
}

/// For each of the `values`, the `uint32` place in the ascending vector `sorted` at which to insert it:
/// before its equals, or with `right` after them.
pub fn searchsorted(sorted: &Array, values: &Array, right: bool) -> Result<Array> {
    ensure!(
        sorted.ndim() == 1,
        "[searchsorted] The sequence must have one axis, not shape {}.",
        Tuple(sorted.shape())
    );
    if sorted.size() == 0 {
        return super::zeros(values.shape(), Dtype::U32);
    }
    if lack_common_integer(sorted, values) {
        // A value that the sequence's kind of integer cannot hold is beyond one of its ends.
        Trace::note_fixed_shape();
        let (dtype, is_beyond, end) = match sorted.dtype() {
            Dtype::U64 => (Dtype::U64, less(values, 0)?, 0),
            _ => (Dtype::I64, greater(values, i64::MAX)?, sorted.size()),
        };
        return select(is_beyond, end, searchsorted(sorted, &astype(values, dtype)?, right)?);
    }
    let dtype = sorted.dtype().promote(values.dtype());
    let inputs = [&astype(sorted, dtype)?, &flatten(&astype(values, dtype)?, 0, -1)?];
    reshape_to(&run(Routine::SearchSorted { right }, &inputs)?, values.shape())
}
