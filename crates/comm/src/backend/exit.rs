//! Handlers for the end of the process that are told its status.

use std::ffi::{c_int, c_void};

pub(super) type Handler = extern "C" fn(status: c_int, *mut c_void);

/// Has `handler` run at exit, before those registered so far. Only glibc tells the status: elsewhere `blind` runs.
pub(super) fn register(handler: Handler, blind: extern "C" fn()) {
    type OnExit = unsafe extern "C" fn(Handler, *mut c_void) -> c_int;
    // SAFETY: the handlers are plain functions, and `on_exit` is of that type.
    unsafe {
        match libloading::os::unix::Library::this().get::<OnExit>("on_exit") {
            Ok(on_exit) => on_exit(handler, std::ptr::null_mut()),
            Err(_) => libc::atexit(blind),
        };
    }
}
