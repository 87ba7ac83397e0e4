//! What wgpu leaves to Metal itself: the size of the device's memory, and importing host memory.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::metal;

pub(crate) type Api = metal::Api;
pub(crate) const API: &str = "metal";

/// Opens the device.
pub(crate) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn std::error::Error>> {
    Ok(pollster::block_on(adapter.request_device(descriptor))?)
}

/// The memory that the device can use at full speed.
pub(crate) fn memory(device: &wgpu::Device) -> Option<usize> {
    // SAFETY: this only reads a property of a live device.
    let raw = unsafe { device.as_hal::<Api>() }?;
    Some(raw.raw_device().recommendedMaxWorkingSetSize() as usize)
}

/// A buffer over the pages that hold `bytes`, and the addresses that it covers.
///
/// # Safety
/// The bytes must stay mapped for as long as the buffer is used.
pub(crate) unsafe fn import(
    device: &metal::Device,
    bytes: Range<usize>,
) -> Option<(metal::Buffer, Range<usize>)> {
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
        Some((metal::Device::buffer_from_raw(buffer), pages))
    }
}
