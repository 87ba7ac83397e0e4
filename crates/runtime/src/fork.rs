//! Threads and GPU contexts do not survive `fork`, so a child of a process that has them may hold and
//! read arrays in host memory but not compute.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use unipool_ir::{Result, error};

static FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The pool's lock, held across the fork so that the child does not inherit it mid-change.
    static HELD: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// Whether this process was forked from one that had used the pool.
pub fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

/// Fails in a process that [`is_forked`].
pub fn ensure_not_forked() -> Result<()> {
    if is_forked() {
        return Err(error!(
            Runtime,
            "[eval] This process is a fork of one that had already used unipool, and its threads did not \
             come along. Start children with the 'spawn' method, or fork before the first array is used."
        ));
    }
    Ok(())
}

/// Called before anything is started that a child could not use.
pub(crate) fn watch() {
    extern "C" fn before() {
        HELD.set(Some(Box::new(crate::memory::pool::lock())));
    }
    extern "C" fn in_parent() {
        HELD.take();
    }
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
        HELD.take();
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as the process.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}
