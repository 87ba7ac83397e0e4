//! Asks for shared values ahead of time.
//!
//! A model's graph is larger than a core's caches, and the streams' threads take turns with the planner at its counts.
//! Atomic operations wait for each missing line in turn, where prefetches overlap.

use std::sync::Arc;

const LINE: usize = 64;

/// Asks for the counts of `shared` and the first `bytes` of its value, to write them.
#[inline(always)]
pub fn prefetch_shared<T>(shared: &Arc<T>, bytes: usize) {
    let counts = 2 * size_of::<usize>();
    for offset in (0..counts + bytes).step_by(LINE) {
        prefetch(Arc::as_ptr(shared).cast::<u8>().wrapping_sub(counts).wrapping_add(offset));
    }
}

/// Asks for the cache line at an address, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(line: *const T) {
    // SAFETY: a prefetch touches no memory, whatever its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = line;
}
