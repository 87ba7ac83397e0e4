//! Lets a signal's exception end a wait, and sees to it that the program hears of it.
//!
//! C code that probes an object, as NumPy does with each protocol in turn, drops whatever that raises. So the
//! exception is raised again, by the next wait or else by the interpreter, until Python code has caught it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use unipool::Error;

/// The only thread on which Python runs signal handlers.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
static LATEST: Mutex<Option<Interrupt>> = Mutex::new(None);
/// Spares each wait the lock.
static IS_PENDING: AtomicBool = AtomicBool::new(false);

struct Interrupt {
    error: PyErr,
    /// Its `__traceback__` at first. Catching it gives it another.
    traceback: Py<PyAny>,
}

fn traceback<'py>(py: Python<'py>, error: &PyErr) -> PyResult<Bound<'py, PyAny>> {
    error.value(py).getattr(intern!(py, "__traceback__"))
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// The hook of the library's waits.
fn poll() -> unipool::Result<()> {
    if this_thread() != MAIN_THREAD.load(Relaxed) {
        return Ok(());
    }
    Python::try_attach(|py| py.check_signals().or_else(|error| insist(py, error)))
        .unwrap_or(Ok(()))
        .map_err(Error::external)
}

/// Fails with `error`, and raises it again if that is not heard.
pub fn insist<T>(py: Python<'_>, error: PyErr) -> PyResult<T> {
    extern "C" fn last_call(_: *mut c_void) -> c_int {
        let raise = |py: Python<'_>| {
            let outcome = repeat_unheard(py);
            IS_PENDING.store(false, Relaxed);
            let forgotten = LATEST.lock().take();
            drop(forgotten);
            outcome.map_err(|error| error.restore(py)).map_or(-1, |()| 0)
        };
        Python::try_attach(raise).unwrap_or(0)
    }
    if this_thread() != MAIN_THREAD.load(Relaxed) {
        return Err(error);
    }
    let interrupt = Interrupt { traceback: traceback(py, &error)?.unbind(), error: error.clone_ref(py) };
    let earlier = LATEST.lock().replace(interrupt);
    drop(earlier);
    // SAFETY: the caller is attached to the interpreter.
    IS_PENDING.store(unsafe { ffi::Py_AddPendingCall(Some(last_call), std::ptr::null_mut()) } == 0, Relaxed);
    Err(error)
}

/// Raises the exception that ended the last wait, if that has not reached the program.
#[inline]
pub fn repeat_unheard(py: Python<'_>) -> PyResult<()> {
    if !IS_PENDING.load(Relaxed) || this_thread() != MAIN_THREAD.load(Relaxed) {
        return Ok(());
    }
    let latest =
        LATEST.lock().as_ref().map(|latest| (latest.error.clone_ref(py), latest.traceback.clone_ref(py)));
    match latest {
        Some((error, first)) if traceback(py, &error)?.is(&first) => Err(error),
        _ => Ok(()),
    }
}

/// Learns which thread is the main one: at import, and in the child of a fork.
pub fn install(py: Python<'_>) -> PyResult<()> {
    let main = py.import("threading")?.call_method0("main_thread")?;
    MAIN_THREAD.store(main.getattr("ident")?.extract()?, Relaxed);
    unipool::bridge::set_wait_hook(poll);
    Ok(())
}
