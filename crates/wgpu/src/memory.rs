//! Buffers: private, mapped for good, or laid over host memory.
//!
//! wgpu's own mappings keep the GPU out while they last, so shared buffers are made one level below it.

use std::any::Any;
use std::ptr::NonNull;

use unipool_ir::{Error, Result, error};
use unipool_runtime::Memory;
use wgpu::hal::{self, Device as _};
use wgpu::{BufferUsages, BufferUses};

use crate::device::Device;
use crate::native::{self, Api};

const USAGE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);
/// What the runtime expects the start of its memory to be a multiple of.
const ALIGNMENT: usize = 64;

pub(crate) struct Allocation {
    pub buffer: wgpu::Buffer,
    /// Where in the buffer the bytes start.
    pub start: usize,
    host: Option<NonNull<u8>>,
}

// SAFETY: the address is that of a mapping which lasts as long as the buffer, on any thread.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Memory for Allocation {
    fn host_address(&self) -> Option<NonNull<u8>> {
        self.host
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Bind groups that wgpu has not let go of yet would keep it.
        self.buffer.destroy();
    }
}

impl Allocation {
    pub(crate) fn of(memory: &dyn Memory) -> &Self {
        (memory as &dyn Any).downcast_ref().expect("operands are in the memory of their back end")
    }

    pub(crate) fn private(device: &Device, bytes: usize) -> Result<Self> {
        let buffer = device.checked(|| Some(device.raw.create_buffer(&describe(device, bytes, USAGE)?)))?;
        Ok(Self { buffer: buffer.ok_or_else(|| exhausted(bytes))?, start: 0, host: None })
    }

    pub(crate) fn shared(device: &Device, bytes: usize) -> Result<Self> {
        // Asking to write as well would make the CPU's reads uncached.
        let outer = describe(device, bytes + ALIGNMENT, USAGE | BufferUsages::MAP_READ)
            .ok_or_else(|| exhausted(bytes))?;
        let inner = hal::BufferDescriptor {
            label: None,
            size: outer.size,
            usage: BufferUses::MAP_READ
                | BufferUses::STORAGE_READ_WRITE
                | BufferUses::COPY_SRC
                | BufferUses::COPY_DST,
            memory_flags: hal::MemoryFlags::PREFER_COHERENT,
        };
        // SAFETY: the buffer is made on this device as `outer` describes it, and then either destroyed
        // or handed over. The mapping covers it all, with room to align the start.
        unsafe {
            let raw = device.raw.as_hal::<Api>().ok_or_else(|| exhausted(bytes))?;
            let (buffer, _) = raw.create_buffer(&inner).map_err(|_| exhausted(bytes))?;
            let Some(mapping) =
                raw.map_buffer(&buffer, 0..outer.size).ok().filter(|mapping| mapping.is_coherent)
            else {
                raw.destroy_buffer(buffer);
                return Err(error!(
                    Runtime,
                    "[wgpu] {} has no memory that the CPU can share.", device.info.name
                ));
            };
            let buffer = device.checked(|| device.raw.create_buffer_from_hal::<Api>(buffer, &outer))?;
            let start = mapping.ptr.align_offset(ALIGNMENT);
            Ok(Self { buffer, start, host: Some(mapping.ptr.add(start)) })
        }
    }

    /// # Safety
    /// The bytes must stay valid until the result is dropped.
    pub(crate) unsafe fn imported(device: &Device, host: NonNull<u8>, bytes: usize) -> Result<Self> {
        let refused = || error!(Runtime, "[wgpu] {} cannot use this host memory in place.", device.info.name);
        let address = host.as_ptr().expose_provenance();
        let mut outer = describe(device, bytes, USAGE | BufferUsages::MAP_READ).ok_or_else(refused)?;
        // SAFETY: the caller keeps the bytes, and the buffer is made on this device with that size.
        unsafe {
            let raw = device.raw.as_hal::<Api>().ok_or_else(refused)?;
            let (buffer, pages) = native::import(&raw, address..address + bytes).ok_or_else(refused)?;
            outer.size = pages.len() as u64;
            let buffer = device.checked(|| device.raw.create_buffer_from_hal::<Api>(buffer, &outer))?;
            Ok(Self { buffer, start: address - pages.start, host: Some(host) })
        }
    }
}

fn describe(device: &Device, bytes: usize, usage: BufferUsages) -> Option<wgpu::BufferDescriptor<'static>> {
    let size = bytes as u64;
    (size <= device.limits.max_buffer_size).then_some(wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

fn exhausted(bytes: usize) -> Error {
    error!(Memory, "[wgpu] Out of GPU memory: cannot allocate {bytes} bytes in one buffer.")
}
