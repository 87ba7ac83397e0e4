//! Sorting, by merging runs of keys, and searching sorted rows.

use unipool_codegen::{as_bits, temporary};
use unipool_ir::{Dtype, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::Call;
use crate::device::Device;
use crate::operand::can_bind;
use crate::queue::Recorder;

/// The length of the runs that the first pass leaves.
const RUN: usize = 32;
/// Rows of up to this length are one run, which spares the dispatches that merge.
const SHORT_ROW: usize = 256;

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
    let positions = temporary(scratch, Dtype::U32, &input.layout.shape)?;
    Ok([rank(recorder, input, &positions, scratch)?, positions])
}

/// The same, with the positions in the caller's array.
fn rank<'a>(
    recorder: &mut Recorder,
    input: &Operand,
    positions: &Operand,
    scratch: &'a dyn Scratch,
) -> Result<Operand<'a>> {
    let (places, size) = (input.layout.size(), last(input));
    let first_run = if size <= SHORT_ROW { size } else { RUN };
    let merges = size.div_ceil(first_run).next_power_of_two().ilog2() as usize;
    let words = |count| temporary(scratch, Dtype::U32, &[places, count]);
    let keys = words(2)?;
    let spare = if merges > 0 { Some([words(2)?, words(1)?]) } else { None };
    // The passes take turns, so that the last one writes the results.
    let target = |pass: usize| match &spare {
        Some([keys, positions]) if (merges - pass) % 2 == 1 => [keys, positions],
        _ => [&keys, positions],
    };
    let call = Call::new(recorder, &[include_str!("../shaders/order/sort_runs.wgsl")], input.dtype);
    (target(0).into_iter().fold(call, Call::writes).reads(input))
        .with(&[("size", size), ("run", first_run)])
        .each(recorder, places)?;
    for pass in 0..merges {
        let call = Call::new(recorder, &[include_str!("../shaders/order/sort_merge.wgsl")], Dtype::U32);
        let call = target(pass + 1).into_iter().fold(call, Call::writes);
        (target(pass).into_iter().fold(call, Call::reads))
            .with(&[("size", size), ("run", first_run << pass)])
            .each(recorder, places)?;
    }
    Ok(keys)
}

pub(super) fn sort(
    recorder: &mut Recorder,
    indices: bool,
    input: &Operand,
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<()> {
    if indices {
        return rank(recorder, input, output, scratch).map(drop);
    }
    let [_, positions] = ranked(recorder, input, scratch)?;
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
