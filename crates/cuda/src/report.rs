//! How kernels report an index out of range, or a matrix that failed: in a slot of host memory, read once they have ended.

use parking_lot::Mutex;
use unipool_codegen::reported_index;
use unipool_ir::{Error, Result};
use unipool_runtime::Verdict;

use crate::arguments;
use crate::device::Device;
use crate::driver::Address;
use crate::memory::Allocation;

/// The index, and one more than the length of its axis; or two zeros.
type Slot = [u64; 2];

/// The addresses of the slots that are not in use. Their memory is never freed.
static SPARE: Mutex<Vec<Address>> = Mutex::new(Vec::new());

pub(crate) struct Report {
    address: Address,
}

impl Report {
    pub(crate) fn new(device: &'static Device) -> Result<Self> {
        const PAGE: usize = 1 << 14;
        let mut spare = SPARE.lock();
        if spare.is_empty() {
            let start = Box::leak(Box::new(Allocation::locked(device, PAGE)?)).address;
            spare.extend((start..start + PAGE as u64).step_by(size_of::<Slot>()));
        }
        let report = Self { address: spare.pop().expect("slots were just added") };
        // SAFETY: the slot is page-locked memory that nothing else uses.
        unsafe { report.slot().write_volatile([0; 2]) };
        Ok(report)
    }

    pub(crate) fn argument(&self) -> arguments::Report {
        arguments::Report { words: self.address }
    }

    fn slot(&self) -> *mut Slot {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The verdict on indices, which may be `signed`.
    pub(crate) fn verdict(self, signed: bool) -> Verdict {
        self.verdict_with(move |index, length| reported_index(index, signed, length))
    }

    /// Only a verdict hands the slot back: after a failed launch a kernel may yet write to it.
    pub(crate) fn verdict_with(self, describe: impl FnOnce(u64, usize) -> Error + Send + 'static) -> Verdict {
        Box::new(move || {
            // SAFETY: the slot is page-locked memory, and the kernels that write it have ended.
            let [index, beyond] = unsafe { self.slot().read_volatile() };
            SPARE.lock().push(self.address);
            if beyond == 0 { Ok(()) } else { Err(describe(index, beyond as usize - 1)) }
        })
    }
}
