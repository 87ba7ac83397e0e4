//! Living beside the interpreter: waiting without its lock, releasing its objects, forks and exit.

use std::cell::{Ref, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use unipool::bridge;

use crate::error::{Outcome, guard};
use crate::signals;

static EXITING: AtomicBool = AtomicBool::new(false);
static AWAITING_RELEASE: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

/// A cell that the interpreter's lock guards, which spares each argument of each call a mutex.
pub struct GilCell<T>(RefCell<T>);

// SAFETY: every access takes a `Python` token, which a borrow cannot outlive, and the module declares that it
// needs the GIL. So one thread at a time touches the cell, and taking the GIL orders them.
unsafe impl<T: Send + Sync> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    /// No Python code may run while this is held, or a `replace` there would panic.
    #[inline]
    pub fn borrow<'a>(&'a self, _: Python<'a>) -> Ref<'a, T> {
        self.0.borrow()
    }

    pub fn replace(&self, _: Python<'_>, value: T) -> T {
        self.0.replace(value)
    }
}

/// Runs `work`, which may wait for results, while other Python threads go on.
pub fn waiting<T: Send>(py: Python<'_>, work: impl FnOnce() -> unipool::Result<T> + Send) -> Outcome<T> {
    signals::repeat_unheard(py)?;
    let outcome = py.detach(|| guard(|| Ok(work()?)));
    release_waiting(py);
    outcome
}

/// Keeps memory of another library alive. Its last user may be a worker, or hold the pool's locks, so
/// the release, which can run any Python code, is left to a Python thread.
pub struct Owner(Mutex<Option<Box<dyn Send>>>);

impl Owner {
    pub fn new(held: impl Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(held))))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        extern "C" fn release(_: *mut c_void) -> c_int {
            Python::try_attach(release_waiting);
            0
        }
        let mut waiting = AWAITING_RELEASE.lock();
        waiting.extend(self.0.get_mut().take());
        if waiting.len() == 1 && !EXITING.load(SeqCst) {
            // SAFETY: any thread may call this until the interpreter finalises, which comes after
            // `EXITING` is set. If its queue is full, the next wait releases the object.
            unsafe { ffi::Py_AddPendingCall(Some(release), std::ptr::null_mut()) };
        }
    }
}

/// Releases what [`Owner`]s have left.
pub fn release_waiting(_: Python<'_>) {
    let released = std::mem::take(&mut *AWAITING_RELEASE.lock());
    drop(released);
}

/// Ends the work in flight, which must not outlive the libraries that it runs in.
#[pyfunction]
fn shut_down(py: Python<'_>) -> Outcome<()> {
    EXITING.store(true, SeqCst);
    waiting(py, bridge::shut_down)
}

/// Only the thread that forked has come along.
#[pyfunction]
fn after_fork(py: Python<'_>) -> PyResult<()> {
    crate::tree::Claim::forget_other_threads();
    signals::install(py)
}

pub fn install(py: Python<'_>) -> PyResult<()> {
    signals::install(py)?;
    let hooks = [("after_in_child", wrap_pyfunction!(after_fork, py)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hooks))?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(shut_down, py)?,))?;
    Ok(())
}
