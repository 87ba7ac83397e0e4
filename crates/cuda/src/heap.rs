//! Device memory from a pool of the driver's.
//!
//! A plain allocation takes hundreds of microseconds, and freeing one waits for all the GPU's work. Programs
//! that clear their cache at every step would pay both each time. The driver takes back what is spare here
//! whenever anything else in the process needs it.

use std::ffi::c_void;

use unipool_ir::Result;

use crate::device::Device;
use crate::driver::{Address, Handle, OUT_OF_MEMORY};
use crate::event::Stream;
use crate::library::functions;

functions! {
    struct Pools in ["libcuda.so.1"], after [];
    fn cuMemPoolCreate(*mut Handle, *const PoolProperties) -> i32;
    fn cuMemPoolSetAttribute(Handle, i32, *const u64) -> i32;
    fn cuMemPoolGetAttribute(Handle, i32, *mut c_void) -> i32;
    fn cuMemPoolTrimTo(Handle, usize) -> i32;
    fn cuMemAllocFromPoolAsync(*mut Address, usize, Handle, Handle) -> i32;
    fn cuMemFreeAsync(Address, Handle) -> i32;
}

/// `CUmemPoolProps`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct PoolProperties {
    allocation_type: i32,
    handle_types: i32,
    location_type: i32,
    location_id: i32,
    security_attributes: usize,
    reserved: [u64; 8],
}

const PINNED: i32 = 1;
const ON_DEVICE: i32 = 1;
const RELEASE_THRESHOLD: i32 = 4;
const RESERVED: i32 = 5;
const USED: i32 = 7;
/// The part of the GPU's memory that may be spare, and so the largest block that comes from here.
const SPARE_SHARE: usize = 32;

pub(crate) struct Heap {
    api: &'static Pools,
    pool: Handle,
    /// Always idle, so that memory can be used on any stream at once.
    stream: Stream,
    most_spare: usize,
}

impl Heap {
    /// `None` if the device has no such pools.
    pub(crate) fn new(device: &'static Device) -> Option<Self> {
        let (api, stream, mut pool) = (Pools::get().ok()?, Stream::new(device).ok()?, 0);
        let properties =
            PoolProperties { allocation_type: PINNED, location_type: ON_DEVICE, ..Default::default() };
        // SAFETY: the first call writes one handle, and the attribute has 64 bits.
        let made = unsafe {
            (api.cuMemPoolCreate)(&mut pool, &properties) == 0
                && (api.cuMemPoolSetAttribute)(pool, RELEASE_THRESHOLD, &u64::MAX) == 0
        };
        made.then_some(Self { api, pool, stream, most_spare: device.info.memory? / SPARE_SHARE })
    }

    /// `None` if it is too large, or there is no room here; the heap then holds nothing spare.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let (driver, mut address) = (self.stream.device.driver, 0);
        if bytes > self.most_spare {
            return Ok(None);
        }
        // SAFETY: it writes one address.
        match unsafe {
            (self.api.cuMemAllocFromPoolAsync)(&mut address, bytes, self.pool, self.stream.handle)
        } {
            OUT_OF_MEMORY => self.trim(0).map(|()| None),
            status => {
                driver.check(status, "allocate memory").and_then(|()| self.settle()).map(|()| Some(address))
            }
        }
    }

    /// # Safety
    /// The address must be from [`Heap::allocate`], and no work on it may be in flight.
    pub(crate) unsafe fn free(&self, address: Address) -> Result<()> {
        let [mut reserved, mut used] = [0usize; 2];
        // SAFETY: the caller's promise, and both attributes have 64 bits.
        unsafe {
            (self.api.cuMemFreeAsync)(address, self.stream.handle);
            (self.api.cuMemPoolGetAttribute)(self.pool, RESERVED, (&raw mut reserved).cast());
            (self.api.cuMemPoolGetAttribute)(self.pool, USED, (&raw mut used).cast());
        }
        if reserved.saturating_sub(used) > self.most_spare {
            self.trim(used + self.most_spare / 2)
        } else {
            Ok(())
        }
    }

    fn trim(&self, bytes: usize) -> Result<()> {
        self.settle()?;
        // SAFETY: the pool is ours.
        self.stream
            .device
            .driver
            .check(unsafe { (self.api.cuMemPoolTrimTo)(self.pool, bytes) }, "free memory")
    }

    fn settle(&self) -> Result<()> {
        let driver = self.stream.device.driver;
        // SAFETY: the stream is ours.
        driver.check(unsafe { (driver.cuStreamSynchronize)(self.stream.handle) }, "allocate memory")
    }
}
