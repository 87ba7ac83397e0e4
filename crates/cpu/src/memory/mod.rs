//! How kernels reach memory: addresses, strides, copies, conversions, prefetches and working memory.

mod convert;
mod copy;
mod prefetch;
mod strided;
mod transpose;
mod workspace;

use unipool_ir::Result;
use unipool_runtime::{Operand, Scratch};

pub(crate) use self::convert::{Converter, convert, convert_operand};
pub use self::copy::copy_bytes;
pub(crate) use self::copy::{copy_grid, copy_short};
pub(crate) use self::prefetch::{Ahead, prefetch, prefetch_near};
pub(crate) use self::strided::{Axes, Grid, Run};
pub(crate) use self::workspace::{Temporary, Workspace, collect, room_for};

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
