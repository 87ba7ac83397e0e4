//! Applies updates to the slices of a target that indices pick.
//!
//! Each thread owns a part of the target and goes through all the updates in order, so that results
//! are those of one thread, with no atomics.

use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Dtype, ReduceOp, Result};
use unipool_runtime::{Launch, Scratch};

use super::{CHUNK, Indices, resolve};
use crate::loops;
use crate::math::number::{Number, with_number, with_ring, with_size};
use crate::memory::{Address, Axes, convert, convert_operand, prefetch};
use crate::simd::vectorized;
use crate::threads::{share, share_ranges, team_size};

/// Updates to apply at some offsets: `length` elements each, with the given steps between them.
struct Batch<'a> {
    target: Address,
    target_step: isize,
    updates: Address,
    update_step: isize,
    length: usize,
    /// The offsets of each slice in the target and in the updates.
    places: &'a [(isize, isize)],
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn scatter(
    axes: AxisSet,
    combine: Option<ReduceOp>,
    launch: Launch<'_>,
    scratch: &dyn Scratch,
) -> Result<()> {
    let (updates, target) = (&launch.inputs[0], &launch.outputs[0]);
    let (layout, update_layout) = (&target.layout, &updates.layout);
    let rank = launch.inputs[1].layout.shape.len();
    let indices: SmallVec<[Indices; 2]> = (launch.inputs[1..].iter().zip(axes.iter()))
        .map(|(operand, axis)| Indices::new(operand, layout.shape[axis], layout.strides[axis]))
        .collect();
    let slice =
        Axes::new(layout.axes().enumerate().filter(|&(axis, _)| !axes.contains(axis)).map(|(_, a)| a));
    let (slices, update_slice) =
        (Axes::of(update_layout, 0..rank), Axes::of(update_layout, rank..update_layout.shape.len()));
    let (count, length) = (slices.size(), slice.size());
    let (mut to, mut from, mut dtype) = (Address::of(target), Address::of(updates), target.dtype);
    if let Some(op) = combine.filter(|_| dtype.is_half()) {
        // SAFETY: the target is dense in some order of its axes, so it can be converted as one run.
        unsafe {
            if length >= 32
                && [&slice, &update_slice].iter().all(|axes| (axes.run, axes.stride) == (length, 1))
            {
                return combine_half_slices(op, launch, &indices, &slices, length);
            }
            (to, dtype) = (Address::lent(scratch, layout.size(), size_of::<f32>())?, Dtype::F32);
            convert(Address::of(target), target.dtype, to, dtype, layout.size())?;
            from = convert_operand(updates, dtype, scratch)?;
        }
    }
    let (size, widened) = (dtype.size(), dtype != target.dtype);
    let apply = applier(combine, dtype);

    // Long slices are cut among the threads; otherwise each takes the slices that start in its range.
    let cycles = count.saturating_mul(length.div_ceil(4) + 4);
    let team = team_size(cycles);
    let by_columns = length * size >= 1024 * team;
    let reach: usize =
        axes.iter().map(|axis| (layout.shape[axis] - 1) * layout.strides[axis].unsigned_abs()).sum();
    let team = if by_columns || length >= 16 || reach * size >= 1 << 20 { team } else { 1 };
    let part = |total: usize, member: usize| total * member / team..total * (member + 1) / team;
    share(team, cycles, &|members| {
        let (mut offsets, mut places) = ([0; CHUNK], [(0, 0); CHUNK]);
        for member in members {
            let (columns, owned): (Range<usize>, _) = if by_columns {
                (part(length, member), 0..reach + 1)
            } else {
                (0..length, part(reach + 1, member))
            };
            for first in (0..count).step_by(CHUNK) {
                let offsets = &mut offsets[..CHUNK.min(count - first)];
                // SAFETY: these positions are within the indices.
                unsafe { resolve(&indices, first, offsets)? };
                let mut kept = 0;
                for run in slices.runs(first..first + offsets.len()) {
                    for (i, &offset) in offsets[run.skipped..][..run.length].iter().enumerate() {
                        places[kept] = (offset, run.offset + i as isize * slices.stride);
                        kept += usize::from((offset as usize).wrapping_sub(owned.start) < owned.len());
                    }
                }
                for run in slice.runs(columns.clone()) {
                    let start = columns.start + run.skipped;
                    for piece in update_slice.runs(start..start + run.length) {
                        let batch = Batch {
                            target: to.step(run.offset + piece.skipped as isize * slice.stride, size),
                            target_step: slice.stride,
                            updates: from.step(piece.offset, size),
                            update_step: update_slice.stride,
                            length: piece.length,
                            places: &places[..kept],
                        };
                        // SAFETY: the offsets are checked, and these elements are this thread's.
                        unsafe { apply(&batch) };
                    }
                }
            }
        }
        Ok(())
    })?;
    if widened {
        // SAFETY: as for the way there.
        unsafe { convert(to, dtype, Address::of(target), target.dtype, layout.size()) }
    } else {
        Ok(())
    }
}

