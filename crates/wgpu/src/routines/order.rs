//! Sorting, by merging runs of keys, and searching sorted rows.

use unipool_codegen::{as_bits, temporary};
use unipool_ir::{Dtype, Fused, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::Call;
use crate::device::Device;
use crate::operand::can_bind;
use crate::queue::Recorder;

/// The length of the runs that the first pass leaves.
const RUN: usize = 32;

fn last(operand: &Operand) -> usize {
    operand.layout.shape.last().copied().unwrap_or(1)
}

/// A sort merges keys of two words, and their positions, from one pair of arrays to another.
pub(super) fn can_sort(device: &Device, size: usize) -> bool {
    can_bind(device, [(2 * size, 4), (size, 4)].repeat(2))
}

/// The keys of each row in order, two words to each, and the positions that they came from.
pub(super) fn ranked<'a>(
    recorder: &mut Recorder,
    input: &Operand,
    scratch: &'a dyn Scratch,
) -> Result<[Operand<'a>; 2]> {
    let (places, size) = (input.layout.size(), last(input));
    let pair = || {
        Ok([
            temporary(scratch, Dtype::U32, &[places, 2])?,
            temporary(scratch, Dtype::U32, &input.layout.shape)?,
        ])
    };
    let (mut sorted, mut spare): ([Operand; 2], _) = (pair()?, None);
    let call = Call::new(recorder, &[include_str!("../shaders/order/sort_runs.wgsl")], input.dtype);
    call.writes(&sorted[0]).writes(&sorted[1]).reads(input).with(&[("size", size)]).each(recorder, places)?;
    for run in (0..).map(|pass| RUN << pass).take_while(|&run| run < size) {
        let merged = spare.map_or_else(pair, Result::Ok)?;
        let call = Call::new(recorder, &[include_str!("../shaders/order/sort_merge.wgsl")], Dtype::U32);
        (call.writes(&merged[0]).writes(&merged[1]).reads(&sorted[0]).reads(&sorted[1]))
            .with(&[("size", size), ("run", run)])
            .each(recorder, places)?;
        spare = Some(std::mem::replace(&mut sorted, merged));
    }
    Ok(sorted)
}

pub(super) fn sort(
    recorder: &mut Recorder,
    indices: bool,
    input: &Operand,
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<()> {
    let [_, positions] = ranked(recorder, input, scratch)?;
    if indices {
        let copy = Fused::copy(&output.layout.shape, Dtype::U32, Dtype::U32);
        return recorder.fused(&copy, &[positions], std::slice::from_ref(output), scratch);
    }
    let (input, output) = (as_bits(input), as_bits(output));
    let call = Call::new(recorder, &[include_str!("../shaders/order/sort_finish.wgsl")], input.dtype);
    call.writes(&output)
        .reads(&input)
        .reads(&positions)
        .with(&[("size", last(&input))])
        .each(recorder, input.layout.size())
}

pub(super) fn search(
    recorder: &mut Recorder,
    right: bool,
    rows: &Operand,
    values: &Operand,
    output: &Operand,
) -> Result<()> {
    let call = Call::new(recorder, &[include_str!("../shaders/order/search.wgsl")], rows.dtype);
    (call.writes(output).reads(rows).reads(values))
        .with(&[("size", last(rows)), ("values", last(values)), ("right", right.into())])
        .each(recorder, values.layout.size())
}
