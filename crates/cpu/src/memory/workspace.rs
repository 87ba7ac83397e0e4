//! Working memory from the heap, whose exhaustion is an error.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use unipool_ir::{Result, error};
use unipool_runtime::Scratch;

use super::Address;

/// An empty vector that takes `count` elements without growing. Any list as long as an operand starts here.
pub(crate) fn room_for<T>(count: usize) -> Result<Vec<T>> {
    let (mut list, bytes) = (Vec::new(), count.saturating_mul(size_of::<T>()));
    let refused = |_| error!(Memory, "[cpu] Cannot allocate {bytes} bytes of working memory.");
    list.try_reserve_exact(count).map_err(refused)?;
    Ok(list)
}

/// Collects at most `most` items.
pub(crate) fn collect<T>(most: usize, items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let mut list = room_for(most)?;
    list.extend(items.into_iter().take(most));
    Ok(list)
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
            drop(lines);
            lines = room_for(bytes.div_ceil(64))?;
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

/// Uninitialised memory for all threads of a launch: the caller's [`Workspace`] if it is small, or else the pool's.
pub(crate) struct Temporary {
    pub start: Address,
    _own: Option<Workspace>,
}

impl Temporary {
    pub fn new(bytes: usize, scratch: &dyn Scratch) -> Result<Self> {
        let mut own = (bytes <= 1 << 20).then(|| Workspace::new(bytes)).transpose()?;
        let start = own.as_mut().map_or_else(|| Address::lent(scratch, bytes, 1), |own| Ok(own.address()))?;
        Ok(Self { start, _own: own })
    }
}
