//! Products of a few rows with a layer's weights, plain or quantized. Their speed is that of memory.

use unipool_codegen::{Product, WORKGROUP};
use unipool_ir::{Dtype, Format, Mode, Result};
use unipool_runtime::Operand;

use super::call::{Along, Call};
use crate::queue::Recorder;

pub(super) const FEW_ROWS: &str = include_str!("../shaders/product/few_rows.wgsl");
pub(super) const MATVEC: &str = include_str!("../shaders/product/matvec.wgsl");
const QUANTIZED: &str = include_str!("../shaders/product/quantized.wgsl");
/// The most rows that a team takes at once, and its columns.
const BLOCK: usize = 4;
/// Beyond this many rows, tiles are faster.
pub(super) const FEW: usize = 16;

/// Whether [`floats`] is the best way to `product`. Its parallelism comes from the columns alone.
pub(super) fn suits(product: &Product, dtype: Dtype) -> bool {
    let Product { m, n, k, strides: [on_left, on_right], .. } = *product;
    dtype.widened() == Dtype::F32
        && [on_left[1], on_right[0]] == [1, 1]
        && m <= FEW
        && (32..=1 << 17).contains(&k)
        && n >= (k / 256).max(BLOCK)
}

/// Binds the first three operands of a product that [`suits`]. The terms of the sides are on these axes.
pub(super) fn bind<'a>(call: Call<'a>, sides: [(&Operand<'a>, usize); 2], output: &Operand<'a>) -> Call<'a> {
    let along = |axis| Along { axis, length: 16 / output.dtype.size(), regular: true };
    let call = call.writes_runs(output, Along::last(output, BLOCK));
    sides.into_iter().fold(call, |call, (side, axis)| call.reads_runs(side, along(axis)))
}

pub(super) fn floats(recorder: &mut Recorder, call: Call, product: &Product, output: &Operand) -> Result<()> {
    let Product { m, n, k, strides: [on_left, on_right], .. } = *product;
    let chunk = 16 / output.dtype.size();
    let call = (call.constants(&[("QUADS", chunk / 4)])).with(&[
        ("k", k),
        ("left_row", on_left[0] as usize),
        ("right_column", on_right[1] as usize),
    ]);
    run(recorder, call, [output.layout.size() / (m * n), m, n], k.div_ceil(chunk))
}

/// The product of `x` with packed `weights`. Where they are stacks, `chosen` has the first row of each
/// product's matrices.
pub(super) fn quantized(
    recorder: &mut Recorder,
    format: Format,
    x: &Operand,
    weights: &[Operand],
    chosen: &[Operand],
    output: &Operand,
) -> Result<()> {
    const AFFINE: &str = include_str!("../shaders/product/affine.wgsl");
    const MINIFLOAT: &str = include_str!("../shaders/product/minifloat.wgsl");
    const ONE: &str = include_str!("../shaders/product/one_matrix.wgsl");
    const EXPERTS: &str = include_str!("../shaders/product/experts.wgsl");
    let code: &[_] = match (format.mode(), chosen) {
        (Mode::Affine, []) => &[FEW_ROWS, QUANTIZED, AFFINE, ONE],
        (Mode::Affine, _) => &[FEW_ROWS, QUANTIZED, AFFINE, EXPERTS],
        (_, []) => &[FEW_ROWS, QUANTIZED, MINIFLOAT, ONE],
        _ => &[FEW_ROWS, QUANTIZED, MINIFLOAT, EXPERTS],
    };
    let (packed, chunk) = (&weights[0], format.group_size().min(32));
    let words = chunk * format.bits() / 32;
    let call = (Call::new(recorder, code, x.dtype).writes_runs(output, Along::last(output, BLOCK)))
        .reads_runs(x, Along::last(x, 8))
        .reads_runs(packed, Along::last(packed, words))
        .reads(&weights[1])
        // The biases, or what keeps their place.
        .reads(&weights[weights.len() - 1])
        .constants(&[("BITS", format.bits()), ("WORDS", words)])
        .constants(&[("OCTETS", chunk / 8), ("CHUNKS", format.group_size() / chunk)]);
    let ([.., m, n], [.., k]) = (&output.layout.shape[..], &x.layout.shape[..]) else {
        unreachable!("they are matrices")
    };
    run(recorder, chosen.iter().fold(call, Call::reads), [output.layout.size() / (m * n), *m, *n], k / chunk)
}

fn run(recorder: &mut Recorder, call: Call, [batches, m, n]: [usize; 3], chunks: usize) -> Result<()> {
    let rows = m.next_power_of_two().min(BLOCK);
    let (bands, teams) = (batches * m.div_ceil(rows), n.div_ceil(BLOCK));
    // Wider teams fill the device, and narrower ones spend less on adding up their lanes.
    let to_fill = recorder.device.machine.resident / (bands * teams);
    let lanes = to_fill.max(32).min(chunks).next_power_of_two().min(WORKGROUP);
    let across = (teams * lanes).div_ceil(WORKGROUP);
    (call.constants(&[("ROWS", rows)]))
        .with(&[
            ("m", m),
            ("n", n),
            ("batches", batches),
            ("chunks", chunks),
            ("lanes", lanes),
            ("across", across),
        ])
        .run(recorder, bands * across, 1)
}
