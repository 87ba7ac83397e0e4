//! Joining, splitting, repeating and padding.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Primitive, Result, Shape, Slice, Spec, Tuple, ensure, error};

use super::{
    add, astype, broadcast_to, clip, expand_dims, expand_set, flatten, full, index_dtype, iota, minimum,
    narrow, remainder, reshape_to, resolve_axis, squeeze_set, subtract, take,
};
use crate::graph::{Trace, check_rounds};
use crate::{Array, Operand};

/// The most parts that an array is split into: each is a node, so this bounds the memory for them.
const MAX_PARTS: usize = 1 << 24;

/// Joins arrays along an axis that they have.
pub fn concatenate(arrays: &[Array], axis: isize) -> Result<Array> {
    let dtype = arrays.iter().map(Array::dtype).reduce(unipool_ir::Dtype::promote);
    let dtype = dtype.ok_or_else(|| error!(Value, "[concatenate] At least one array is needed."))?;
    let axis = resolve_axis("concatenate", axis, arrays[0].ndim())?;
    if arrays.iter().any(|array| array.dtype() != dtype) {
        let promoted = arrays.iter().map(|array| astype(array, dtype)).collect::<Result<Vec<_>>>()?;
        return concatenate(&promoted, axis as isize);
    }
    match arrays {
        [only] => Ok(only.clone()),
        _ => Array::apply(Primitive::Concatenate(axis), &arrays.iter().collect::<SmallVec<[_; 4]>>()),
    }
}

/// Joins arrays of one shape along a new axis.
pub fn stack(arrays: &[Array], axis: isize) -> Result<Array> {
    let first = arrays.first().ok_or_else(|| error!(Value, "[stack] At least one array is needed."))?;
    resolve_axis("stack", axis, first.ndim() + 1)?;
    let expand = |array: &Array| {
        ensure!(
            array.shape() == first.shape(),
            "[stack] Shapes {} and {} differ.",
            Tuple(first.shape()),
            Tuple(array.shape())
        );
        expand_dims(array, axis)
    };
    concatenate(&arrays.iter().map(expand).collect::<Result<Vec<_>>>()?, axis)
}

/// Cuts `axis` into `parts` of equal length.
pub fn split(a: &Array, parts: usize, axis: isize) -> Result<Vec<Array>> {
    let axis = resolve_axis("split", axis, a.ndim())?;
    let length = a.shape()[axis];
    ensure!(
        (1..=MAX_PARTS).contains(&parts) && length.is_multiple_of(parts),
        "[split] Axis {axis} of shape {} cannot be cut into {parts} equal parts.",
        Tuple(a.shape())
    );
    (0..parts).map(|part| narrow(a, axis, part * (length / parts), length / parts)).collect()
}

/// Cuts `axis` before each of the `indices`, which behave as the bounds of Python's slices do.
pub fn split_at(a: &Array, indices: &[isize], axis: isize) -> Result<Vec<Array>> {
    let axis = resolve_axis("split", axis, a.ndim())?;
    let length = a.shape()[axis];
    let clamp = |&index: &isize| {
        if index < 0 { length.saturating_add_signed(index) } else { length.min(index as usize) }
    };
    let cuts: Vec<usize> = [0].into_iter().chain(indices.iter().map(clamp)).chain([length]).collect();
    cuts.windows(2).map(|cut| narrow(a, axis, cut[0], cut[1].saturating_sub(cut[0]))).collect()
}

/// The inverse of [`stack`].
pub fn unstack(a: &Array, axis: isize) -> Result<Vec<Array>> {
    let resolved = resolve_axis("unstack", axis, a.ndim())?;
    let parts = if a.shape()[resolved] == 0 { Vec::new() } else { split(a, a.shape()[resolved], axis)? };
    parts.iter().map(|part| squeeze_set(part, AxisSet::EMPTY.with(resolved))).collect()
}

/// Makes `axis` `count` times as long, with the copies of each element either side by side or apart.
fn stretch(a: &Array, axis: usize, count: usize, side_by_side: bool) -> Result<Array> {
    if count == 1 {
        return Ok(a.clone());
    }
    let new_axis = AxisSet::EMPTY.with(axis + usize::from(side_by_side));
    let spread = broadcast_to(&expand_set(a, new_axis)?, &new_axis.insert(a.shape(), count))?;
    flatten(&spread, axis as isize, axis as isize + 1)
}

/// Repeats each element `count` times along `axis`, or in the flattened array.
pub fn repeat(a: &Array, count: usize, axis: Option<isize>) -> Result<Array> {
    match axis {
        Some(axis) => stretch(a, resolve_axis("repeat", axis, a.ndim())?, count, true),
        None => stretch(&flatten(a, 0, -1)?, 0, count, true),
    }
}

