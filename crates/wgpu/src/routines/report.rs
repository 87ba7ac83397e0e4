//! How shaders report an index out of range: in shared memory, read once they have ended.

use std::sync::Arc;

use parking_lot::Mutex;
use unipool_codegen::reported_index;
use unipool_ir::{Dtype, Layout, Result};
use unipool_runtime::{Memory, Operand, Verdict};

use crate::device::Device;
use crate::memory::{Allocation, Placement};

/// The idle reports of one replayed launch. With any of the device's it would seldom find its bind group again.
pub(crate) struct Spares {
    idle: Mutex<Vec<Allocation>>,
    device: &'static Device,
}

impl Spares {
    pub(crate) fn new(device: &'static Device) -> Arc<Self> {
        Arc::new(Self { idle: Mutex::default(), device })
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        self.device.reports.lock().append(self.idle.get_mut());
    }
}

/// A flag, the index in two words, and the axis's length.
pub(crate) struct Report {
    memory: Option<Allocation>,
    home: Arc<Spares>,
}

impl Report {
    pub(crate) fn new(home: Arc<Spares>) -> Result<Self> {
        let (device, own) = (home.device, home.idle.lock().pop());
        let spare = own.or_else(|| device.reports.lock().pop());
        let memory = spare.map_or_else(|| Allocation::new(device, 64, Placement::Shared), Ok)?;
        let report = Self { memory: Some(memory), home };
        // SAFETY: the memory is mapped and aligned, and no launch is using it.
        unsafe { report.words().write_volatile([0; 4]) };
        Ok(report)
    }

    pub(crate) fn memory(&self) -> &Allocation {
        self.memory.as_ref().expect("a report has its memory until it is dropped")
    }

    fn words(&self) -> *mut [u32; 4] {
        self.memory().host_address().expect("shared memory has an address").as_ptr().cast()
    }

    /// The report as a shader binds it, which must be with atomics.
    pub(super) fn operand(&self) -> Operand<'_> {
        Operand { memory: self.memory(), dtype: Dtype::U32, layout: Layout::contiguous(&[4]) }
    }

    pub(crate) fn verdict(self, signed: bool) -> Verdict {
        Box::new(move || {
            // SAFETY: the memory is mapped and aligned, and the launch has ended.
            let [failed, low, high, length] = unsafe { self.words().read_volatile() };
            if failed == 0 {
                Ok(())
            } else {
                Err(reported_index(u64::from(high) << 32 | u64::from(low), signed, length as usize))
            }
        })
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.home.idle.lock().extend(self.memory.take());
    }
}
