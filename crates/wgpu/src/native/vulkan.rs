//! What wgpu leaves to Vulkan itself: facts about the device, barriers, and importing host memory.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use ash::ext::external_memory_host;
use ash::vk;
use unipool_ir::Dtype;
pub(crate) use wgpu_hal::vulkan as raw;
use wgpu_hal::{
    Device as _, DeviceError, ExposedAdapter, InstanceDescriptor, InstanceError, NagaShader, OpenDevice,
    ShaderError, ShaderInput, ShaderModuleDescriptor,
};
use wgpu_types::{AdapterInfo, Features, Limits, MemoryHints};

use crate::commands::Readers;
use crate::matrices::Matrices;
use crate::profile::Profile;
use crate::submissions::{Status, Watched};
use crate::wired::ResidencySet;

pub(crate) type Api = raw::Api;
pub(crate) const API: &str = "vulkan";
pub(crate) const MAX_THREADS: usize = 1024;
/// Work that fails takes the device with it.
pub(crate) const ABORTS: bool = false;

/// This extension is newer than ash. Its structure and its component type have one number.
const BFLOAT16: &CStr = c"VK_KHR_shader_bfloat16";
const BFLOAT16_NUMBER: i32 = 1_000_141_000;

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
struct Bfloat16Features {
    kind: vk::StructureType,
    next: *mut c_void,
    scalars: vk::Bool32,
    dot_products: vk::Bool32,
    matrices: vk::Bool32,
}

// SAFETY: it has the layout of a structure that the specification lets extend this one.
unsafe impl vk::ExtendsDeviceCreateInfo for Bfloat16Features {}

/// Takes out the extensions that show pictures, some of which need each other.
fn drop_windows(extensions: &mut Vec<&'static CStr>) {
    let words = ["surface", "display", "swapchain", "present"];
    extensions.retain(|name| !words.iter().any(|word| name.to_string_lossy().contains(word)));
}

/// An instance that knows of no windows. With them, Mesa looks for a display and complains if there is none.
pub(crate) fn instance(descriptor: &InstanceDescriptor) -> Result<raw::Instance, InstanceError> {
    let headless: Box<raw::CreateInstanceCallback> = Box::new(|wanted| drop_windows(wanted.extensions));
    // SAFETY: the extensions that are left out serve only surfaces, and none is ever made.
    unsafe { raw::Instance::init_with_callback(descriptor, Some(headless)) }
}

/// Opens the device, with the import of host memory where it has that, and `bfloat16` if the profile has.
pub(crate) fn open(
    adapter: &raw::Adapter,
    features: Features,
    limits: &Limits,
    profile: &Profile,
) -> Result<OpenDevice<Api>, DeviceError> {
    let imports = adapter.physical_device_capabilities().supports_extension(external_memory_host::NAME);
    let instance = adapter.shared_instance().raw_instance();
    // SAFETY: this only reads the properties of a live device.
    let families =
        unsafe { instance.get_physical_device_queue_family_properties(adapter.raw_physical_device()) };
    // Such a queue starts work sooner, and does not hold up the display.
    let only_computes = |family: &vk::QueueFamilyProperties| {
        family.queue_flags & (vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS) == vk::QueueFlags::COMPUTE
    };
    let family = families.iter().position(only_computes).unwrap_or(0) as u32;
    let bfloat16 = profile.matrices_of(Dtype::BF16).map(|_| {
        let kind = vk::StructureType::from_raw(BFLOAT16_NUMBER);
        let (next, dot_products) = (std::ptr::null_mut(), vk::FALSE);
        Box::leak(Box::new(Bfloat16Features {
            kind,
            next,
            scalars: vk::TRUE,
            dot_products,
            matrices: vk::TRUE,
        }))
    });
    let extend: Box<raw::CreateDeviceCallback> = Box::new(move |wanted| {
        drop_windows(wanted.extensions);
        wanted.queue_create_infos[0].queue_family_index = family;
        wanted.extensions.extend(imports.then_some(external_memory_host::NAME));
        if let Some(features) = bfloat16 {
            wanted.extensions.push(BFLOAT16);
            *wanted.create_info = wanted.create_info.push_next(features);
        }
    });
    // SAFETY: the features and limits are the adapter's own, the added extensions and the queue family exist,
    // and nothing is ever drawn or presented.
    unsafe { adapter.open_with_callback(features, limits, &MemoryHints::MemoryUsage, Some(extend)) }
}

/// The fewest and the most threads of a subgroup.
pub(crate) fn subgroup_sizes(about: &AdapterInfo) -> (u32, u32) {
    (about.subgroup_min_size, about.subgroup_max_size)
}

/// Whether a device that has binding arrays can also check the bounds of buffers, which wgpu asks of all.
pub(crate) fn checks_binding_arrays(adapter: &ExposedAdapter<Api>) -> bool {
    let mut indexing = vk::PhysicalDeviceDescriptorIndexingProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut indexing);
    let instance = adapter.adapter.shared_instance().raw_instance();
    // SAFETY: with binding arrays, the device has the extension of the structure that it fills.
    unsafe {
        instance.get_physical_device_properties2(adapter.adapter.raw_physical_device(), &mut properties)
    };
    indexing.robust_buffer_access_update_after_bind == vk::TRUE
}