/// Repeats the whole array, `counts` times along its last axes.
pub fn tile(a: &Array, counts: &[usize]) -> Result<Array> {
    Spec::new(counts, a.dtype()).validate("tile")?;
    let a = expand_set(a, AxisSet::all(counts.len().saturating_sub(a.ndim())))?;
    let first = a.ndim() - counts.len();
    counts.iter().enumerate().rev().try_fold(a, |a, (place, &count)| stretch(&a, first + place, count, false))
}

/// Moves elements `shift` places along `axis`, or through the flattened array; those that leave at one
/// end enter at the other.
pub fn roll(a: &Array, shift: isize, axis: Option<isize>) -> Result<Array> {
    let Some(given) = axis else { return reshape_to(&roll(&flatten(a, 0, -1)?, shift, Some(0))?, a.shape()) };
    let axis = resolve_axis("roll", given, a.ndim())?;
    let length = a.shape()[axis];
    Trace::note_fixed_shape();
    match shift.checked_rem_euclid(length as isize).unwrap_or(0) as usize {
        0 => Ok(a.clone()),
        moved => concatenate(
            &[narrow(a, axis, length - moved, moved)?, narrow(a, axis, 0, length - moved)?],
            given,
        ),
    }
}

pub(crate) fn update_slice(a: &Array, slice: Slice, update: &Array) -> Result<Array> {
    Array::apply(Primitive::SliceUpdate(slice), &[a, update])
}

fn padded_shape(a: &Array, widths: &[(usize, usize)]) -> Result<Shape> {
    ensure!(
        widths.len() == a.ndim(),
        "[pad] Shape {} needs {} pairs of widths, not {}.",
        Tuple(a.shape()),
        a.ndim(),
        widths.len()
    );
    let padded = |(length, (before, after)): (&usize, &(usize, usize))| {
        length.saturating_add(*before).saturating_add(*after)
    };
    let spec = Spec { shape: a.shape().iter().zip(widths).map(padded).collect(), dtype: a.dtype() };
    spec.validate("pad").map(|()| spec.shape)
}

/// Surrounds `a` with `value`. `widths` has the number of elements before and after, for each axis.
pub fn pad(a: &Array, widths: &[(usize, usize)], value: impl Operand) -> Result<Array> {
    let shape = padded_shape(a, widths)?;
    let inside = Slice { start: widths.iter().map(|width| width.0).collect(), ..Slice::whole(a.shape()) };
    if shape[..] == *a.shape() {
        Ok(a.clone())
    } else {
        update_slice(&full(&shape, value, a.dtype())?, inside, a)
    }
}

/// Where [`pad_from`] takes the new elements from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// The nearest element: `a a | a b c | c c`.
    Edge,
    /// A mirror on the outermost element: `c b | a b c | b a`.
    Reflect,
    /// A mirror beyond the outermost element: `b a | a b c | c b`.
    Symmetric,
}

/// Surrounds `a` with its own elements; see [`pad`].
pub fn pad_from(a: &Array, widths: &[(usize, usize)], mode: PadMode) -> Result<Array> {
    let shape = padded_shape(a, widths)?;
    (0..a.ndim()).filter(|&axis| shape[axis] != a.shape()[axis]).try_fold(a.clone(), |padded, axis| {
        let length = a.shape()[axis];
        ensure!(length > 0, "[pad] The empty axis {axis} has no elements to pad with.");
        let places = subtract(iota(shape[axis], 0, index_dtype(2 * shape[axis]))?, widths[axis].0)?;
        let mirrored = |period: usize, overlap: i32| {
            let phase = remainder(&places, period.max(1))?;
            minimum(&phase, add(subtract(period, &phase)?, overlap)?)
        };
        let sources = match mode {
            PadMode::Edge => clip(&places, Some(0.arg()), Some((length - 1).arg()))?,
            PadMode::Reflect => mirrored(2 * length - 2, 0)?,
            PadMode::Symmetric => mirrored(2 * length, -1)?,
        };
        take(&padded, &sources, Some(axis as isize))
    })
}

/// The differences between neighbours along `axis`, taken `order` times.
pub fn diff(a: &Array, order: usize, axis: isize) -> Result<Array> {
    let axis = resolve_axis("diff", axis, a.ndim())?;
    if order >= a.shape()[axis] {
        return narrow(a, axis, 0, 0);
    }
    check_rounds("diff", order, "rounds")?;
    (0..order).try_fold(a.clone(), |a, _| {
        let length = a.shape()[axis] - 1;
        subtract(narrow(&a, axis, 1, length)?, narrow(&a, axis, 0, length)?)
    })
}
