//! Page-locks host memory that others allocated, so that kernels can read it in place.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use parking_lot::Mutex;
use unipool_ir::{Result, error};

use crate::device::Device;
use crate::driver::Address;
use crate::memory::PORTABLE_AND_MAPPED;

const READ_ONLY: u32 = 8;
/// The most bytes that a kernel loads at once. A load may not span two registered ranges.
const WIDEST_LOAD: usize = 16;

/// The registered ranges by their start: each one's end, and how many use it.
type Ranges = BTreeMap<usize, (usize, usize)>;

/// The driver refuses ranges that overlap, so each registration adds only what is still missing.
static REGISTERED: Mutex<Ranges> = Mutex::new(BTreeMap::new());

/// Keeps some host memory page-locked.
pub(crate) struct Registration {
    device: &'static Device,
    /// Those of its ranges in [`REGISTERED`].
    starts: Vec<usize>,
}

impl Registration {
    /// Also gives the address at which the GPU finds the memory.
    ///
    /// # Safety
    /// The bytes must stay valid until the result is dropped.
    pub(crate) unsafe fn new(
        device: &'static Device,
        host: NonNull<u8>,
        bytes: usize,
    ) -> Result<(Self, Address)> {
        let (_context, driver, start) = (device.enter(), device.driver, host.as_ptr().expose_provenance());
        let refusal = |cause: &str| error!(Runtime, "[cuda] Cannot use host memory in place: {cause}.");
        let mut ranges = REGISTERED.lock();
        let pieces = pieces(&ranges, start..start + bytes);
        if pieces.iter().any(|piece| piece.start > start && !piece.start.is_multiple_of(WIDEST_LOAD)) {
            return Err(refusal("other memory in use starts or ends within it, at an odd place"));
        }
        let mut registration = Self { device, starts: Vec::new() };
        for piece in &pieces {
            // SAFETY: the bytes are valid. A range outlives its registration only for one that overlaps it, and
            // so keeps the same allocation alive.
            let register =
                |flags| unsafe { (driver.cuMemHostRegister_v2)(piece.start, piece.len(), flags) == 0 };
            if ranges.contains_key(&piece.start)
                || register(PORTABLE_AND_MAPPED)
                || register(PORTABLE_AND_MAPPED | READ_ONLY)
            {
                ranges.entry(piece.start).or_insert((piece.end, 0)).1 += 1;
                registration.starts.push(piece.start);
            }
        }
        drop(ranges);

        // A piece that was refused may have been page-locked by its owner.
        let mapped = |byte: usize| {
            let mut address = 0;
            // SAFETY: it writes one address, or fails if the byte is not page-locked.
            (unsafe { (driver.cuMemHostGetDevicePointer_v2)(&mut address, byte, 0) } == 0).then_some(address)
        };
        let mut ends =
            pieces.iter().flat_map(|piece| [piece.start.max(start), piece.end.min(start + bytes) - 1]);
        let in_one_run =
            |first: &Address| ends.all(|byte| mapped(byte) == Some(first + (byte - start) as u64));
        let address = mapped(start).filter(in_one_run).ok_or_else(|| refusal("the driver refuses it"))?;
        Ok((registration, address))
    }
}

/// The registered ranges that overlap `wanted`, and the gaps that they leave in it.
fn pieces(ranges: &Ranges, wanted: Range<usize>) -> Vec<Range<usize>> {
    let (mut pieces, mut end) = (Vec::new(), wanted.end);
    for (&from, &(to, _)) in ranges.range(..wanted.end).rev().take_while(|(_, (to, _))| *to > wanted.start) {
        pieces.extend([to..end, from..to]);
        end = from;
    }
    pieces.push(wanted.start..end);
    pieces.retain(|piece| !piece.is_empty());
    pieces
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (_context, mut ranges) = (self.device.enter(), REGISTERED.lock());
        for start in &self.starts {
            ranges.entry(*start).and_modify(|(_, users)| *users -= 1);
            if ranges[start].1 == 0 {
                ranges.remove(start);
                // SAFETY: it was registered here, and no work on it is in flight.
                unsafe { (self.device.driver.cuMemHostUnregister)(*start) };
            }
        }
    }
}
