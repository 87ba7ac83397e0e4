//! Ordinary host memory.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::fs::File;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use crate::{ForeignMemory, Memory, host_memory_size};

const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// From this size on a block has pages of its own, which go back to the system when it is freed.
const MAPPED_FROM: usize = 128 << 10;

/// The pages of `file`, read-only and shared with every process that maps it.
///
/// The operating system gives no way to keep the file from changing. If it does, arrays over it
/// change too, and reading beyond a new, earlier end kills the process; callers must say so.
pub fn map_file(file: &File) -> std::io::Result<ForeignMemory> {
    // SAFETY: see above. Kernels treat the bytes as plain numbers, valid whatever their values.
    let map = unsafe { memmap2::Mmap::map(file) }?;
    let (start, bytes) = (NonNull::from(&map[..]).cast(), map.len());
    // SAFETY: the mapping is readable, and lives as long as its owner.
    Ok(unsafe { ForeignMemory::host(start, bytes, false, Arc::new(map)) })
}

pub(crate) struct HostMemory {
    start: NonNull<u8>,
    origin: Origin,
}

enum Origin {
    Heap(Layout),
    Mapped { base: *mut libc::c_void, length: usize },
    Borrowed,
}

// SAFETY: it is an address and the duty to free it; access to the bytes is ordered by events.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Zeroed memory, or `None` if the system has too little.
    pub(crate) fn allocate(bytes: usize) -> Option<Self> {
        if bytes < MAPPED_FROM {
            let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()?;
            // SAFETY: the layout is not empty.
            let start = NonNull::new(unsafe { alloc_zeroed(layout) })?;
            return Some(Self { start, origin: Origin::Heap(layout) });
        }
        // With overcommit the system would promise this, and kill the process when it is touched.
        if bytes > host_memory_size() {
            return None;
        }
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let length = bytes + alignment - 1;
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping affects no existing memory.
        let base = unsafe { libc::mmap(null_mut(), length, access, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return None;
        }
        let start = base.map_addr(|address| address.next_multiple_of(alignment));
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            // SAFETY: the range lies in the new mapping, and this advice changes no contents.
            unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
        }
        Some(Self { start: NonNull::new(start.cast())?, origin: Origin::Mapped { base, length } })
    }

    /// Memory that someone else frees.
    pub(crate) fn borrowed(start: NonNull<u8>) -> Self {
        Self { start, origin: Origin::Borrowed }
    }
}

impl Memory for HostMemory {
    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.start)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        match self.origin {
            // SAFETY: `allocate` made it with this layout.
            Origin::Heap(layout) => unsafe { dealloc(self.start.as_ptr(), layout) },
            // SAFETY: `allocate` mapped exactly this range.
            Origin::Mapped { base, length } => _ = unsafe { libc::munmap(base, length) },
            Origin::Borrowed => {}
        }
    }
}
