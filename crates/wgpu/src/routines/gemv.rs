//! GEMV: products of a few rows with a layer's weights, plain or quantized. Their speed is that of memory.

use unipool_codegen::{Product, WORKGROUP};
use unipool_ir::{Dtype, Format, Mode, Result};
use unipool_runtime::Operand;

use super::call::{Along, Call};
use super::index::{CHECKED, checking};
use super::report::Report;
use crate::device::Device;
use crate::queue::Recorder;

pub(super) const GEMV: &str = include_str!("../shaders/product/gemv.wgsl");
pub(super) const FLOATS: &str = include_str!("../shaders/product/floats.wgsl");
pub(super) const FETCH_FLOATS: &str = include_str!("../shaders/product/fetch_floats.wgsl");
pub(super) const QUANTIZED: &str = include_str!("../shaders/product/quantized.wgsl");
pub(super) const FETCH_QUANTIZED: &str = include_str!("../shaders/product/fetch_quantized.wgsl");
pub(super) const AFFINE: &str = include_str!("../shaders/product/affine.wgsl");
pub(super) const MINIFLOAT: &str = include_str!("../shaders/product/minifloat.wgsl");
/// The most rows that a team takes at once, and its columns.
pub(super) const BLOCK: usize = 4;
/// Beyond this many rows, tiles are faster.
pub(crate) const FEW: usize = 16;
/// The most terms that a team sums.
pub(super) const MOST_TERMS: usize = 1 << 17;

/// The terms that a lane takes at a time.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub terms: usize,
    /// The elements of the matrix that hold them.
    pub stored: usize,
    /// The elements of a row that it loads together.
    pub features: usize,
    format: Option<Format>,
}

impl Chunk {
    pub(super) fn new(dtype: Dtype, format: Option<Format>) -> Self {
        let terms = format.map_or(16 / dtype.size(), |format| format.group_size().min(32));
        match format {
            Some(quantized) => Self { terms, stored: terms * quantized.bits() / 32, features: 8, format },
            None => Self { terms, stored: terms, features: terms, format },
        }
    }

    /// Adds the constants that describe it.
    pub(super) fn declare(self, call: Call<'_>) -> Call<'_> {
        let call = call.constants(&[("QUADS", self.features / 4)]);
        let Some(format) = self.format else { return call };
        call.constants(&[("BITS", format.bits()), ("WORDS", self.stored)])
            .constants(&[("OCTETS", self.terms / 8), ("GROUP", format.group_size())])
    }
}

/// The rows that a team takes, out of `m`.
pub(super) fn band(m: usize) -> usize {
    m.next_power_of_two().min(BLOCK)
}

/// The threads in each of so many teams. Wider ones fill the device, and narrower ones spend less on adding up
/// their lanes.
pub(super) fn lanes(device: &Device, teams: usize, chunks: usize) -> usize {
    (device.machine.resident / teams).max(32).min(chunks).next_power_of_two().min(WORKGROUP)
}

/// Whether [`floats`] is the best way to `product`. Its parallelism comes from the columns alone.
pub(super) fn suits(product: &Product, dtype: Dtype) -> bool {
    let Product { m, n, k, strides: [on_left, on_right], .. } = *product;
    dtype.widened() == Dtype::F32
        && [on_left[1], on_right[0]] == [1, 1]
        && m <= FEW
        && (32..=MOST_TERMS).contains(&k)
        && n >= (k / 256).max(BLOCK)
}

/// Binds the first three operands of a product that [`suits`]. The terms of the sides are on these axes.
pub(super) fn bind<'a>(call: Call<'a>, sides: [(&Operand<'a>, usize); 2], output: &Operand<'a>) -> Call<'a> {
    let along = |axis| Along { axis, length: Chunk::new(output.dtype, None).terms, regular: true };
    let call = call.writes_runs(output, Along::last(output, BLOCK));
    sides.into_iter().fold(call, |call, (side, axis)| call.reads_runs(side, along(axis)))
}

pub(super) fn floats(recorder: &mut Recorder, call: Call, product: &Product, output: &Operand) -> Result<()> {
    let Product { m, n, k, strides: [on_left, on_right], .. } = *product;
    let call = call.with(&[("left_row", on_left[0] as usize), ("right_column", on_right[1] as usize)]);
    run(recorder, call, [output.layout.size() / (m * n), m, n, k], Chunk::new(output.dtype, None))
}

/// The product of `x` with packed `weights`. Where they are stacks, `chosen` has the indices of each product's
/// matrices, and their report.
pub(super) fn quantized(
    recorder: &mut Recorder,
    format: Format,
    x: &Operand,
    weights: &[Operand],
    chosen: Option<(&[Operand], &Report)>,
    output: &Operand,
) -> Result<()> {
    const ONE: &str = include_str!("../shaders/product/one_matrix.wgsl");
    const EXPERTS: &str = include_str!("../shaders/product/experts.wgsl");
    let code: &[_] = match (format.mode(), chosen) {
        (Mode::Affine, None) => &[GEMV, QUANTIZED, FETCH_QUANTIZED, AFFINE, ONE],
        (Mode::Affine, _) => &[GEMV, QUANTIZED, FETCH_QUANTIZED, AFFINE, CHECKED, EXPERTS],
        (_, None) => &[GEMV, QUANTIZED, FETCH_QUANTIZED, MINIFLOAT, ONE],
        _ => &[GEMV, QUANTIZED, FETCH_QUANTIZED, MINIFLOAT, CHECKED, EXPERTS],
    };
    let (&[.., m, n], &[.., k]) = (&output.layout.shape[..], &x.layout.shape[..]) else {
        unreachable!("they are matrices")
    };
    let (packed, chunk) = (&weights[0], Chunk::new(x.dtype, Some(format)));
    let call = (Call::new(recorder, code, x.dtype).writes_runs(output, Along::last(output, BLOCK)))
        .reads_runs(x, Along::last(x, chunk.features))
        .reads_runs(packed, Along::last(packed, chunk.stored))
        .reads(&weights[1])
        // The biases, or what keeps their place.
        .reads(&weights[weights.len() - 1])
        .with(&[("left_row", k)]);
    let call = match chosen {
        Some((indices, report)) => {
            let rows = [x, packed]
                .map(|Operand { layout, .. }| (layout.shape[0], layout.lines_apart().unwrap_or(0) as isize));
            checking(call, indices, rows, report)
        }
        None => call,
    };
    run(recorder, call, [output.layout.size() / (m * n), m, n, k], chunk)
}

fn run(recorder: &mut Recorder, call: Call, [batches, m, n, k]: [usize; 4], chunk: Chunk) -> Result<()> {
    let (bands, teams, chunks) = (batches * m.div_ceil(band(m)), n.div_ceil(BLOCK), k.div_ceil(chunk.terms));
    let lanes = lanes(recorder.device, bands * teams, chunks);
    let across = (teams * lanes).div_ceil(WORKGROUP);
    (chunk.declare(call).constants(&[("ROWS", band(m))]))
        .with(&[("m", m), ("n", n), ("k", k), ("batches", batches)])
        .with(&[("chunks", chunks), ("lanes", lanes), ("across", across)])
        .run(recorder, bands * across, 1)
}
