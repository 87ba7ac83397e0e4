//! Memory that kernels can address: the device's, page-locked host memory, and other libraries'.

use std::any::Any;
use std::ptr::NonNull;

use unipool_ir::{Result, ensure, error};
use unipool_runtime::{Memory, Operand};

use crate::device::Device;
use crate::driver::Address;
use crate::heap::Heap;
use crate::registration::Registration;

/// Host memory that every context may use, and that is mapped for the device.
pub(crate) const PORTABLE_AND_MAPPED: u32 = 1 | 2;
const DEVICE_ORDINAL: i32 = 9;

enum Origin {
    Device,
    Heap(&'static Heap),
    Locked,
    Registered { _pages: Registration },
    Borrowed,
}

pub(crate) struct Allocation {
    pub address: Address,
    host: Option<NonNull<u8>>,
    origin: Origin,
    device: &'static Device,
}

// SAFETY: both addresses are valid on any thread for as long as the allocation lives.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Memory for Allocation {
    fn host_address(&self) -> Option<NonNull<u8>> {
        self.host
    }

    fn cuda_address(&self) -> Option<u64> {
        Some(self.address)
    }
}

/// Where the element with index zero lies.
pub(crate) fn address(operand: &Operand) -> Address {
    Allocation::of(operand.memory).address + (operand.layout.offset * operand.dtype.size()) as u64
}

impl Allocation {
    pub(crate) fn of(memory: &dyn Memory) -> &Self {
        (memory as &dyn Any).downcast_ref().expect("operands are in the memory of their back end")
    }

    pub(crate) fn on_device(device: &'static Device, bytes: usize) -> Result<Self> {
        let (_context, mut address) = (device.enter(), 0);
        if let Some(heap) = device.heap()
            && let Some(address) = heap.allocate(bytes)?
        {
            return Ok(Self { address, host: None, origin: Origin::Heap(heap), device });
        }
        // SAFETY: it writes one address.
        let status = unsafe { (device.driver.cuMemAlloc_v2)(&mut address, bytes) };
        device.driver.check(status, &format!("allocate {bytes} bytes"))?;
        Ok(Self { address, host: None, origin: Origin::Device, device })
    }

    pub(crate) fn locked(device: &'static Device, bytes: usize) -> Result<Self> {
        // The driver would fill the host's memory before it gave up.
        if bytes >= unipool_runtime::host_memory_size() {
            return Err(error!(Memory, "[cuda] Out of host memory: cannot allocate {bytes} bytes."));
        }
        let (_context, mut host) = (device.enter(), std::ptr::null_mut());
        // SAFETY: it writes one address.
        let status = unsafe { (device.driver.cuMemHostAlloc)(&mut host, bytes, PORTABLE_AND_MAPPED) };
        device.driver.check(status, &format!("allocate {bytes} page-locked bytes"))?;
        // With unified addressing, which all 64-bit drivers have, the two addresses are one.
        Ok(Self {
            address: host.expose_provenance() as u64,
            host: NonNull::new(host),
            origin: Origin::Locked,
            device,
        })
    }

    pub(crate) fn borrowed(device: &'static Device, address: Address) -> Result<Self> {
        let (_context, mut ordinal) = (device.enter(), 0i32);
        // SAFETY: this attribute is one integer.
        let status = unsafe {
            (device.driver.cuPointerGetAttribute)((&raw mut ordinal).cast(), DEVICE_ORDINAL, address)
        };
        device.driver.check(status, "use another library's memory")?;
        ensure!(ordinal == 0, "[cuda] The memory is on device {ordinal}, but only device 0 is used.");
        // A DLPack lender orders its writes before the default stream, which ours do not wait for.
        // SAFETY: the null handle is that stream.
        let status = unsafe { (device.driver.cuStreamSynchronize)(0) };
        device.driver.check(status, "wait for another library's work")?;
        Ok(Self { address, host: None, origin: Origin::Borrowed, device })
    }

    /// An aligned address for kernels that are only compiled.
    pub(crate) fn imaginary(device: &'static Device) -> Self {
        Self { address: 1 << 32, host: None, origin: Origin::Borrowed, device }
    }

    /// # Safety
    /// The bytes must stay valid until the result is dropped.
    pub(crate) unsafe fn registered(
        device: &'static Device,
        host: NonNull<u8>,
        bytes: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (registration, address) = unsafe { Registration::new(device, host, bytes) }?;
        Ok(Self { address, host: Some(host), origin: Origin::Registered { _pages: registration }, device })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (_context, driver) = (self.device.enter(), self.device.driver);
        // SAFETY: the memory came from the matching call, and no work on it is in flight. A failure
        // means that the process is ending or the device is lost.
        unsafe {
            match &self.origin {
                Origin::Device => _ = (driver.cuMemFree_v2)(self.address),
                Origin::Heap(heap) => _ = heap.free(self.address),
                Origin::Locked => self.host.iter().for_each(|host| _ = (driver.cuMemFreeHost)(host.as_ptr())),
                Origin::Registered { .. } | Origin::Borrowed => {}
            }
        }
    }
}
