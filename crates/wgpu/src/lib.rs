//! The Metal and Vulkan back end of unipool.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod backend;
mod device;
mod library;
mod memory;
#[cfg_attr(target_vendor = "apple", path = "metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "vulkan.rs")]
mod native;
mod queue;
mod routines;
#[cfg(test)]
mod tests;
mod wgsl;

use std::sync::Arc;

use unipool_ir::Result;
use unipool_runtime::Backend;

/// Opens the best Metal or Vulkan device, or says what was looked for.
pub fn open(allow_software: bool) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(backend::Gpu(Arc::new(device::Device::open(allow_software)?))))
}
