//! What wgpu leaves to Metal itself: facts about the device, failed work, residency, and importing host memory.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2::{Message, available};
use objc2_metal::{
    MTLAllocation, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandQueue, MTLCopyAllDevices,
    MTLCreateSystemDefaultDevice, MTLDevice, MTLGPUFamily, MTLResidencySet, MTLResidencySetDescriptor,
    MTLResourceOptions,
};
use unipool_ir::Dtype;
pub(crate) use wgpu_hal::metal as raw;
use wgpu_hal::{
    Adapter as _, DeviceError, ExposedAdapter, Instance as _, InstanceDescriptor, InstanceError, NagaShader,
    OpenDevice,
};
use wgpu_types::{AdapterInfo, Features, Limits, MemoryHints};

use crate::commands::Readers;
use crate::matrices::Matrices;
use crate::profile::Profile;
use crate::submissions::{Status, Watched};
use crate::wired::ResidencySet;

pub(crate) type Api = raw::Api;
pub(crate) const API: &str = "metal";

/// A pipeline that takes many registers may be refused a wider workgroup.
pub(crate) const MAX_THREADS: usize = unipool_codegen::WORKGROUP;
/// Allocations succeed beyond the memory that there is, and the command buffer that uses them is aborted.
pub(crate) const ABORTS: bool = true;

// Without it there is no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

pub(crate) fn instance(descriptor: &InstanceDescriptor) -> Result<raw::Instance, InstanceError> {
    // In a sandbox the list is empty until the default device has been asked for.
    if MTLCopyAllDevices().is_empty() {
        std::mem::forget(MTLCreateSystemDefaultDevice());
    }
    // SAFETY: the descriptor names no display.
    unsafe { raw::Instance::init(descriptor) }
}

pub(crate) fn open(
    adapter: &raw::Adapter,
    features: Features,
    limits: &Limits,
    _: &Profile,
) -> Result<OpenDevice<Api>, DeviceError> {
    // SAFETY: the features and limits are the adapter's own.
    unsafe { adapter.open(features, limits, &MemoryHints::MemoryUsage) }
}

/// The fewest and the most threads of a subgroup. wgpu gives the range of all Macs.
pub(crate) fn subgroup_sizes(about: &AdapterInfo) -> (u32, u32) {
    if cfg!(target_arch = "aarch64") { (32, 32) } else { (about.subgroup_min_size, about.subgroup_max_size) }
}

/// Whether the bounds of buffers in binding arrays are checked. Here the shaders do that themselves.
pub(crate) fn checks_binding_arrays(_: &ExposedAdapter<Api>) -> bool {
    true
}

/// The shape and the factors of a device's cooperative matrices, if it has any. Apple's are no faster in 16 bits.
pub(crate) fn matrices(_: &ExposedAdapter<Api>) -> Vec<([u8; 3], Dtype)> {
    vec![([8; 3], Dtype::F32)]
}

/// # Safety
/// As for [`wgpu_hal::Device::create_shader_module`].
pub(crate) unsafe fn shader_module(
    device: &raw::Device,
    descriptor: &wgpu_hal::ShaderModuleDescriptor,
    shader: NagaShader,
    _: Option<Matrices>,
) -> Result<raw::ShaderModule, wgpu_hal::ShaderError> {
    // SAFETY: the caller's.
    unsafe { wgpu_hal::Device::create_shader_module(device, descriptor, wgpu_hal::ShaderInput::Naga(shader)) }
}

/// Metal does not say how many threads a device runs at once.
pub(crate) fn threads(_: &raw::Adapter) -> Option<usize> {
    None
}

/// Metal does not say how much memory a device has.
pub(crate) fn memory(_: &raw::Device) -> Option<usize> {
    None
}

/// The memory that the device can use at full speed.
pub(crate) fn working_set(device: &raw::Device) -> Option<usize> {
    Some(device.raw_device().recommendedMaxWorkingSetSize() as usize)
}

/// Such as `applegpu_g15s`.
pub(crate) fn architecture(device: &raw::Device) -> Option<String> {
    available!(macos = 14.0)
        .then(|| autoreleasepool(|_| device.raw_device().architecture().name().to_string()))
}

/// The residency set of the device's queue.
pub(crate) struct Residency(Retained<ProtocolObject<dyn MTLResidencySet>>);

/// A buffer, as the set knows it.
pub(crate) struct Member(Retained<ProtocolObject<dyn MTLAllocation>>);

// SAFETY: any thread may use a set, one at a time.
unsafe impl Send for Residency {}
// SAFETY: it is only handed to the set, and released.
unsafe impl Send for Member {}

impl Residency {
    pub(crate) fn new(device: &raw::Device, queue: &raw::Queue) -> Option<Self> {
        let create =
            || device.raw_device().newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new());
        // A virtual machine's device may have none, whatever the system's version.
        let has_sets = available!(macos = 15.0) && device.raw_device().supportsFamily(MTLGPUFamily::Metal3);
        let set = has_sets.then(create)?.ok()?;
        set.requestResidency();
        queue.as_raw().addResidencySet(&set);
        Some(Self(set))
    }

    pub(crate) fn member(buffer: &raw::Buffer) -> Member {
        Member(ProtocolObject::from_retained(buffer.raw_handle().retain()))
    }
}

impl ResidencySet for Residency {
    type Buffer = Member;

    fn add(&self, buffer: &Member) {
        self.0.addAllocation(&buffer.0);
    }

    fn remove(&self, buffer: &Member) {
        self.0.removeAllocation(&buffer.0);
    }

    fn commit(&self) {
        autoreleasepool(|_| self.0.commit());
    }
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

// SAFETY: it is only asked for its status and its error, which any thread may do.
unsafe impl Send for Watch {}

impl Watch {
    pub(crate) fn new(encoder: &raw::CommandEncoder) -> Self {
        Self(encoder.raw_command_buffer().map(Message::retain))
    }
}

impl Watched for Watch {
    fn status(&self) -> Status {
        let Some(buffer) = &self.0 else { return Status::Completed };
        match buffer.status() {
            MTLCommandBufferStatus::Completed => Status::Completed,
            MTLCommandBufferStatus::Error => autoreleasepool(|_| {
                let error = buffer.error();
                let (code, cause) = error.map(|error| (error.code(), error.to_string())).unwrap_or_default();
                Status::Aborted { code, cause }
            }),
            _ => Status::Running,
        }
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