fn applier(combine: Option<ReduceOp>, dtype: Dtype) -> unsafe fn(&Batch<'_>) {
    macro_rules! by {
        ($type:ty, $join:expr) => {
            // SAFETY: the caller's promise.
            |batch| unsafe { apply::<$type>(batch, $join) }
        };
    }
    match (combine, dtype) {
        (None, Dtype::Bool) => by!(u8, |_, update| u8::from(update != 0)),
        (Some(ReduceOp::Max), Dtype::Bool) => by!(u8, |old, update| u8::from(old | update != 0)),
        (Some(_), Dtype::Bool) => by!(u8, |old, update| u8::from(old.min(update) != 0)),
        (None, _) => with_size!(dtype.size(), T => by!(T, |_, update| update)),
        (Some(ReduceOp::Sum), _) => with_ring!(dtype, T => by!(T, T::plus)),
        (Some(ReduceOp::Prod), _) => with_ring!(dtype, T => by!(T, T::times)),
        (Some(ReduceOp::Max), _) => with_number!(dtype, T => by!(T, T::greater_of)),
        (Some(ReduceOp::Min), _) => with_number!(dtype, T => by!(T, T::lesser_of)),
    }
}

#[inline(always)]
unsafe fn apply<T: Copy>(batch: &Batch<'_>, join: impl Fn(T, T) -> T) {
    let &Batch { target, target_step, updates, update_step, length, places } = batch;
    let size = size_of::<T>();
    // SAFETY: the caller's promise.
    unsafe {
        if length >= 8 && (target_step, update_step) == (1, 1) {
            for (i, &(to, from)) in places.iter().enumerate() {
                places.get(i + 4).inspect(|ahead| prefetch(target.step(ahead.0, size).ptr::<u8>()));
                join_slice(
                    target.step(to, size).slice_mut(0, length),
                    updates.step(from, size).slice(0, length),
                    &join,
                );
            }
            return;
        }
        let update = |&(to, from): &(isize, isize), column: isize| {
            let old = target.ptr::<T>().offset(to + column * target_step);
            *old = join(*old, *updates.ptr::<T>().offset(from + column * update_step));
        };
        if length == 1 || target_step.unsigned_abs() * size >= 64 {
            (0..length as isize).for_each(|column| places.iter().for_each(|place| update(place, column)));
        } else {
            places.iter().for_each(|place| (0..length as isize).for_each(|column| update(place, column)));
        }
    }
}

#[inline(always)]
fn join_slice<T: Copy>(target: &mut [T], updates: &[T], join: impl Fn(T, T) -> T) {
    vectorized(
        #[inline(always)]
        move || target.iter_mut().zip(updates).for_each(|(old, &update)| *old = join(*old, update)),
    );
}

/// Combines contiguous slices of 16-bit floats. The updates of each slice are brought together, so
/// that it is widened and rounded once and no other slice is touched.
unsafe fn combine_half_slices(
    op: ReduceOp,
    launch: Launch<'_>,
    indices: &[Indices],
    slices: &Axes,
    length: usize,
) -> Result<()> {
    const PIECE: usize = 2048;
    let (target, updates, dtype) =
        (Address::of(&launch.outputs[0]), Address::of(&launch.inputs[0]), launch.inputs[0].dtype);
    let mut offsets = vec![0; slices.size()];
    // SAFETY: these positions are all of the indices.
    unsafe { resolve(indices, 0, &mut offsets)? };
    let mut order: Vec<(isize, usize)> = offsets.into_iter().zip(0..).collect();
    order.sort_unstable();
    let groups: Vec<_> = order.chunk_by(|a, b| a.0 == b.0).collect();
    let (widen, narrow) = (loops::cast(dtype, Dtype::F32), loops::cast(Dtype::F32, dtype));
    let (join, pieces) = (loops::accumulate(op, Dtype::F32), length.div_ceil(PIECE));
    share_ranges(groups.len() * pieces, order.len() / groups.len() * length.min(PIECE), &|tasks| {
        let mut buffers = [[0f32; PIECE]; 2];
        let [totals, next] = buffers.each_mut().map(|buffer| Address::new(buffer.as_mut_ptr()));
        for task in tasks {
            let (group, first) = (groups[task / pieces], task % pieces * PIECE);
            let (place, count) = (target.step(group[0].0 + first as isize, 2), PIECE.min(length - first));
            // SAFETY: the offsets are checked, and this piece of the slice is this thread's.
            unsafe {
                widen(totals, place, place, place, count);
                for &(_, position) in group {
                    let update = updates.step(slices.locate(position) + first as isize, 2);
                    widen(next, update, update, update, count);
                    join(totals, next, 1, count);
                }
                narrow(place, totals, totals, totals, count);
            }
        }
        Ok(())
    })
}