/// The shapes and the factors of the cooperative matrices with sums in `float32`, on a device that has any.
pub(crate) fn matrices(adapter: &ExposedAdapter<Api>) -> Vec<([u8; 3], Dtype)> {
    let (instance, about) =
        (adapter.adapter.shared_instance(), adapter.adapter.physical_device_capabilities());
    if about.properties().api_version < vk::API_VERSION_1_3 {
        return Vec::new();
    }
    let extension = ash::khr::cooperative_matrix::Instance::new(instance.entry(), instance.raw_instance());
    // SAFETY: the device has the extension.
    let all = unsafe {
        extension.get_physical_device_cooperative_matrix_properties(adapter.adapter.raw_physical_device())
    };
    let usable = |kind: &vk::CooperativeMatrixPropertiesKHR| {
        let dtype = match kind.a_type {
            vk::ComponentTypeKHR::FLOAT32 => Dtype::F32,
            vk::ComponentTypeKHR::FLOAT16 => Dtype::F16,
            other if other.as_raw() == BFLOAT16_NUMBER && about.supports_extension(BFLOAT16) => Dtype::BF16,
            _ => return None,
        };
        let shape = [kind.m_size, kind.n_size, kind.k_size].map(|size| size.try_into().unwrap_or(0));
        let sums = [kind.c_type, kind.result_type] == [vk::ComponentTypeKHR::FLOAT32; 2];
        (sums && kind.b_type == kind.a_type && kind.scope == vk::ScopeKHR::SUBGROUP).then_some((shape, dtype))
    };
    all.iter().flatten().filter_map(usable).collect()
}

/// # Safety
/// As for [`wgpu_hal::Device::create_shader_module`], and the device must have the shader's `matrices`.
pub(crate) unsafe fn shader_module(
    device: &raw::Device,
    descriptor: &ShaderModuleDescriptor,
    shader: NagaShader,
    matrices: Option<Matrices>,
) -> Result<raw::ShaderModule, ShaderError> {
    let words = matrices.map(|matrices| crate::spirv::write(&shader.module, &shader.info, matrices));
    let words = words.transpose().map_err(|cause| ShaderError::Compilation(cause.to_string()))?;
    let input = words.as_deref().map_or(ShaderInput::Naga(shader), ShaderInput::SpirV);
    // SAFETY: the caller's.
    unsafe { device.create_shader_module(descriptor, input) }
}

/// The threads that the device runs at once, if its maker has a way to ask.
pub(crate) fn threads(adapter: &raw::Adapter) -> Option<usize> {
    let has = |name| adapter.physical_device_capabilities().supports_extension(name);
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCorePropertiesAMD::default();
    let mut properties = vk::PhysicalDeviceProperties2::default();
    properties = if has(ash::nv::shader_sm_builtins::NAME) {
        properties.push_next(&mut nvidia)
    } else if has(ash::amd::shader_core_properties::NAME) {
        properties.push_next(&mut amd)
    } else {
        return None;
    };
    let instance = adapter.shared_instance().raw_instance();
    // SAFETY: the device has the extension of the structure that it fills.
    unsafe { instance.get_physical_device_properties2(adapter.raw_physical_device(), &mut properties) };
    let units =
        amd.shader_engine_count * amd.shader_arrays_per_engine_count * amd.compute_units_per_shader_array;
    let threads = nvidia.shader_sm_count * nvidia.shader_warps_per_sm * 32 + units * 2048;
    (threads > 0).then_some(threads as usize)
}

/// The size of the largest heap on the device.
pub(crate) fn memory(device: &raw::Device) -> Option<usize> {
    let instance = device.shared_instance().raw_instance();
    // SAFETY: this only reads the properties of a live device.
    let properties = unsafe { instance.get_physical_device_memory_properties(device.raw_physical_device()) };
    let heaps = properties.memory_heaps_as_slice().iter();
    heaps
        .filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .map(|heap| heap.size as usize)
        .max()
}

/// Vulkan refuses the allocations that it has no room for.
pub(crate) fn working_set(_: &raw::Device) -> Option<usize> {
    None
}

/// Vulkan names only the driver.
pub(crate) fn architecture(_: &raw::Device) -> Option<String> {
    None
}

/// Vulkan has no residency sets.
pub(crate) enum Residency {}
pub(crate) struct Member;

impl Residency {
    pub(crate) fn new(_: &raw::Device, _: &raw::Queue) -> Option<Self> {
        None
    }

    pub(crate) fn member(_: &raw::Buffer) -> Member {
        Member
    }
}

impl ResidencySet for Residency {
    type Buffer = Member;

    fn add(&self, _: &Member) {}
    fn remove(&self, _: &Member) {}
    fn commit(&self) {}
}

