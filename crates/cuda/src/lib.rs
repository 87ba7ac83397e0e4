//! The NVIDIA back end of unipool.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod library;

use std::sync::Arc;

pub use library::add_library_dirs;
use unipool_ir::{Result, error};
use unipool_runtime::Backend;

library::functions! {
    struct Driver in ["libcuda.so.1"], after [];
    fn cuInit(u32) -> i32;
}

/// Opens the first CUDA device, or says what was looked for.
pub fn open() -> Result<Arc<dyn Backend>> {
    // SAFETY: zero is the only valid flag.
    let status = unsafe { (Driver::get()?.cuInit)(0) };
    Err(error!(Runtime, "[cuda] The driver gave status {status}, but this build has no CUDA kernels."))
}
