//! Streams, and the events that mark points in them.

use std::time::{Duration, Instant};

use unipool_ir::Result;
use unipool_runtime::Fence;

use crate::device::Device;
use crate::driver::{Handle, NOT_READY};

const NON_BLOCKING: u32 = 1;
const WITHOUT_TIMING: u32 = 2;
/// Waking from a sleep takes longer than many kernels, so a wait spins until its event is this old.
const SPIN: Duration = Duration::from_millis(4);

/// A CUDA stream that never waits for the default one, on which other libraries work.
pub(crate) struct Stream {
    pub device: &'static Device,
    pub handle: Handle,
}

impl Stream {
    pub(crate) fn new(device: &'static Device) -> Result<Self> {
        let (_context, mut handle) = (device.enter(), 0);
        // SAFETY: it writes one handle.
        let status = unsafe { (device.driver.cuStreamCreate)(&mut handle, NON_BLOCKING) };
        device.driver.check(status, "make a stream")?;
        Ok(Self { device, handle })
    }

    /// Marks the end of the work so far.
    pub(crate) fn mark(&self) -> Result<Event> {
        let (device, driver, _context) = (self.device, self.device.driver, self.device.enter());
        let mut handle = device.events.lock().pop().unwrap_or(0);
        // SAFETY: the first call writes one handle, and nothing waits on a spare event.
        unsafe {
            if handle == 0 {
                driver.check((driver.cuEventCreate)(&mut handle, WITHOUT_TIMING), "make an event")?;
            }
            let event = Event { device, handle, marked: Instant::now() };
            driver.check((driver.cuEventRecord)(handle, self.handle), "record an event").map(|()| event)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _context = self.device.enter();
        // SAFETY: the handle is ours; the driver lets its work finish.
        unsafe { (self.device.driver.cuStreamDestroy_v2)(self.handle) };
    }
}

pub(crate) struct Event {
    device: &'static Device,
    handle: Handle,
    marked: Instant,
}

impl Event {
    pub(crate) fn block(&self) -> Result<()> {
        self.wait(Duration::MAX).map(drop)
    }
}

impl Fence for Event {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        let (_context, began) = (self.device.enter(), Instant::now());
        loop {
            // SAFETY: the event is ours.
            match unsafe { (self.device.driver.cuEventQuery)(self.handle) } {
                NOT_READY if began.elapsed() >= timeout => return Ok(false),
                NOT_READY if self.marked.elapsed() < SPIN => std::hint::spin_loop(),
                NOT_READY => std::thread::sleep(
                    (began.elapsed() / 64).min(Duration::from_millis(1)) + Duration::from_micros(1),
                ),
                status => return self.device.driver.check(status, "finish its work").map(|()| true),
            }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.device.events.lock().push(self.handle);
    }
}
