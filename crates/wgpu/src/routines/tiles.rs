//! Lays a batch of products out in tiles, and splits long sums among workgroups.

use unipool_codegen::{WORKGROUP, temporary};
use unipool_ir::{AxisSet, Dtype, Expr, Layout, ProgramBuilder, ReduceOp, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::{Along, Call};
use crate::device::Device;
use crate::operand::can_bind;
use crate::queue::Recorder;

pub(super) const TILES: &str = include_str!("../shaders/product/tiles.wgsl");
pub(super) const RIGHT_FLOATS: &str = include_str!("../shaders/product/right_floats.wgsl");
pub(super) const ALL_ROWS: &str = include_str!("../shaders/product/all_rows.wgsl");

/// The most terms that one workgroup adds up, which keeps sums accurate and a software device in its loop.
const MAX_TERMS: usize = 1 << 15;
/// The fewest that are worth a workgroup of their own.
const MIN_TERMS: usize = 256;

/// Products `[m, k] × [k, n]`, whose results lie so far apart.
#[derive(Clone, Copy)]
pub(super) struct Products {
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch_step: usize,
    pub row_step: usize,
}

/// Whether one shader reaches the operands, the last of which is the result of sums of `k` terms, and so
/// many more small ones.
pub(super) fn can_multiply(device: &Device, operands: &[(Dtype, &Layout)], k: usize, more: usize) -> bool {
    let (&(dtype, output), inputs) = operands.split_last().expect("a product has a result");
    let parts = k.div_ceil(MAX_TERMS);
    let results =
        (output.size().saturating_mul(parts), if parts > 1 { dtype.widened() } else { dtype }.size());
    let spans = inputs.iter().map(|(dtype, layout)| (layout.span().len(), dtype.size()));
    device.has(dtype)
        && (dtype != Dtype::C64 || parts == 1 || !device.profile.software)
        && k <= 1 << 30
        && can_bind(device, spans.chain([results]).chain(vec![(1, 4); more]))
}

/// The side of a tile for products of no more rows than that.
pub(super) fn least_side(device: &Device, dtype: Dtype) -> usize {
    device.profile.matrices_for(dtype).map_or(64, |matrices| 8 * matrices.side)
}

/// Runs a shader that starts with [`TILES`]. `inputs` binds all operands after the result.
pub(super) fn multiply<'a>(
    recorder: &mut Recorder,
    code: &'static [&'static str],
    Products { batches, m, n, k, batch_step, row_step }: Products,
    output: &Operand<'a>,
    scratch: &'a dyn Scratch,
    inputs: impl FnOnce(Call<'a>) -> Call<'a>,
) -> Result<()> {
    let (device, dtype, size) = (recorder.device, output.dtype, output.layout.size());
    let tiles = |span: usize| batches * m.div_ceil(64 * span) * n.div_ceil(64 * span);
    // Tiles take so many registers that a quarter of the threads fill the device.
    let enough = device.machine.resident / WORKGROUP / 4;
    let span = match device.profile.matrices_for(dtype) {
        Some(matrices) => matrices.side / 8,
        None if dtype.size() <= 4 && m.min(n) > 64 && tiles(2) >= enough.max(8) => 2,
        None => 1,
    };
    let parts = (enough / tiles(span)).min(k / MIN_TERMS).max(k.div_ceil(MAX_TERMS));
    let partial = (parts > 1).then(|| temporary(scratch, dtype.widened(), &[parts, size])).transpose()?;
    let result = partial.as_ref().unwrap_or(output);
    let along = Along { regular: (n | batch_step | row_step).is_multiple_of(4), ..Along::last(result, 4) };
    inputs(Call::new(recorder, code, dtype).tiled(span).writes_runs(result, along))
        .with(&[("m", m), ("n", n), ("k", k), ("batches", batches), ("batch_step", batch_step)])
        .with(&[
            ("row_step", row_step),
            ("part_step", size),
            ("chunk", k.div_ceil(parts).next_multiple_of(32)),
        ])
        .run(recorder, tiles(span), parts)?;
    partial.map_or(Ok(()), |partial| add_parts(recorder, partial, output, scratch))
}

/// Sums the first axis of `partial` into `output`.
fn add_parts(
    recorder: &mut Recorder,
    partial: Operand,
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<()> {
    let mut builder = ProgramBuilder::default();
    let term = builder.load(0, partial.dtype, false);
    let total = builder.push(Expr::Reduce(ReduceOp::Sum, term), partial.dtype);
    let result = builder.cast(total, output.dtype);
    builder.store(result, true);
    let sum = builder.finish(&partial.layout.shape, AxisSet::EMPTY.with(0));
    let flat = Layout { offset: output.layout.offset, ..Layout::contiguous(&partial.layout.shape[1..]) };
    let output = Operand { layout: flat.broadcast(&partial.layout.shape), ..*output };
    recorder.fused(&sum, &[partial], &[output], scratch)
}
