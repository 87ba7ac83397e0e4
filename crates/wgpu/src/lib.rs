//! The Metal and Vulkan back end of unipool.
//!
//! It is built on wgpu's hardware layer, which checks and tracks nothing. The runtime already knows how long
//! each buffer lives and who uses it, and the layer above would spend more on a dispatch than the GPU does.
//!
//! A launch goes from `backend` to its stream's `queue`. For a fused kernel, `generated` or `horizontal` has
//! `text` write a shader; `routines` complete theirs from the folder `shaders`. `pipeline` compiles it, and
//! `commands` holds the dispatch. A launch that comes again goes through `replay` instead.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod backend;
mod commands;
#[cfg(target_vendor = "apple")]
#[path = "native/custom.rs"]
mod custom;
mod device;
mod generated;
mod horizontal;
mod matrices;
mod memory;
#[cfg_attr(target_vendor = "apple", path = "native/metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "native/vulkan.rs")]
mod native;
mod operand;
mod pipeline;
mod profile;
mod queue;
mod replay;
mod routines;
#[cfg(not(target_vendor = "apple"))]
#[path = "native/spirv.rs"]
mod spirv;
mod submissions;
#[cfg(test)]
mod tests;
mod text;
mod transfer;
mod wired;

use std::sync::Arc;

use unipool_ir::Result;
use unipool_runtime::Backend;

/// Opens the best Metal or Vulkan device, or says what was looked for.
pub fn open(allow_software: bool) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(backend::Gpu::new(device::Device::open(allow_software)?)))
}
