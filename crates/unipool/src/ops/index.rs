//! NumPy's indexing, for reading and for writing.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use unipool_ir::{AxisSet, Dtype, MAX_RANK, ReduceOp, Result, Shape, Slice, Tuple, ensure, error};

use super::clamp::{admit, clamps};
use super::gather::leading_moved_to;
use super::{
    ScanOrder, astype, broadcast_shapes, broadcast_to, cumsum, expand_set, flatten, gather, index_dtype,
    inverse_order, nonzero, permute, reshape_to, scatter, select, squeeze_set, take_slice, update_slice,
};
use crate::graph::Trace;
use crate::{Array, Operand};

/// One item between NumPy's square brackets. Integers, ranges and arrays convert into it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Index {
    /// One entry of an axis, which goes away.
    At(isize),
    /// Python's `start:stop:step`.
    Slice {
        /// The first index; by default the end that the step leads away from.
        start: Option<isize>,
        /// The index to stop before; by default beyond the other end.
        stop: Option<isize>,
        /// The step, which is not zero.
        step: isize,
    },
    /// Integer indices for one axis, or a `bool` mask for as many as it has. Reading through a mask
    /// evaluates it.
    Array(Array),
    /// A new axis of length one.
    NewAxis,
    /// All axes that no other item names.
    Ellipsis,
}

macro_rules! conversions {
    ($($from:ty => |$value:pat_param| $index:expr;)*) => {$(
        impl From<$from> for Index {
            fn from($value: $from) -> Self {
                $index
            }
        }
    )*};
}

conversions! {
    isize => |index| Self::At(index);
    Array => |array| Self::Array(array);
    &Array => |array| Self::Array(array.clone());
    Range<isize> => |Range { start, end }| Self::Slice { start: Some(start), stop: Some(end), step: 1 };
    RangeFrom<isize> => |RangeFrom { start }| Self::Slice { start: Some(start), stop: None, step: 1 };
    RangeTo<isize> => |RangeTo { end }| Self::Slice { start: None, stop: Some(end), step: 1 };
    RangeFull => |_| Self::Slice { start: None, stop: None, step: 1 };
}

/// An indexing expression as a slice, then a gather, then a rearrangement.
struct Selection {
    slice: Slice,
    /// The axes that integers pick from, if there are no index arrays.
    dropped: AxisSet,
    /// The axes that arrays index, and those arrays with their common shape.
    gathered: AxisSet,
    indices: Vec<Array>,
    index_shape: Shape,
    /// The new axes, by their places among the axes that are neither dropped nor gathered.
    inserted: AxisSet,
    /// Where among those the axes of the indices go.
    index_place: usize,
}

impl Selection {
    fn new(a: &Array, items: &[Index]) -> Result<Self> {
        let items = expand_items(a, items)?;
        let has_arrays = items.iter().any(|item| matches!(item, Some(Index::Array(_))));
        let (dropped, gathered, indices, index_shape, inserted) = Default::default();
        let mut this = Self {
            slice: Slice::whole(a.shape()),
            dropped,
            gathered,
            indices,
            index_shape,
            inserted,
            index_place: 0,
        };
        let (mut axis, mut place) = (0, 0);
        // The indices' axes stay where they are if the items that make them are adjacent, else go first.
        let (mut runs, mut in_run) = (0, false);
        for item in items {
            let advanced = matches!(item, Some(Index::At(_) | Index::Array(_)));
            if advanced && !in_run {
                runs += 1;
                this.index_place = if runs == 1 { place } else { 0 };
            }
            in_run = advanced;
            match item {
                None | Some(Index::Ellipsis) => continue,
                Some(Index::NewAxis) => {
                    this.inserted = this.inserted.with(place);
                    place += 1;
                    ensure!(place <= MAX_RANK, "[index] An array has at most {MAX_RANK} axes.");
                    continue;
                }
                Some(Index::Slice { start, stop, step }) => {
                    cut(&mut this.slice, axis, start, stop, step)?;
                    place += 1;
                }
                Some(Index::At(index)) => {
                    let length = a.shape()[axis];
                    let at = entry(index, length)?;
                    if has_arrays {
                        this.push(axis, astype(at, index_dtype(length))?);
                    } else {
                        (this.slice.start[axis], this.slice.shape[axis], this.dropped) =
                            (at, 1, this.dropped.with(axis));
                    }
                }
                Some(Index::Array(indices)) => this.push(axis, admit(&indices, a.shape()[axis])?),
            }
            axis += 1;
        }
        this.index_shape = broadcast_shapes(this.indices.iter().map(Array::shape))?;
        Ok(this)
    }

    fn push(&mut self, axis: usize, indices: Array) {
        self.gathered = self.gathered.with(axis);
        self.indices.push(indices);
    }

