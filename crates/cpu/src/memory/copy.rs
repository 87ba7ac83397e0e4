//! Copies of bytes, and of matrices with any strides.

use super::transpose::transpose;
use super::{Address, Grid};
use crate::math::number::with_size;
use crate::simd::vectorized;
use crate::threads::share_ranges;

/// Copies `from` to `to`, on all cores if it is large.
///
/// # Panics
/// If their lengths differ.
pub fn copy_bytes(from: &[u8], to: &mut [u8]) {
    const PIECE: usize = 1 << 16;
    assert_eq!(from.len(), to.len(), "copy_bytes needs equal lengths");
    if from.len() <= 4 * PIECE {
        return to.copy_from_slice(from);
    }
    let to = Address::new(to.as_mut_ptr());
    let copied = share_ranges(from.len().div_ceil(PIECE), PIECE / 8, &|pieces| {
        // Pieces below the size at which `memcpy` bypasses the cache, where fresh pages already are.
        for start in pieces.map(|piece| piece * PIECE) {
            let part = &from[start..from.len().min(start + PIECE)];
            // SAFETY: `to` is as long as `from`, and each piece goes to one thread.
            unsafe { to.slice_mut(start, part.len()) }.copy_from_slice(part);
        }
        Ok(())
    });
    debug_assert!(copied.is_ok());
}

/// Copies `lines` by `columns` elements of `size` bytes.
///
/// # Safety
/// Both grids must be in bounds and aligned, and must not overlap.
pub(crate) unsafe fn copy_grid(from: Grid, to: Grid, lines: usize, columns: usize, size: usize) {
    // The inner loop runs along the columns, so it must be the long one, or else the contiguous one.
    let turn = if lines.min(columns) < 4 { lines > columns } else { to.across != 1 && to.down == 1 };
    let (from, to, lines, columns) =
        if turn { (from.transposed(), to.transposed(), columns, lines) } else { (from, to, lines, columns) };
    // SAFETY: the caller's promise.
    unsafe {
        match (from.across, to.across) {
            (1, 1) if columns * size > 512 => {
                for line in 0..lines {
                    let (from, to) = (from.from(line, 0, size), to.from(line, 0, size));
                    std::ptr::copy_nonoverlapping(from.start.ptr::<u8>(), to.start.ptr(), columns * size);
                }
            }
            (2.., 1) if from.down == 1 && lines >= 8 => {
                transpose(from, to, lines, columns, size);
            }
            _ => with_size!(size, T => copy_lines::<T>(from, to, lines, columns)),
        }
    }
}

/// # Safety
/// As for [`copy_grid`].
pub(super) unsafe fn copy_lines<T: Copy>(from: Grid, to: Grid, lines: usize, columns: usize) {
    vectorized(
        #[inline(always)]
        move || {
            for line in 0..lines {
                let (source, target) = (from.at::<T>(line, 0), to.at::<T>(line, 0));
                // SAFETY: the caller's promise.
                unsafe {
                    match (from.across, to.across) {
                        (0, 1) => std::slice::from_raw_parts_mut(target, columns).fill(*source),
                        (1, 1) => copy_short(source.cast(), target.cast(), columns * size_of::<T>()),
                        (-1, 1) => (0..columns).for_each(|i| *target.add(i) = *source.sub(i)),
                        (2, 1) => (0..columns).for_each(|i| *target.add(i) = *source.add(2 * i)),
                        (step, stride) => {
                            for i in 0..columns as isize {
                                // Volatile, or the compiler would use gather instructions, which are slower.
                                *target.offset(i * stride) = source.offset(i * step).read_volatile();
                            }
                        }
                    }
                }
            }
        },
    );
}

/// `memcpy` without the call, for lengths at which that would be most of the cost.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, bytes: usize) {
    /// # Safety
    /// As for [`copy_short`], with `bytes` between `N` and twice that.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: `bytes` is between `N` and twice that, so the two pieces cover it and no more.
        unsafe {
            std::ptr::copy_nonoverlapping(from, to, N);
            std::ptr::copy_nonoverlapping(from.add(bytes - N), to.add(bytes - N), N);
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match bytes {
            1 => *to = *from,
            2..4 => ends::<2>(from, to, bytes),
            4..8 => ends::<4>(from, to, bytes),
            8..16 => ends::<8>(from, to, bytes),
            16..32 => ends::<16>(from, to, bytes),
            32..64 => ends::<32>(from, to, bytes),
            64..=128 => ends::<64>(from, to, bytes),
            129..=256 => ends::<128>(from, to, bytes),
            257..=512 => ends::<256>(from, to, bytes),
            _ => std::ptr::copy_nonoverlapping(from, to, bytes),
        }
    }
}
