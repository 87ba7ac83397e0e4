//! Working memory from the heap, whose exhaustion is an error.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use unipool_ir::{Result, error};

use super::Address;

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
