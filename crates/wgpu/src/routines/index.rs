//! Gathers and scatters. Both first turn their indices into checked offsets.

use unipool_codegen::{as_bits, temporary};
use unipool_ir::{AxisSet, Dtype, Layout, ReduceOp, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::Call;
use super::order::ranked;
use super::report::Report;
use crate::queue::Recorder;

/// The totals that one thread of a scatter folds.
const FAN: usize = 256;

/// The offset in `indexed` of the slice at each position of the indices.
fn resolve<'a>(
    recorder: &mut Recorder,
    indexed: &Layout,
    axes: AxisSet,
    indices: &[Operand],
    report: &Report,
    scratch: &'a dyn Scratch,
) -> Result<Operand<'a>> {
    let (positions, signed) = (indices[0].layout.size(), indices[0].dtype.is_signed());
    let offsets = temporary(scratch, Dtype::I32, &[positions])?;
    for (count, (axis, index)) in axes.iter().zip(indices).enumerate() {
        // Indices are read as words, so that they need no 64-bit integers.
        let words = index.dtype.size() / 4;
        let span = index.layout.span();
        let layout = Layout {
            shape: [span.end - index.layout.offset, index.layout.offset - span.start + 1, words][..].into(),
            strides: [words as isize, -(words as isize), 1][..].into(),
            offset: index.layout.offset * words,
        };
        let call = Call::new(recorder, &[include_str!("../shaders/index/resolve.wgsl")], Dtype::U32)
            .writes(&offsets);
        (call.updates(&report.operand()))
            .reads(&Operand { memory: index.memory, dtype: Dtype::U32, layout })
            .walking(&index.layout)
            .with(&[("words", words), ("is_signed", signed.into()), ("continues", count)])
            .with(&[("size", indexed.shape[axis]), ("stride", indexed.strides[axis] as usize)])
            .each(recorder, positions)?;
    }
    Ok(offsets)
}

/// The offsets of the chosen matrices in two stacks.
pub(super) fn resolve_both<'a>(
    recorder: &mut Recorder,
    stacks: [&Layout; 2],
    indices: [&Operand; 2],
    report: &Report,
    scratch: &'a dyn Scratch,
) -> Result<[Operand<'a>; 2]> {
    let mut side = |side: usize| {
        resolve(
            recorder,
            stacks[side],
            AxisSet::EMPTY.with(0),
            std::slice::from_ref(indices[side]),
            report,
            scratch,
        )
    };
    Ok([side(0)?, side(1)?])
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
    report: &Report,
    scratch: &dyn Scratch,
) -> Result<()> {
    let offsets = resolve(recorder, &source.layout, axes, indices, report, scratch)?;
    let (source, output, slice) = (as_bits(source), as_bits(output), slice(&source.layout, axes));
    let call = Call::new(recorder, &[include_str!("../shaders/index/gather.wgsl")], source.dtype);
    (call.writes(&output).reads(&source).reads(&offsets).walking(&slice))
        .with(&[("slice", slice.size())])
        .each(recorder, output.layout.size())
}

pub(super) fn scatter(
    recorder: &mut Recorder,
    (axes, combine): (AxisSet, Option<ReduceOp>),
    updates: &Operand,
    indices: &[Operand],
    output: &Operand,
    report: &Report,
    scratch: &dyn Scratch,
) -> Result<()> {
    let offsets = resolve(recorder, &output.layout, axes, indices, report, scratch)?;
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
        let call = Call::new(recorder, &[include_str!("../shaders/index/scatter.wgsl")], output.dtype);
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
            return Ok(());
        }
        gap *= FAN;
    }
}
