//! Keeps the totals of a scatter accurate where many updates meet, or where the dtype is narrow.

use unipool_ir::{Dtype, ReduceOp, Result};
use unipool_runtime::Launch;

use super::{Indices, resolve, resolve_all};
use crate::loops;
use crate::memory::{Address, Axes, Converter, Grid, collect, room_for};
use crate::threads::share_ranges;

/// Whether some place gets thousands of the `count` updates, which is too many for one `float32` total.
///
/// It goes by a sample, which is the same on every run and follows no period that the indices may have.
///
/// # Safety
/// The indices must have `count` positions.
pub(super) unsafe fn is_crowded(indices: &[Indices], count: usize) -> Result<bool> {
    const ONE_IN: usize = 256;
    const REPEATS: usize = 8;
    if count < ONE_IN * REPEATS {
        return Ok(false);
    }
    let (mut sample, mut state) = (room_for(count / ONE_IN)?, 0u32);
    for stretch in 0..count / ONE_IN {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let mut offset = [0];
        // SAFETY: the position is below `count`.
        unsafe { resolve(indices, stretch * ONE_IN + (state >> 16) as usize % ONE_IN, &mut offset)? };
        sample.push(offset[0]);
    }
    sample.sort_unstable();
    Ok(sample.windows(REPEATS).any(|run| run[0] == run[REPEATS - 1]))
}

/// Combines contiguous slices of `float32` or 16-bit floats. The updates of each slice are brought together, so
/// that they are folded in blocks, the slice is rounded once, and no other is touched.
///
/// # Safety
/// As for [`crate::run`], where each slice of the target and of the updates is `length` adjacent elements.
pub(super) unsafe fn combine_by_slice(
    op: ReduceOp,
    launch: Launch<'_>,
    indices: &[Indices],
    slices: &Axes,
    length: usize,
) -> Result<()> {
    const PIECE: usize = 2048;
    let (target, updates) = (Address::of(&launch.outputs[0]), Address::of(&launch.inputs[0]));
    let (dtype, count) = (launch.inputs[0].dtype, slices.size());
    // SAFETY: these positions are all of the indices.
    let mut order = collect(count, unsafe { resolve_all(indices, count)? }.into_iter().zip(0..))?;
    order.sort_unstable();
    let groups = collect(count, order.chunk_by(|a, b| a.0 == b.0))?;
    let (widen, narrow) = (Converter::new(dtype, Dtype::F32), Converter::new(Dtype::F32, dtype));
    let (join, pieces) = (loops::accumulate(op, Dtype::F32), length.div_ceil(PIECE));
    share_ranges(groups.len() * pieces, count / groups.len() * length.min(PIECE), &|tasks| {
        let mut buffers = [[0f32; PIECE]; 3];
        let [totals, part, next] = buffers.each_mut().map(|buffer| Address::new(buffer.as_mut_ptr()));
        for task in tasks {
            let (group, first) = (groups[task / pieces], task % pieces * PIECE);
            let (place, width) =
                (target.step(group[0].0 + first as isize, dtype.size()), PIECE.min(length - first));
            let update = |position| updates.step(slices.locate(position) + first as isize, dtype.size());
            // SAFETY: the offsets are checked, and this piece of the slice is this thread's.
            unsafe {
                let load = |from, to| widen.copy(Grid::rows(from, width), Grid::rows(to, width), 1, width);
                load(place, totals);
                for block in group.chunks(group.len().isqrt().max(64)) {
                    load(update(block[0].1), part);
                    for &(_, position) in &block[1..] {
                        load(update(position), next);
                        join(part, next, 1, width);
                    }
                    join(totals, part, 1, width);
                }
                narrow.copy(Grid::rows(totals, width), Grid::rows(place, width), 1, width);
            }
        }
        Ok(())
    })
}
