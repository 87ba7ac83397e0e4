//! The stacks of a kernel's fibers. Only the pages that they touch take memory.

use std::cell::RefCell;
use std::io;
use std::ptr::null_mut;

use unipool_codegen::custom::FIBER_STACK;
use unipool_ir::{Result, error};

struct Mapping {
    start: *mut libc::c_void,
    bytes: usize,
}

impl Mapping {
    fn new(bytes: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
        // SAFETY: it makes a new mapping, wherever there is room.
        let start =
            unsafe { libc::mmap(null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            return Err(error!(
                Memory,
                "[metal_kernel] There is no room for {bytes} bytes of stacks: {cause}"
            ));
        }
        // Huge pages would fill the gaps between the stacks.
        #[cfg(target_os = "linux")]
        // SAFETY: it is advice on the new mapping, which changes no byte.
        unsafe {
            libc::madvise(start, bytes, libc::MADV_NOHUGEPAGE)
        };
        Ok(Self { start, bytes })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and is lent only for the length of a call.
        unsafe { libc::munmap(self.start, self.bytes) };
    }
}

/// Calls `run` with room for `count` stacks, which this thread keeps for the next kernel.
pub(super) fn lend(count: usize, run: impl FnOnce(*mut u8)) -> Result<()> {
    thread_local! {
        static KEPT: RefCell<Option<Mapping>> = const { RefCell::new(None) };
    }
    let bytes = count * FIBER_STACK;
    let mapping = KEPT.take().filter(|kept| kept.bytes >= bytes).map_or_else(|| Mapping::new(bytes), Ok)?;
    run(mapping.start.cast());
    KEPT.set(Some(mapping));
    Ok(())
}
