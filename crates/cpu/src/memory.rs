//! Addresses that threads share, and working memory.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use unipool_ir::{Result, error};
use unipool_runtime::{Operand, Scratch};

use crate::simd::prefetch;
use crate::threads::share_ranges;

/// A place in an operand. Threads may share it because each writes only its own elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Address(*mut u8);

// SAFETY: it is only a number; whoever reads or writes through it answers for that.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Address {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn new<T>(pointer: *const T) -> Self {
        Self(pointer.cast_mut().cast())
    }

    /// The element of `operand` at index zero.
    pub fn of(operand: &Operand<'_>) -> Self {
        let start = operand.memory.host_address().expect("CPU kernels get host memory");
        Self(start.as_ptr().wrapping_add(operand.layout.offset * operand.dtype.size()))
    }

    /// Memory for `count` elements of `size` bytes that lasts as long as the launch.
    pub fn lent(scratch: &dyn Scratch, count: usize, size: usize) -> Result<Self> {
        let memory = scratch.allocate(count.saturating_mul(size))?;
        Ok(Self(memory.host_address().expect("CPU kernels get host memory").as_ptr()))
    }

    /// The place `count` elements of `size` bytes further on.
    #[inline(always)]
    pub fn step(self, count: isize, size: usize) -> Self {
        Self(self.0.wrapping_offset(count * size as isize))
    }

    #[inline(always)]
    pub fn ptr<T>(self) -> *mut T {
        self.0.cast()
    }

    /// The `length` elements from `start` on.
    ///
    /// # Safety
    /// They must be in bounds, and not be written during `'a`.
    #[inline(always)]
    pub unsafe fn slice<'a, T>(self, start: usize, length: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.ptr::<T>().add(start), length) }
    }

    /// The `length` elements from `start` on.
    ///
    /// # Safety
    /// They must be in bounds, and not be touched otherwise during `'a`.
    #[inline(always)]
    pub unsafe fn slice_mut<'a, T>(self, start: usize, length: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.ptr::<T>().add(start), length) }
    }
}

/// Lines of memory that a loop asks for, a little with each step, so that they arrive while it computes.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    pub start: Address,
    /// The bytes from one line to the next.
    pub pitch: isize,
    pub lines: usize,
    /// The bytes of each line for one step.
    pub pace: usize,
}

impl Ahead {
    pub const NONE: Self = Self { start: Address::NULL, pitch: 0, lines: 0, pace: 0 };

    /// Deals the lines out to `count` loops, one for each call.
    #[inline(always)]
    pub fn shares(mut self, count: usize) -> impl FnMut() -> Self {
        let each = self.lines.div_ceil(count);
        move || {
            let share = Self { lines: each.min(self.lines), ..self };
            self.start = self.start.step(share.lines as isize * self.pitch, 1);
            self.lines -= share.lines;
            share
        }
    }

    #[inline(always)]
    pub fn fetch(self, step: usize) {
        if self.lines == 0 || step * self.pace % 64 >= self.pace {
            return;
        }
        let mut at = self.start.step(step as isize, self.pace);
        for _ in 0..self.lines {
            prefetch(at.ptr::<u8>());
            if self.pace > 64 {
                prefetch(at.step(64, 1).ptr::<u8>());
            }
            at = at.step(self.pitch, 1);
        }
    }
}

#[repr(align(64))]
struct CacheLine(#[allow(dead_code, reason = "only its size matters")] MaybeUninit<[u8; 64]>);

/// Uninitialised, aligned memory for one thread. Small ones are reused, so they stay in its cache.
pub(crate) struct Workspace(Vec<CacheLine>);

thread_local! {
    static SPARE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

impl Workspace {
    const LARGEST_KEPT: usize = 4 << 20;

    pub fn new(bytes: usize) -> Result<Self> {
        let mut lines = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        if lines.capacity() < bytes.div_ceil(64) {
            lines = Vec::new();
            let refused = |_| error!(Memory, "[cpu] Cannot allocate {bytes} bytes of working memory.");
            lines.try_reserve_exact(bytes.div_ceil(64)).map_err(refused)?;
        }
        Ok(Self(lines))
    }

    pub fn address(&mut self) -> Address {
        Address::new(self.0.as_mut_ptr())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if self.0.capacity() * 64 <= Self::LARGEST_KEPT {
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.0)));
        }
    }
}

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