/// One barrier over all memory, which costs the device no more than one for each buffer.
///
/// # Safety
/// The encoder must be the device's, and recording.
pub(crate) unsafe fn barrier(device: &raw::Device, encoder: &raw::CommandEncoder, readers: Readers) {
    use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
    let (work, writes) =
        (Stage::COMPUTE_SHADER | Stage::TRANSFER, Access::SHADER_WRITE | Access::TRANSFER_WRITE);
    let (stage, access) = match readers {
        Readers::Device => (work, writes | Access::SHADER_READ | Access::TRANSFER_READ),
        Readers::Host => (Stage::HOST, Access::HOST_READ),
    };
    let all = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(access)];
    // SAFETY: the caller's.
    unsafe {
        let (commands, flags) = (encoder.raw_handle(), vk::DependencyFlags::empty());
        device.raw_device().cmd_pipeline_barrier(commands, work, stage, flags, &all, &[], &[]);
    }
}

/// Submits commands, which order themselves with barriers. wgpu would also chain them to the last with a semaphore.
///
/// # Safety
/// As for [`wgpu_hal::Queue::submit`], and `watch` must be that of the commands.
pub(crate) unsafe fn submit(
    queue: &raw::Queue,
    commands: &raw::CommandBuffer,
    watch: &Watch,
    signal: (&raw::Fence, u64),
) -> Result<(), DeviceError> {
    let &raw::Fence::TimelineSemaphore(semaphore) = signal.0 else {
        // SAFETY: the caller's.
        return unsafe { wgpu_hal::Queue::submit(queue, &[commands], &[], signal) };
    };
    let (buffers, semaphores, values) = ([watch.0], [semaphore], [signal.1]);
    let mut timeline = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
    let work = vk::SubmitInfo::default().command_buffers(&buffers).signal_semaphores(&semaphores);
    // SAFETY: the caller's.
    let outcome = unsafe {
        queue.raw_device().queue_submit(queue.as_raw(), &[work.push_next(&mut timeline)], vk::Fence::null())
    };
    outcome.map_err(|status| match status {
        vk::Result::ERROR_DEVICE_LOST => DeviceError::Lost,
        vk::Result::ERROR_OUT_OF_HOST_MEMORY | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => {
            DeviceError::OutOfMemory
        }
        _ => DeviceError::Unexpected,
    })
}

/// A command buffer. It need not be asked how it ended, as its fence reports a failure.
pub(crate) struct Watch(vk::CommandBuffer);

impl Watch {
    pub(crate) fn new(encoder: &raw::CommandEncoder) -> Self {
        // SAFETY: the handle is never destroyed through this.
        Self(unsafe { encoder.raw_handle() })
    }
}

impl Watched for Watch {
    fn status(&self) -> Status {
        Status::Completed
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
    const HOST: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;
    if !device.enabled_device_extensions().contains(&external_memory_host::NAME) {
        return None;
    }
    let (instance, raw) = (device.shared_instance().raw_instance(), device.raw_device());
    let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    // SAFETY: the extension is enabled, and both structures are valid.
    let types = unsafe {
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut host);
        instance.get_physical_device_properties2(device.raw_physical_device(), &mut properties);
        instance.get_physical_device_memory_properties(device.raw_physical_device())
    };
    let page = host.min_imported_host_pointer_alignment.max(1) as usize;
    let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
    let (pointer, size) = (std::ptr::with_exposed_provenance_mut(pages.start), pages.len() as u64);

    let mut allowed = vk::MemoryHostPointerPropertiesEXT::default();
    let query = external_memory_host::Device::new(instance, raw).fp().get_memory_host_pointer_properties_ext;
    // SAFETY: the pointer is aligned as the device asks.
    unsafe { query(raw.handle(), HOST, pointer, &mut allowed) }.result().ok()?;
    let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST);
    let usage = vk::BufferUsageFlags::STORAGE_BUFFER
        | vk::BufferUsageFlags::TRANSFER_SRC
        | vk::BufferUsageFlags::TRANSFER_DST;
    let description = vk::BufferCreateInfo::default().size(size).usage(usage).push_next(&mut external);

    // SAFETY: the handles are made here, and either destroyed here or given to the result. The caller
    // keeps the pages mapped.
    unsafe {
        let buffer = raw.create_buffer(&description, None).ok()?;
        let usable = allowed.memory_type_bits & raw.get_buffer_memory_requirements(buffer).memory_type_bits;
        let coherent = |index: u32| {
            types.memory_types[index as usize].property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
        };
        let memory = (0..types.memory_type_count)
            .find(|&index| usable >> index & 1 == 1 && coherent(index))
            .and_then(|index| {
                let mut source =
                    vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST).host_pointer(pointer);
                let request =
                    vk::MemoryAllocateInfo::default().allocation_size(size).memory_type_index(index);
                raw.allocate_memory(&request.push_next(&mut source), None).ok()
            });
        if let Some(memory) = memory {
            if raw.bind_buffer_memory(buffer, memory, 0).is_ok() {
                return Some((raw::Buffer::from_raw_managed(buffer, memory, 0, size), pages));
            }
            raw.free_memory(memory, None);
        }
        raw.destroy_buffer(buffer, None);
        None
    }
}
