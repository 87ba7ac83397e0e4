//! What wgpu leaves to Vulkan itself: the size of the device's memory, and importing host memory.

use std::ops::Range;

use ash::ext::external_memory_host;
use ash::vk;
use wgpu::hal::vulkan;

pub(crate) type Api = vulkan::Api;
pub(crate) const API: &str = "vulkan";

/// Opens the device, with the import of host memory where it has that.
pub(crate) fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn std::error::Error>> {
    // SAFETY: the adapter outlives the guard, and nothing of it is destroyed.
    let raw = unsafe { adapter.as_hal::<Api>() }.ok_or("it is no Vulkan device")?;
    let imports = raw.physical_device_capabilities().supports_extension(external_memory_host::NAME);
    let extend: Box<vulkan::CreateDeviceCallback> =
        Box::new(move |wanted| wanted.extensions.extend(imports.then_some(external_memory_host::NAME)));
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = descriptor;
    // SAFETY: the callback only adds a supported extension, and the device is opened as described.
    unsafe {
        let opened =
            raw.open_with_callback(*required_features, required_limits, memory_hints, Some(extend))?;
        Ok(adapter.create_device_from_hal(opened, descriptor)?)
    }
}

/// The size of the largest heap on the device.
pub(crate) fn memory(device: &wgpu::Device) -> Option<usize> {
    // SAFETY: this only reads the properties of a live device.
    let properties = unsafe {
        let raw = device.as_hal::<Api>()?;
        raw.shared_instance().raw_instance().get_physical_device_memory_properties(raw.raw_physical_device())
    };
    let heaps = properties.memory_heaps_as_slice().iter();
    heaps
        .filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .map(|heap| heap.size as usize)
        .max()
}

/// A buffer over the pages that hold `bytes`, and the addresses that it covers.
///
/// # Safety
/// The bytes must stay mapped for as long as the buffer is used.
pub(crate) unsafe fn import(
    device: &vulkan::Device,
    bytes: Range<usize>,
) -> Option<(vulkan::Buffer, Range<usize>)> {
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
                return Some((vulkan::Buffer::from_raw_managed(buffer, memory, 0, size), pages));
            }
            raw.free_memory(memory, None);
        }
        raw.destroy_buffer(buffer, None);
        None
    }
}