    /// The order of axes that takes a gather's result, with its new axes, to the expression's.
    fn arrangement(&self, rank: usize) -> Vec<usize> {
        leading_moved_to(
            if self.indices.is_empty() { 0 } else { self.index_place },
            self.index_shape.len(),
            rank,
        )
        .collect()
    }

    fn inserted_after_indices(&self) -> AxisSet {
        self.inserted.iter().map(|place| place + self.index_shape.len()).collect()
    }

    /// `value` broadcast to the expression's shape, and then laid out as the slice or the gather is.
    fn align(&self, value: &Array) -> Result<Array> {
        let others =
            if self.indices.is_empty() { self.dropped } else { self.gathered }.remove(&self.slice.shape);
        let gathered = [&self.index_shape[..], &self.inserted.insert(&others, 1)].concat();
        let order = self.arrangement(gathered.len());
        let shape: Shape = order.iter().map(|&axis| gathered[axis]).collect();
        let surplus = value.shape().iter().take(value.ndim().saturating_sub(shape.len()));
        let value = squeeze_set(value, AxisSet::all(surplus.take_while(|&&length| length == 1).count()))?;
        let mismatch = |_| {
            error!(
                Value,
                "[index] A value of shape {} cannot be broadcast to {}.",
                Tuple(value.shape()),
                Tuple(&shape)
            )
        };
        let spread = permute(&broadcast_to(&value, &shape).map_err(mismatch)?, inverse_order(&order))?;
        expand_set(&squeeze_set(&spread, self.inserted_after_indices())?, self.dropped)
    }
}

#[inline]
fn cut(slice: &mut Slice, axis: usize, start: Option<isize>, stop: Option<isize>, step: isize) -> Result<()> {
    ensure!(step != 0, "[index] The step of a slice cannot be zero.");
    if (start, stop, step) == (None, None, 1) {
        return Ok(());
    }
    Trace::note_fixed_shape();
    let length = slice.shape[axis] as isize;
    let (first, last) = if step > 0 { (0, length) } else { (-1, length - 1) };
    let clamp = |bound: isize| if bound < 0 { bound + length } else { bound }.clamp(first, last);
    let (from, to) = if step > 0 { (first, last) } else { (last, first) };
    let (start, stop) = (start.map_or(from, clamp), stop.map_or(to, clamp));
    let count = (((stop - start) * step.signum()).max(0) as usize).div_ceil(step.unsigned_abs());
    (slice.start[axis], slice.step[axis], slice.shape[axis]) =
        (start.max(0) as usize, if count > 1 { step } else { 1 }, count);
    Ok(())
}

/// An indexing expression without arrays, which is a view.
struct Basic {
    slice: Slice,
    /// The axes that integers pick from.
    dropped: AxisSet,
    /// The new axes, by their places in the result.
    inserted: AxisSet,
}

impl Basic {
    /// `None` if there is an array among the items, or they do not fit the axes of `a`.
    #[inline]
    fn new(a: &Array, items: &[Index]) -> Result<Option<Self>> {
        let mut named = 0;
        let mut ellipses = 0;
        for item in items {
            match item {
                Index::Array(_) => return Ok(None),
                Index::At(_) | Index::Slice { .. } => named += 1,
                Index::Ellipsis => ellipses += 1,
                Index::NewAxis => {}
            }
        }
        if named > a.ndim() || ellipses > 1 {
            return Ok(None);
        }
        let mut this =
            Self { slice: Slice::whole(a.shape()), dropped: AxisSet::EMPTY, inserted: AxisSet::EMPTY };
        let mut axis = 0;
        for item in items {
            match *item {
                Index::Slice { start, stop, step } => {
                    cut(&mut this.slice, axis, start, stop, step)?;
                    axis += 1;
                }
                Index::At(index) => {
                    this.slice.start[axis] = entry(index, a.shape()[axis])?;
                    this.slice.shape[axis] = 1;
                    this.dropped = this.dropped.with(axis);
                    axis += 1;
                }
                Index::NewAxis => {
                    let place = axis + this.inserted.len() - this.dropped.len();
                    ensure!(place < MAX_RANK, "[index] An array has at most {MAX_RANK} axes.");
                    this.inserted = this.inserted.with(place);
                }
                Index::Ellipsis => axis += a.ndim() - named,
                Index::Array(_) => unreachable!("ruled out above"),
            }
        }
        Ok(Some(this))
    }

    fn is_slice(&self) -> bool {
        self.dropped.is_empty() && self.inserted.is_empty()
    }
}

