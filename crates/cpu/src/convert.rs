//! Whole-array conversions, for routines that work on a wider copy of a 16-bit float operand.

use unipool_ir::{Dtype, Result};
use unipool_runtime::{Operand, Scratch};

use crate::loops;
use crate::memory::Address;
use crate::threads::share_ranges;

/// Converts `count` adjacent elements, on all cores.
///
/// # Safety
/// Both ranges must be in bounds, and must not overlap.
pub(crate) unsafe fn convert(from: Address, old: Dtype, to: Address, new: Dtype, count: usize) -> Result<()> {
    const PIECE: usize = 64;
    let function = loops::cast(old, new);
    share_ranges(count.div_ceil(PIECE), PIECE / 2, &|pieces| {
        let (start, end) = (pieces.start * PIECE, count.min(pieces.end * PIECE));
        let from = from.step(start as isize, old.size());
        // SAFETY: the caller's promise.
        unsafe { function(to.step(start as isize, new.size()), from, from, from, end - start) };
        Ok(())
    })
}

/// The element at index zero of `operand` as `dtype`, converted if need be, with the same strides.
///
/// # Safety
/// It must be an operand of the launch that lent `scratch`.
pub(crate) unsafe fn convert_operand(
    operand: &Operand<'_>,
    dtype: Dtype,
    scratch: &dyn Scratch,
) -> Result<Address> {
    let (start, layout) = (Address::of(operand), &operand.layout);
    if operand.dtype == dtype {
        return Ok(start);
    }
    // Everything between the first and the last element, so that the strides stay.
    let span = layout.span();
    let before = (layout.offset - span.start) as isize;
    let copy = Address::lent(scratch, span.len(), dtype.size())?;
    // SAFETY: the span is within the operand's memory.
    unsafe { convert(start.step(-before, operand.dtype.size()), operand.dtype, copy, dtype, span.len())? };
    Ok(copy.step(before, dtype.size()))
}
