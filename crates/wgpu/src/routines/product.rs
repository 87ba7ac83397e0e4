//! Matrix products and convolutions, both on the tiled kernel.

use unipool_codegen::{ConvProduct, Product, product_as_reduction};
use unipool_ir::{AxisSet, Conv, ConvRole, Dtype, Layout, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::{Call, fits};
use super::index::resolve;
use super::report::Report;
use crate::device::Device;
use crate::queue::Recorder;

const TILES: &str = include_str!("../shaders/tiles.wgsl");
const MATMUL: &str = include_str!("../shaders/matmul.wgsl");
const TILE: usize = 64;

/// Whether the loop over so many terms runs to its end.
pub(super) fn can_sum(device: &Device, terms: usize) -> bool {
    terms <= if device.software { 1 << 15 } else { 1 << 30 }
}

pub(super) fn matmul(
    recorder: &mut Recorder,
    left: &Operand,
    right: &Operand,
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<()> {
    let (device, product) = (&recorder.device, Product::new(&left.layout, &right.layout));
    let Product { m, n, k, .. } = product;
    let bindable =
        [left, right, output].iter().all(|operand| fits(device, &operand.layout, operand.dtype.size()));
    if m.min(n) <= 4 || output.dtype == Dtype::C64 || !bindable || !can_sum(device, k) {
        let (fused, operands) = product_as_reduction(left, right, output);
        return recorder.fused(&fused, &operands[..2], &operands[2..], scratch);
    }
    let call = Call::new(recorder, &[TILES, MATMUL, include_str!("../shaders/batched.wgsl")], output.dtype);
    let call = call.writes(output).reads(left).reads(right);
    multiply(recorder, call.walking(&product.batch_of(0)).walking(&product.batch_of(1)), &product, output)
}

pub(super) fn gathered(
    recorder: &mut Recorder,
    sides: [&Operand; 2],
    indices: [&Operand; 2],
    output: &Operand,
    report: &Report,
    scratch: &dyn Scratch,
) -> Result<()> {
    let call = Call::new(recorder, &[TILES, MATMUL, include_str!("../shaders/gathered.wgsl")], output.dtype);
    let mut call = call.writes(output).reads(sides[0]).reads(sides[1]);
    for (side, index) in sides.into_iter().zip(indices) {
        call = call.reads(&resolve(
            recorder,
            &side.layout,
            AxisSet::EMPTY.with(0),
            std::slice::from_ref(index),
            report,
            scratch,
        )?);
    }
    multiply(recorder, call, &Product::new(&sides[0].layout.pick(1..3), &sides[1].layout.pick(1..3)), output)
}

pub(super) fn segmented(
    recorder: &mut Recorder,
    [left, right]: [&Operand; 2],
    segments: &Operand,
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let call = Call::new(recorder, &[TILES, MATMUL, include_str!("../shaders/segmented.wgsl")], output.dtype);
    let call = call.writes(output).reads(left).reads(right).reads(segments).binds(&report.operand(), true);
    multiply(recorder, call, &Product::new(&left.layout, &right.layout), output)
}

fn multiply(recorder: &mut Recorder, call: Call, product: &Product, output: &Operand) -> Result<()> {
    let Product { m, n, k, strides: [on_left, on_right], .. } = *product;
    let batches = output.layout.size() / (m * n);
    call.with(&[("m", m), ("n", n), ("k", k), ("batches", batches), ("batch_step", m * n), ("row_step", n)])
        .with(&[("left_row", on_left[0] as usize), ("left_column", on_left[1] as usize)])
        .with(&[("right_row", on_right[0] as usize), ("right_column", on_right[1] as usize)])
        .with(&[
            ("left_along_terms", (on_left[1] == 1).into()),
            ("right_along_terms", (on_right[0] == 1).into()),
        ])
        .run(recorder, batches * m.div_ceil(TILE) * n.div_ceil(TILE))
}

pub(super) fn can_convolve(device: &Device, conv: &Conv, operands: &[(Dtype, &Layout)]) -> bool {
    let product = ConvProduct::new(conv, [0, 1, 2].map(|index| &operands[index].1.shape[..]));
    let reach =
        |axis: &unipool_ir::ConvAxis| axis.output * axis.stride + axis.window * axis.dilation + axis.padding;
    can_sum(device, product.k) && conv.axes.iter().all(|axis| reach(axis) <= 1 << 30)
}

pub(super) fn convolve(
    recorder: &mut Recorder,
    conv: &Conv,
    a: &Operand,
    b: &Operand,
    output: &Operand,
) -> Result<()> {
    const NAMES: [[&str; 6]; 3] = [
        ["input0", "window0", "output0", "stride0", "dilation0", "padding0"],
        ["input1", "window1", "output1", "stride1", "dilation1", "padding1"],
        ["input2", "window2", "output2", "stride2", "dilation2", "padding2"],
    ];
    let ConvProduct { m, n, k, channels, filters, batch_step, row_step, axes } =
        ConvProduct::new(conv, [a, b, output].map(|operand| &operand.layout.shape[..]));
    let geometry: Vec<_> = NAMES.into_iter().flatten().zip(axes.into_iter().flatten()).collect();
    let call = Call::new(recorder, &[TILES, include_str!("../shaders/conv.wgsl")], output.dtype);
    (call.writes(output).reads(a).reads(b).with(&geometry))
        .with(&[
            ("m", m),
            ("n", n),
            ("k", k),
            ("batches", conv.groups),
            ("batch_step", batch_step),
            ("row_step", row_step),
        ])
        .with(&[("channels", channels), ("filters", filters), ("role", conv.role as usize)])
        .with(&[("left_along_terms", (conv.role != ConvRole::Weight).into())])
        .with(&[("right_along_terms", (conv.role == ConvRole::Output).into())])
        .run(recorder, conv.groups * m.div_ceil(TILE) * n.div_ceil(TILE))
}
