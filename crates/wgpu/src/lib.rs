//! The Metal and Vulkan back end of unipool.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

use std::sync::Arc;

use unipool_ir::{Result, error};
use unipool_runtime::Backend;

/// Opens the best Metal or Vulkan device, or says what was looked for.
pub fn open(allow_software: bool) -> Result<Arc<dyn Backend>> {
    let kind = if allow_software { "" } else { "hardware " };
    Err(error!(Runtime, "[wgpu] This build has no kernels for a {kind}Metal or Vulkan device."))
}
