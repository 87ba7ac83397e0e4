//! Keeps the backward pass in the order in which it was recorded.
//!
//! Depth first is the frugal order for most graphs, since it finishes one result before it starts on the
//! next. In a backward pass it would run down to the first layer for one gradient, and keep every layer's
//! cotangent for the others.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, the thread's new nodes get a turn.
pub(crate) struct InOrder {
    outer: bool,
}

impl InOrder {
    pub(crate) fn begin() -> Self {
        Self { outer: ACTIVE.replace(true) }
    }
}

impl Drop for InOrder {
    fn drop(&mut self) {
        ACTIVE.set(self.outer);
    }
}

#[inline]
pub(super) fn next_turn() -> Option<NonZeroU64> {
    static COUNT: AtomicU64 = AtomicU64::new(1);
    ACTIVE.get().then(|| NonZeroU64::new(COUNT.fetch_add(1, Relaxed))).flatten()
}
