//! Calling Python code from below Rust's frames, where exit and deep recursion would otherwise crash.

use std::ops::Range;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::raise;

/// The stack that a callback must have left, for the library's calls inside it.
const STACK_RESERVE: usize = 256 << 10;

/// Calls a function that may run Python code.
///
/// Before 3.14, an exiting interpreter ends its daemon threads with `pthread_exit` when they next want its lock.
/// Unwinding through Rust from there would abort the process, so the thread sleeps for good instead.
pub fn call<'py>(
    function: &Bound<'py, PyAny>,
    args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    type Raw = *mut ffi::PyObject;
    type Call = unsafe extern "C" fn(Raw, Raw, Raw) -> Raw;
    type UnwindingCall = unsafe extern "C-unwind" fn(Raw, Raw, Raw) -> Raw;

    struct SleepOnUnwind;

    impl Drop for SleepOnUnwind {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }

    if is_stack_low() {
        raise!(PyRecursionError, "calls through unipool are nested too deep for this thread's stack");
    }
    let py = function.py();
    let args = args.into_pyobject(py).map_err(Into::into)?;
    let kwargs = kwargs.map_or(std::ptr::null_mut(), Bound::as_ptr);
    let sleep = SleepOnUnwind;
    // SAFETY: the two types differ only in whether they may unwind, and `black_box` keeps the compiler from
    // going by PyO3's declaration. The arguments are alive, and the result is a new reference or an error.
    let result = unsafe {
        let call = std::hint::black_box(std::mem::transmute::<Call, UnwindingCall>(ffi::PyObject_Call));
        Bound::from_owned_ptr_or_opt(py, call(function.as_ptr(), args.as_ptr(), kwargs))
    };
    std::mem::forget(sleep);
    result.ok_or_else(|| PyErr::fetch(py))
}

/// Python's own limit counts calls, and knows nothing of the size of our frames.
fn is_stack_low() -> bool {
    thread_local! {
        static RESERVE: Range<usize> =
            own_stack().map_or(0..0, |stack| stack.start..stack.start + STACK_RESERVE.min(stack.len() / 4));
    }
    let here = 0u8;
    RESERVE.with(|reserve| reserve.contains(&(&raw const here).addr()))
}

/// The addresses of this thread's stack, which grows downward.
#[cfg(target_os = "linux")]
fn own_stack() -> Option<Range<usize>> {
    let (mut attributes, mut start, mut size) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only once they have been filled.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(start.addr()..start.addr() + size)
}

#[cfg(target_os = "macos")]
fn own_stack() -> Option<Range<usize>> {
    // SAFETY: both only describe the calling thread.
    let (end, size) = unsafe {
        let thread = libc::pthread_self();
        (libc::pthread_get_stackaddr_np(thread).addr(), libc::pthread_get_stacksize_np(thread))
    };
    Some(end.checked_sub(size)?..end)
}
