//! [`Linear`] kernels: one GEMV over all the matrices, with a generated prologue and epilogues.

mod programs;
mod text;

use std::ops::RangeInclusive;

use smallvec::SmallVec;
use unipool_codegen::WORKGROUP;
use unipool_ir::{Branch, Dtype, Expr, Fused, Instruction, Layout, Linear, Mode, Result};
use unipool_runtime::Operand;

pub(super) use self::programs::{Argument, Programs};
use super::call::{Along, Call};
use super::gemv::{self, AFFINE, BLOCK, Chunk, FEW, FLOATS, MINIFLOAT, MOST_TERMS, QUANTIZED};
use crate::device::Device;
use crate::operand::can_bind;
use crate::queue::Recorder;

const LINEAR: &str = include_str!("../../shaders/product/linear.wgsl");

/// The most elements of `x` that fit 32 KiB of workgroup memory, with their padding and the folds' parts.
const MOST_STAGED: usize = 6 << 10;
/// The lanes of a team after a prologue. They are few, so that several teams share its cost.
const LANES_STAGED: RangeInclusive<usize> = 16..=64;
/// The most units that a workgroup takes after one prologue.
const MOST_REPEATS: usize = 8;

fn points(branch: &Branch) -> usize {
    branch.epilogue.shape[1] * branch.epilogue.shape[2]
}

fn kernels(linear: &Linear) -> impl Iterator<Item = &Fused> {
    linear.prologue.iter().chain(linear.branches.iter().map(|branch| &branch.epilogue))
}

pub(crate) fn supports(device: &Device, linear: &Linear, operands: &[(Dtype, &Layout)]) -> bool {
    let Linear { rows, depth, dtype, .. } = *linear;
    let is_known = |step: &Instruction| match step.expr {
        Expr::Reduce(..) => step.dtype == Dtype::F32,
        expr => device.has(step.dtype) && crate::backend::has_function(expr, step.dtype),
    };
    let can_stage = depth.is_multiple_of(8) && gemv::band(rows) * depth <= MOST_STAGED;
    // Its parallelism comes from the columns alone.
    let is_wide = linear.format.is_some() || linear.branches.iter().map(points).sum::<usize>() >= depth / 256;
    dtype.widened() == Dtype::F32
        && ((1..=FEW).contains(&rows) && (1..=MOST_TERMS).contains(&depth) && is_wide)
        && linear.branches.iter().all(|branch| points(branch) > 0)
        && (linear.prologue.is_none() || can_stage)
        && kernels(linear).flat_map(|fused| &fused.program.instructions).all(is_known)
        && can_bind(device, operands.iter().map(|(dtype, layout)| (layout.span().len(), dtype.size())))
}

pub(crate) fn launch(
    recorder: &mut Recorder,
    linear: &Linear,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<()> {
    let (Linear { rows, depth, dtype, format, .. }, device) = (linear, recorder.device);
    let (band, chunk, is_staged) =
        (gemv::band(*rows), Chunk::new(*dtype, *format), linear.prologue.is_some());
    let (bands, chunks) = (rows.div_ceil(band), depth.div_ceil(chunk.terms));
    let teams = |branch: &Branch| points(branch).div_ceil(BLOCK);
    let all_teams = bands * linear.branches.iter().map(teams).sum::<usize>();
    let lanes = gemv::lanes(device, all_teams, chunks);
    let to_fill = (device.machine.resident / 8 / all_teams).next_power_of_two();
    let most = if is_staged { to_fill.clamp(*LANES_STAGED.start(), *LANES_STAGED.end()) } else { WORKGROUP };
    // A team has a lane for each point that it finishes.
    let lanes = lanes.clamp(band * BLOCK, most);
    let first_unit = |branch: usize| -> usize {
        linear.branches[..branch].iter().map(|branch| (teams(branch) * lanes).div_ceil(WORKGROUP)).sum()
    };
    let units = first_unit(linear.branches.len());
    let waves = bands * units * WORKGROUP / device.machine.resident;
    let repeats = if is_staged { waves.clamp(1, MOST_REPEATS) } else { 1 };

    let code: &[_] = match format.map(|format| format.mode()) {
        None => &[LINEAR, FLOATS],
        Some(Mode::Affine) => &[LINEAR, QUANTIZED, AFFINE],
        Some(_) => &[LINEAR, QUANTIZED, MINIFLOAT],
    };
    let call = bind(Call::new(recorder, code, *dtype), linear, chunk, inputs, outputs);
    let constants: SmallVec<[_; 16]> = kernels(linear).flat_map(|fused| &fused.constants).collect();
    let value = |argument| match argument {
        Argument::Stride(operand, axis) => {
            let operand = inputs.get(operand).unwrap_or_else(|| &outputs[operand - inputs.len()]);
            operand.layout.strides[axis] as u32
        }
        Argument::Constant(index, word) => (constants[index].bits() >> (32 * word)) as u32,
        Argument::FirstUnit(branch) => first_unit(branch) as u32,
        Argument::Points(branch) => points(&linear.branches[branch]) as u32,
        Argument::Inner(branch) => linear.branches[branch].epilogue.shape[2] as u32,
        Argument::FirstLine(branch, tap) => linear.branches[branch].taps[tap].first as u32,
        Argument::Step(branch, tap, axis) => linear.branches[branch].taps[tap].steps[axis] as u32,
    };
    let taps = linear.branches.iter().map(|branch| branch.taps.len()).max().unwrap_or(1);
    let staged = if is_staged { (band * depth).next_multiple_of(1024) } else { 0 };
    (chunk.declare(call).constants(&[("ROWS", band), ("TAPS", taps), ("STAGED", staged)]))
        .with(&[("m", *rows), ("k", *depth), ("chunks", chunks)])
        .with(&[("lanes", lanes), ("units", units), ("repeats", repeats)])
        .generating(Programs::new(linear, inputs.len()), value)
        .run(recorder, bands * units.div_ceil(repeats), 1)
}

/// Binds the inputs and then the outputs, in their order.
fn bind<'a>(
    mut call: Call<'a>,
    linear: &Linear,
    chunk: Chunk,
    inputs: &[Operand<'a>],
    outputs: &[Operand<'a>],
) -> Call<'a> {
    let own = linear.prologue_operands();
    // The prologue takes four points at a time.
    let in_quads =
        |operand: &Operand| operand.layout.strides[1] == 1 && operand.dtype.widened() == Dtype::F32;
    for (index, input) in inputs.iter().enumerate() {
        let run = match &linear.prologue {
            None if index == 0 => Some(chunk.features),
            Some(_) if own.inputs.contains(&index) => in_quads(input).then_some(4),
            _ => (0..linear.matrices)
                .any(|matrix| linear.matrix(matrix).start == index)
                .then_some(chunk.stored),
        };
        call = match run {
            Some(length) => call.reads_runs(input, Along::last(input, length)),
            None => call.reads(input),
        };
    }
    for (index, output) in outputs.iter().enumerate() {
        let is_run = own.outputs.contains(&index) && in_quads(output);
        call = if is_run { call.writes_runs(output, Along::last(output, 4)) } else { call.writes(output) };
    }
    call
}
