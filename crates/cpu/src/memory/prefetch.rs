//! Asking for memory before it is needed. No address here need be valid.

use super::Address;

/// Defines a function that asks for one cache line, by its hint on x86 and its instruction on Arm.
macro_rules! prefetcher {
    ($(#[$doc:meta])* $name:ident, $x86:ident, $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name<T>(address: *const T) {
            // SAFETY: a prefetch never faults.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$x86 }>(address.cast());
            }
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            unsafe {
                std::arch::asm!($arm, in(reg) address, options(nostack, readonly, preserves_flags));
            }
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            let _ = address;
        }
    };
}

prefetcher! {
    /// Brings the line at `address` into the L2 cache.
    prefetch, _MM_HINT_T1, "prfm pldl2keep, [{}]"
}

prefetcher! {
    /// Brings it all the way into the L1 cache.
    prefetch_near, _MM_HINT_T0, "prfm pldl1keep, [{}]"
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