/// The entry that `index` names on an axis of `length`.
fn entry(index: isize, length: usize) -> Result<usize> {
    Trace::note_fixed_shape();
    match super::resolve_axis("", index, length) {
        Ok(entry) => Ok(entry),
        Err(_) if length > 0 && clamps()? => Ok(if index < 0 { 0 } else { length - 1 }),
        Err(_) => Err(unipool_ir::index_error(index as i128, length)),
    }
}

/// The items with one for each axis of `a`: the ellipsis spelled out and masks turned into indices.
/// `None` marks where an ellipsis stood, since even an empty one separates index arrays.
fn expand_items(a: &Array, items: &[Index]) -> Result<Vec<Option<Index>>> {
    let consumed = |item: &Index| match item {
        Index::NewAxis | Index::Ellipsis => 0,
        Index::Array(mask) if mask.dtype() == Dtype::Bool => mask.ndim(),
        _ => 1,
    };
    let named: usize = items.iter().map(consumed).sum();
    ensure!(named <= a.ndim(), "[index] Too many indices: {named} for an array with {} axes.", a.ndim());
    let ellipses = items.iter().filter(|item| matches!(item, Index::Ellipsis)).count();
    ensure!(ellipses <= 1, "[index] An index can have only one ellipsis.");
    let (mut expanded, mut axis) = (Vec::with_capacity(a.ndim() + 1), 0);
    for item in items.iter().chain((ellipses == 0).then_some(&Index::Ellipsis)) {
        match item {
            Index::Ellipsis => {
                expanded.push(None);
                expanded.extend((named..a.ndim()).map(|_| Some(Index::from(..))));
                axis += a.ndim() - named;
            }
            Index::Array(mask) if mask.dtype() == Dtype::Bool => {
                check_mask(a, mask, axis)?;
                expanded.extend(nonzero(mask)?.into_iter().map(|indices| Some(indices.into())));
            }
            _ => expanded.push(Some(item.clone())),
        }
        axis += consumed(item);
    }
    Ok(expanded)
}

fn check_mask(a: &Array, mask: &Array, axis: usize) -> Result<()> {
    ensure!(
        a.shape()[axis..].starts_with(mask.shape()),
        "[index] A mask of shape {} does not match shape {} from axis {axis} on.",
        Tuple(mask.shape()),
        Tuple(a.shape())
    );
    Ok(())
}

fn sole_mask(items: &[Index]) -> Option<&Array> {
    match items {
        [Index::Array(mask)] if mask.dtype() == Dtype::Bool => Some(mask),
        _ => None,
    }
}

/// NumPy's `a[items]`.
///
/// ```
/// use unipool::{Array, ops};
///
/// let a = Array::from_slice(&[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// assert_eq!(ops::index(&a, &[(-1).into(), (1..).into()])?.to_vec::<i32>()?, [5, 6]);
/// assert_eq!(ops::index(&a, &[ops::greater(&a, 3)?.into()])?.to_vec::<i32>()?, [4, 5, 6]);
/// # Ok::<(), unipool::Error>(())
/// ```
pub fn index(a: &Array, items: &[Index]) -> Result<Array> {
    if let Some(basic) = Basic::new(a, items)? {
        return match basic.is_slice() {
            true => take_slice(a, basic.slice),
            false => expand_set(&squeeze_set(&take_slice(a, basic.slice)?, basic.dropped)?, basic.inserted),
        };
    }
    if let Some(mask) = sole_mask(items).filter(|mask| mask.ndim() == 0) {
        return index(&super::expand_dims(a, 0)?, &[super::expand_dims(mask, 0)?.into()]);
    }
    let selection = Selection::new(a, items)?;
    let part = take_slice(a, selection.slice.clone())?;
    let part = match &selection.indices[..] {
        [] => squeeze_set(&part, selection.dropped)?,
        indices => gather(&part, selection.gathered, indices)?,
    };
    let part = expand_set(&part, selection.inserted_after_indices())?;
    permute(&part, selection.arrangement(part.ndim()))
}

/// How [`update`] joins a value with the element that is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// Replaces it. Of several values for one place, the last stays.
    Set,
    /// Adds to it.
    Add,
    /// Subtracts from it.
    Subtract,
    /// Multiplies it.
    Multiply,
    /// Divides it.
    Divide,
    /// Keeps the greater.
    Maximum,
    /// Keeps the lesser.
    Minimum,
}

/// `a` after NumPy's `a[items] = value`. If nothing else holds `a`, its memory is updated in place.
pub fn assign(a: &Array, items: &[Index], value: impl Operand) -> Result<Array> {
    update(a, items, value, Update::Set)
}

