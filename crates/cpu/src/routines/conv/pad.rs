//! Surrounds a signal with zeros, so that the kernels need no test for its edges.

use unipool_ir::{Layout, Result, Spec};
use unipool_runtime::{Operand, Scratch};

use crate::memory::{Address, Converter, Grid, convert_operand};
use crate::threads::share_ranges;

/// The signal in its compute type, with the given zeros before it and at least the given length
/// along each spatial axis.
///
/// # Safety
/// It must be a contiguous operand of the launch that lent `scratch`.
pub(super) unsafe fn pad(
    signal: &Operand<'_>,
    margins: &[(usize, usize)],
    scratch: &dyn Scratch,
) -> Result<(Address, Layout)> {
    let (shape, dtype, last) = (&signal.layout.shape, signal.dtype.widened(), margins.len());
    let mut padded = Spec::new(shape, dtype);
    padded.shape[1..].iter_mut().zip(margins).for_each(|(length, margin)| *length = margin.1);
    if margins.iter().zip(&shape[1..]).all(|(&(before, length), &own)| before == 0 && length <= own) {
        // SAFETY: the caller's promise.
        return Ok((unsafe { convert_operand(signal, dtype, scratch)? }, Layout::contiguous(shape)));
    }
    padded.validate("conv")?;
    let (from, to) = (Address::of(signal), Address::lent(scratch, padded.size(), dtype.size())?);
    let (strides, channels) = (Layout::contiguous(shape).strides, shape[last + 1]);
    let (widen, size) = (Converter::new(signal.dtype, dtype), dtype.size());
    let (length, before) = (padded.shape[last] * channels, margins[last - 1].0 * channels);
    // The start of the signal's row behind a padded one.
    let origin = |mut row: usize| {
        let mut offset = 0;
        for axis in (1..last).rev() {
            let index =
                (row % padded.shape[axis]).checked_sub(margins[axis - 1].0).filter(|&i| i < shape[axis])?;
            (offset, row) = (offset + index as isize * strides[axis], row / padded.shape[axis]);
        }
        Some(from.step(offset + row as isize * strides[0], signal.dtype.size()))
    };
    let piece = length.min(1 << 14);
    let pieces = length.div_ceil(piece);
    share_ranges(padded.size() / length * pieces, piece / 2, &|tasks| {
        for task in tasks {
            let (row, start) = (task / pieces, task % pieces * piece);
            let (end, origin) = (length.min(start + piece), origin(row));
            let filled = if origin.is_some() { shape[last] * channels } else { 0 };
            let (left, right) = (before.clamp(start, end), (before + filled).clamp(start, end));
            let at = |column: usize| to.step((row * length + column) as isize, size);
            // SAFETY: this piece of the row is in bounds and this thread's.
            unsafe {
                at(start).ptr::<u8>().write_bytes(0, (left - start) * size);
                if let Some(origin) = origin.filter(|_| left < right) {
                    let from = Grid::rows(origin, 0).from(0, left - before, signal.dtype.size());
                    widen.copy(from, Grid::rows(at(left), 0), 1, right - left);
                }
                at(right).ptr::<u8>().write_bytes(0, (end - right) * size);
            }
        }
        Ok(())
    })?;
    Ok((to, Layout::contiguous(&padded.shape)))
}
