//! What streams synchronise with. `crates/loom` puts a model checker in the place of this module.
//!
//! Long sleeps use the standard library. `parking_lot` lists its sleepers in one table, which a forked child would
//! inherit without the threads.

pub(crate) use std::sync::atomic::AtomicU64;
pub(crate) use std::sync::{Condvar, Mutex as Bed};
pub(crate) use std::thread::Thread;
use std::time::Duration;
pub(crate) use std::time::Instant;

pub(crate) use parking_lot::{Mutex, MutexGuard};

/// A new thread, if the system has one to give.
pub(crate) fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Option<Thread> {
    let handle = std::thread::Builder::new().name(name).stack_size(8 << 20).spawn(work).ok()?;
    Some(handle.thread().clone())
}

/// Parks this thread, and says whether `limit` ran out.
pub(crate) fn park_for(limit: Duration) -> bool {
    let began = Instant::now();
    std::thread::park_timeout(limit);
    began.elapsed() >= limit
}
