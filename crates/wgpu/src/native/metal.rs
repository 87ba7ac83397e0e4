//! What wgpu leaves to Metal itself: facts about the device, failed work, and importing host memory.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use objc2::Message;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLCommandBuffer, MTLDevice, MTLResourceOptions};
pub(crate) use wgpu_hal::metal as raw;
use wgpu_hal::{Adapter as _, DeviceError, Instance as _, InstanceDescriptor, InstanceError, OpenDevice};
use wgpu_types::{AdapterInfo, Features, Limits, MemoryHints};

use crate::commands::Readers;

pub(crate) type Api = raw::Api;
pub(crate) const API: &str = "metal";

/// A pipeline that takes many registers may be refused a wider workgroup.
pub(crate) const MAX_THREADS: usize = unipool_codegen::WORKGROUP;

pub(crate) fn instance(descriptor: &InstanceDescriptor) -> Result<raw::Instance, InstanceError> {
    // SAFETY: the descriptor names no display.
    unsafe { raw::Instance::init(descriptor) }
}

pub(crate) fn open(
    adapter: &raw::Adapter,
    features: Features,
    limits: &Limits,
) -> Result<OpenDevice<Api>, DeviceError> {
    // SAFETY: the features and limits are the adapter's own.
    unsafe { adapter.open(features, limits, &MemoryHints::MemoryUsage) }
}

/// The fewest and the most threads of a subgroup. wgpu gives the range of all Macs.
pub(crate) fn subgroup_sizes(about: &AdapterInfo) -> (u32, u32) {
    if cfg!(target_arch = "aarch64") { (32, 32) } else { (about.subgroup_min_size, about.subgroup_max_size) }
}

/// Metal does not say how many threads a device runs at once.
pub(crate) fn threads(_: &raw::Adapter) -> Option<usize> {
    None
}

/// The memory that the device can use at full speed.
pub(crate) fn memory(device: &raw::Device) -> Option<usize> {
    Some(device.raw_device().recommendedMaxWorkingSetSize() as usize)
}

/// Metal itself orders the commands that share a buffer.
///
/// # Safety
/// Nothing is required here.
pub(crate) unsafe fn barrier(_: &raw::Device, _: &raw::CommandEncoder, _: Readers) {}

/// # Safety
/// As for [`wgpu_hal::Queue::submit`].
pub(crate) unsafe fn submit(
    queue: &raw::Queue,
    commands: &raw::CommandBuffer,
    _: &Watch,
    signal: (&raw::Fence, u64),
) -> Result<(), DeviceError> {
    // SAFETY: the caller's.
    unsafe { wgpu_hal::Queue::submit(queue, &[commands], &[], signal) }
}

/// A command buffer, to be asked how it ended: its fence passes even if it failed.
pub(crate) struct Watch(Option<Retained<ProtocolObject<dyn MTLCommandBuffer>>>);

// SAFETY: it is only asked for its error, once it has ended, which any thread may do.
unsafe impl Send for Watch {}

impl Watch {
    pub(crate) fn new(encoder: &raw::CommandEncoder) -> Self {
        Self(encoder.raw_command_buffer().map(Message::retain))
    }

    pub(crate) fn failure(self) -> Option<String> {
        autoreleasepool(|_| Some(self.0?.error()?.to_string()))
    }
}

/// A buffer over the pages that hold `bytes`, and the addresses that it covers.
///
/// # Safety
/// The bytes must stay mapped for as long as the buffer is used.
pub(crate) unsafe fn import(
    device: &raw::Device,
    bytes: Range<usize>,
) -> Option<(raw::Buffer, Range<usize>)> {
    let page = if cfg!(target_arch = "aarch64") { 1 << 14 } else { 1 << 12 };
    let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
    let (start, options) =
        (NonNull::new(with_exposed_provenance_mut(pages.start))?, MTLResourceOptions::StorageModeShared);
    // SAFETY: the pages are whole and the caller keeps them mapped; with no deallocator they stay its own.
    unsafe {
        let buffer = device.raw_device().newBufferWithBytesNoCopy_length_options_deallocator(
            start,
            pages.len(),
            options,
            None,
        )?;
        Some((raw::Device::buffer_from_raw(buffer), pages))
    }
}
