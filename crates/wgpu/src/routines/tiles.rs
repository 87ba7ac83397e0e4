//! Lays a batch of products out in tiles, and splits long sums among workgroups.

use unipool_codegen::temporary;
use unipool_ir::{AxisSet, Dtype, Expr, Format, Layout, ProgramBuilder, ReduceOp, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::{Along, Call};
use super::gemv::Chunk;
use super::tiling::Tiling;
use crate::device::Device;
use crate::operand::can_bind;
use crate::queue::Recorder;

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
    /// Whether the neighbouring elements of each side are terms of one sum.
    pub along_terms: [bool; 2],
    /// That of the right side.
    pub format: Option<Format>,
    pub tf32: bool,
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

/// The shaders that fetch and multiply tiles.
pub(super) fn code(cooperative: bool, is_quantized: bool) -> String {
    let [multiplier, either, floats, quantized] = if cooperative {
        [
            include_str!("../shaders/tiles/cooperative.wgsl"),
            include_str!("../shaders/tiles/cooperative_side.wgsl"),
            include_str!("../shaders/tiles/cooperative_floats.wgsl"),
            include_str!("../shaders/tiles/cooperative_quantized.wgsl"),
        ]
    } else {
        [
            include_str!("../shaders/tiles/plain.wgsl"),
            "",
            include_str!("../shaders/tiles/plain_floats.wgsl"),
            include_str!("../shaders/tiles/plain_quantized.wgsl"),
        ]
    };
    // One text serves both sides.
    let side = |name: &str, operand: &str, elements: &str| {
        let text = [either, elements].concat().replace("OPERAND", operand);
        text.replace("side", name).replace("SIDE", &name.to_uppercase())
    };
    let sides =
        side("left", "1", floats) + &side("right", "2", if is_quantized { quantized } else { floats });
    [include_str!("../shaders/tiles/tiles.wgsl"), multiplier, &sides].concat()
}

/// Binds the parts of quantized weights as the right side.
pub(super) fn reads_quantized<'a>(call: Call<'a>, format: Format, parts: &[Operand<'a>]) -> Call<'a> {
    let chunk = Chunk::new(Dtype::F32, Some(format));
    let call = chunk.declare(call).reads_runs(&parts[0], Along::last(&parts[0], chunk.stored));
    // The biases, or what keeps their place.
    call.reads(&parts[1]).reads(&parts[parts.len() - 1])
}

/// Runs tiles.wgsl on what `code` says. `inputs` binds all operands after the result.
pub(super) fn multiply<'a>(
    recorder: &mut Recorder,
    code: &'static [&'static str],
    products: Products,
    output: &Operand<'a>,
    scratch: &'a dyn Scratch,
    inputs: impl FnOnce(Call<'a>) -> Call<'a>,
) -> Result<()> {
    let tiling = Tiling::new(recorder.device, output.dtype, &products);
    multiply_in(tiling, recorder, code, products, output, scratch, inputs)
}

/// The same, in tiles that the caller has chosen.
pub(super) fn multiply_in<'a>(
    tiling: Tiling,
    recorder: &mut Recorder,
    code: &'static [&'static str],
    products: Products,
    output: &Operand<'a>,
    scratch: &'a dyn Scratch,
    inputs: impl FnOnce(Call<'a>) -> Call<'a>,
) -> Result<()> {
    let Products { batches, m, n, k, batch_step, row_step, .. } = products;
    let (dtype, size, tiles) = (output.dtype, output.layout.size(), tiling.count(&products));
    let parts = tiling.parts(&products).min(k / MIN_TERMS).max(k.div_ceil(MAX_TERMS));
    let partial = (parts > 1).then(|| temporary(scratch, dtype.widened(), &[parts, size])).transpose()?;
    let result = partial.as_ref().unwrap_or(output);
    let along = Along { regular: (n | batch_step | row_step).is_multiple_of(4), ..Along::last(result, 4) };
    let call = tiling.declare(Call::new(recorder, code, dtype), recorder.device, &products);
    inputs(call.writes_runs(result, along))
        .with(&[("m", m), ("n", n), ("k", k), ("batches", batches), ("batch_step", batch_step)])
        .with(&[
            ("row_step", row_step),
            ("part_step", size),
            ("chunk", k.div_ceil(parts).next_multiple_of(tiling.step.max(32))),
        ])
        .run(recorder, tiles, parts)?;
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
