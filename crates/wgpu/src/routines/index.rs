//! Gathers and scatters, and the check of indices.

use unipool_codegen::{as_bits, temporary};
use unipool_ir::{AxisSet, Dtype, Layout, ReduceOp, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::Call;
use super::order::ranked;
use super::report::Report;
use crate::memory::Allocation;
use crate::queue::Recorder;

/// The totals that one thread of a scatter folds.
const FAN: usize = 256;

pub(super) const CHECKED: &str = include_str!("../shaders/index/checked.wgsl");

/// Binds the last operands of a shader with [`CHECKED`]: up to two arrays of indices, each with a walk, and the report.
/// `axes` has the length and the stride of what each one indexes.
pub(super) fn checking<'a>(
    mut call: Call<'a>,
    indices: &[Operand<'a>],
    axes: impl IntoIterator<Item = (usize, isize)>,
    report: &'a Report,
) -> Call<'a> {
    let dtype = indices.first().map_or(Dtype::U32, |index| index.dtype);
    // Indices are read as words, so that they need no 64-bit integers.
    let words = dtype.size() / 4;
    for index in indices {
        let span = index.layout.span();
        let layout = Layout {
            shape: [span.end - index.layout.offset, index.layout.offset - span.start + 1, words][..].into(),
            strides: [words as isize, -(words as isize), 1][..].into(),
            offset: index.layout.offset * words,
        };
        call =
            call.reads(&Operand { memory: index.memory, dtype: Dtype::U32, layout }).walking(&index.layout);
    }
    let mut axes = axes.into_iter();
    for [size_name, stride_name] in [["size0", "stride0"], ["size1", "stride1"]] {
        let (size, stride) = axes.next().unwrap_or_default();
        call = call.with(&[(size_name, size), (stride_name, stride as usize)]);
    }
    call.updates(&report.operand()).with(&[("words", words), ("is_signed", dtype.is_signed().into())])
}

/// The offset in `indexed` of the slice at each position of the indices.
fn resolve<'a>(
    recorder: &mut Recorder,
    indexed: &Layout,
    axes: AxisSet,
    indices: &[Operand],
    report: &Report,
    scratch: &'a dyn Scratch,
) -> Result<Operand<'a>> {
    let positions = indices[0].layout.size();
    let offsets = temporary(scratch, Dtype::I32, &[positions])?;
    for (count, (axis, index)) in axes.iter().zip(indices.chunks(1)).enumerate() {
        let call = Call::new(recorder, &[CHECKED, include_str!("../shaders/index/resolve.wgsl")], Dtype::U32);
        checking(call.writes(&offsets), index, [(indexed.shape[axis], indexed.strides[axis])], report)
            .with(&[("continues", count)])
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

/// The same bytes, with so many neighbours on the last axis as one element of `dtype`, if they are laid out for that.
fn merged_into<'a>(operand: &Operand<'a>, dtype: Dtype) -> Option<Operand<'a>> {
    let (count, mut layout) = (dtype.size() / operand.dtype.size(), operand.layout.clone());
    let ((length, _), (step, others)) = layout.shape.split_last_mut().zip(layout.strides.split_last_mut())?;
    let all = others.iter().fold(*length | layout.offset, |all, stride| all | stride.unsigned_abs());
    let is_aligned = Allocation::of(operand.memory).start.is_multiple_of(dtype.size());
    (count > 1 && *step == 1 && all.is_multiple_of(count) && is_aligned).then_some(())?;
    *length /= count;
    others.iter_mut().for_each(|stride| *stride /= count as isize);
    layout.offset /= count;
    Some(Operand { memory: operand.memory, dtype, layout })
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
    let has_lines = !axes.contains(source.layout.shape.len() - 1);
    let wider = [Dtype::C64, Dtype::U32].into_iter().filter(|_| has_lines);
    let mut wider = wider.filter_map(|dtype| merged_into(source, dtype).zip(merged_into(output, dtype)));
    let (source, output) = wider.next().unwrap_or_else(|| (as_bits(source), as_bits(output)));
    let slice = slice(&source.layout, axes);
    let call = Call::new(recorder, &[CHECKED, include_str!("../shaders/index/gather.wgsl")], source.dtype);
    let call = call.writes(&output).reads(&source).walking(&slice);
    let (call, own) = match indices.len() {
        ..=2 => (call, indices),
        _ => (call.reads(&resolve(recorder, &source.layout, axes, indices, report, scratch)?), &[][..]),
    };
    let indexed = axes.iter().map(|axis| (source.layout.shape[axis], source.layout.strides[axis]));
    (checking(call, own, indexed, report).constants(&[("INDICES", own.len())]))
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