/// `a` with `value` applied at `items`. A place that is named several times takes every update.
pub fn update(a: &Array, items: &[Index], value: impl Operand, how: Update) -> Result<Array> {
    let value = value.arg().cast(a.dtype())?;
    if how == Update::Set
        && let Some(basic) = Basic::new(a, items)?
        && basic.is_slice()
        && basic.slice.shape[..] == *value.shape()
        && basic.slice.shape[..] != *a.shape()
    {
        return update_slice(a, basic.slice, &value);
    }
    if let Some(mask) = sole_mask(items).filter(|_| how == Update::Set) {
        return assign_masked(a, mask, &value);
    }
    let selection = Selection::new(a, items)?;
    let (old, value) = (take_slice(a, selection.slice.clone())?, selection.align(&value)?);
    let scattered = |target: &Array, updates: &Array, combine| {
        scatter(target, selection.gathered, &selection.indices, updates, combine)
    };
    let new = match (how, selection.indices.is_empty()) {
        (Update::Set, true) => value,
        (Update::Add, true) => super::add(old, value)?,
        (Update::Subtract, true) => super::subtract(old, value)?,
        (Update::Multiply, true) => super::multiply(old, value)?,
        (Update::Divide, true) => quotient(&old, &value)?,
        (Update::Maximum, true) => super::maximum(old, value)?,
        (Update::Minimum, true) => super::minimum(old, value)?,
        (Update::Set, false) => scattered(&old, &value, None)?,
        (Update::Add, false) => scattered(&old, &value, Some(ReduceOp::Sum))?,
        (Update::Subtract, false) if a.dtype() == Dtype::Bool => {
            let flips = scattered(&super::zeros(old.shape(), Dtype::U8)?, &value, Some(ReduceOp::Sum))?;
            super::logical_xor(old, super::bitwise_and(flips, 1)?)?
        }
        (Update::Subtract, false) => scattered(&old, &super::negative(value)?, Some(ReduceOp::Sum))?,
        (Update::Multiply, false) => scattered(&old, &value, Some(ReduceOp::Prod))?,
        (Update::Divide, false) => {
            let divisors = |dtype| scattered(&super::ones(old.shape(), dtype)?, &value, Some(ReduceOp::Prod));
            if a.dtype().is_inexact() {
                quotient(&old, &divisors(a.dtype().widened())?)?
            } else {
                // A product that has wrapped around is far from its estimate, and beyond any dividend.
                let product = divisors(if a.dtype().is_signed() { Dtype::I64 } else { Dtype::U64 })?;
                let is_whole = super::isclose(&product, &divisors(Dtype::F32)?, 0.25, 0.0, false)?;
                select(is_whole, quotient(&old, &product)?, 0)?
            }
        }
        (Update::Maximum, false) => scattered(&old, &value, Some(ReduceOp::Max))?,
        (Update::Minimum, false) => scattered(&old, &value, Some(ReduceOp::Min))?,
    };
    let new = astype(new, a.dtype())?;
    if selection.slice.is_whole(a.shape()) { Ok(new) } else { update_slice(a, selection.slice, &new) }
}

/// `a / b`. Integers never pass through floats, and are rounded toward zero.
fn quotient(a: &Array, b: &Array) -> Result<Array> {
    if a.dtype().is_inexact() {
        return super::divide(a, b);
    }
    let (quotient, rest) = super::divmod(a, b)?;
    super::add(&quotient, super::logical_and(super::less(&quotient, 0)?, rest)?)
}

/// `a[mask] = value` without evaluating the mask: the value is one entry for all, or one for each.
fn assign_masked(a: &Array, mask: &Array, value: &Array) -> Result<Array> {
    check_mask(a, mask, 0)?;
    let entry = &a.shape()[mask.ndim()..];
    let spread_mask = expand_set(mask, (mask.ndim()..a.ndim()).collect())?;
    let listed = value.ndim() > entry.len();
    ensure!(
        value.ndim() <= entry.len() + 1,
        "[index] A value of shape {} has too many axes for the mask.",
        Tuple(value.shape())
    );
    let values = match listed.then(|| value.shape()[0]) {
        None => broadcast_to(value, entry)?,
        Some(1) => broadcast_to(&squeeze_set(value, AxisSet::all(1))?, entry)?,
        Some(0) => {
            ensure!(
                !super::any(mask, .., false)?.item::<bool>()?,
                "[index] The mask selects entries, but the value has none."
            );
            return Ok(a.clone());
        }
        Some(count) => {
            let flat = flatten(mask, 0, -1)?;
            let exclusive = ScanOrder { inclusive: false, ..ScanOrder::default() };
            let ranks =
                select(&flat, cumsum(&astype(&flat, index_dtype(flat.size()))?, None, exclusive)?, 0)?;
            // Never clamped: with too few values, the gather fails.
            gather(
                &broadcast_to(value, &[&[count], entry].concat())?,
                AxisSet::all(1),
                &[reshape_to(&ranks, mask.shape())?],
            )?
        }
    };
    select(spread_mask, values, a)
}
