//! Gathers and scatters. Both first turn their indices into checked offsets.

use std::sync::Arc;

use unipool_codegen::{as_bits, reported_index, temporary};
use unipool_ir::{AxisSet, Dtype, Layout, ReduceOp, Result};
use unipool_runtime::{Memory, Operand, Scratch, Verdict};

use super::call::Call;
use super::order::ranked;
use crate::device::Device;
use crate::memory::Allocation;
use crate::queue::Recorder;

/// The totals that one thread of a scatter folds.
const FAN: usize = 256;

/// Where a shader reports a bad index: a flag, the index in two words, and the axis's length.
struct Report {
    memory: Option<Allocation>,
    device: Arc<Device>,
}

impl Report {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let spare = device.reports.lock().pop();
        let report = Self {
            memory: Some(spare.map_or_else(|| Allocation::shared(device, 64), Ok)?),
            device: device.clone(),
        };
        // SAFETY: the memory is mapped and aligned, and no launch is using it.
        unsafe { report.words().write_volatile([0; 4]) };
        Ok(report)
    }

    fn memory(&self) -> &Allocation {
        self.memory.as_ref().expect("a report has its memory until it is dropped")
    }

    fn words(&self) -> *mut [u32; 4] {
        self.memory().host_address().expect("shared memory has an address").as_ptr().cast()
    }

    fn verdict(self, signed: bool) -> Verdict {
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
        self.device.reports.lock().extend(self.memory.take());
    }
}

/// The offset in `indexed` of the slice at each position of the indices.
fn resolve<'a>(
    recorder: &mut Recorder,
    indexed: &Layout,
    axes: AxisSet,
    indices: &[Operand],
    scratch: &'a dyn Scratch,
) -> Result<(Operand<'a>, Verdict)> {
    let (positions, signed) = (indices[0].layout.size(), indices[0].dtype.is_signed());
    let (offsets, report) = (temporary(scratch, Dtype::I32, &[positions])?, Report::new(&recorder.device)?);
    for (count, (axis, index)) in axes.iter().zip(indices).enumerate() {
        // Indices are read as words, so that they need no 64-bit integers.
        let words = index.dtype.size() / 4;
        let span = index.layout.span();
        let layout = Layout {
            shape: [span.end - index.layout.offset, index.layout.offset - span.start + 1, words][..].into(),
            strides: [words as isize, -(words as isize), 1][..].into(),
            offset: index.layout.offset * words,
        };
        let call =
            Call::new(recorder, &[include_str!("../shaders/resolve.wgsl")], Dtype::U32).writes(&offsets);
        (call.binds(
            &Operand { memory: report.memory(), dtype: Dtype::U32, layout: Layout::contiguous(&[4]) },
            true,
        ))
        .reads(&Operand { memory: index.memory, dtype: Dtype::U32, layout })
        .walking(&index.layout)
        .with(&[("words", words), ("is_signed", signed.into()), ("continues", count)])
        .with(&[("size", indexed.shape[axis]), ("stride", indexed.strides[axis] as usize)])
        .each(recorder, positions)?;
    }
    Ok((offsets, report.verdict(signed)))
}

fn slice(indexed: &Layout, axes: AxisSet) -> Layout {
    indexed.pick((0..indexed.shape.len()).filter(|&axis| !axes.contains(axis)))
}

pub(super) fn gather(
    recorder: &mut Recorder,
    axes: AxisSet,
    source: &Operand,
    indices: &[Operand],
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<Verdict> {
    let (offsets, verdict) = resolve(recorder, &source.layout, axes, indices, scratch)?;
    let (source, output, slice) = (as_bits(source), as_bits(output), slice(&source.layout, axes));
    let call = Call::new(recorder, &[include_str!("../shaders/gather.wgsl")], source.dtype);
    (call.writes(&output).reads(&source).reads(&offsets).walking(&slice))
        .with(&[("slice", slice.size())])
        .each(recorder, output.layout.size())?;
    Ok(verdict)
}

pub(super) fn scatter(
    recorder: &mut Recorder,
    axes: AxisSet,
    combine: Option<ReduceOp>,
    updates: &Operand,
    indices: &[Operand],
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<Verdict> {
    let (offsets, verdict) = resolve(recorder, &output.layout, axes, indices, scratch)?;
    let [keys, sources] = ranked(recorder, &offsets, scratch)?;
    let [updates, output] =
        [updates, output].map(|operand| if combine.is_some() { operand.clone() } else { as_bits(operand) });
    let (positions, rank, slice) =
        (offsets.layout.size(), indices[0].layout.shape.len(), slice(&output.layout, axes));
    let places = positions * slice.size();
    let totals = temporary(
        scratch,
        output.dtype.widened(),
        &[if combine.is_some() && positions > FAN { places } else { 1 }],
    )?;
    let mut gap = usize::from(combine.is_some());
    loop {
        let last = gap == 0 || gap * FAN >= positions;
        let call = Call::new(recorder, &[include_str!("../shaders/scatter.wgsl")], output.dtype);
        (call
            .folding(combine.map(ReduceOp::combine))
            .writes(&output)
            .writes(&totals)
            .reads(&updates)
            .reads(&keys)
            .reads(&sources))
        .walking(&updates.layout.pick(0..rank))
        .walking(&updates.layout.pick(rank..updates.layout.shape.len()))
        .walking(&slice)
        .with(&[("positions", positions), ("slice", slice.size()), ("gap", gap), ("last", last.into())])
        .each(recorder, places)?;
        if last {
            return Ok(verdict);
        }
        gap *= FAN;
    }
}
