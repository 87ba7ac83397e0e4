//! Matrix products and convolutions: which kernel takes them, and how it finds their elements.

use unipool_codegen::{ConvProduct, Product, product_as_map, product_as_reduction};
use unipool_ir::{Conv, ConvAxis, ConvRole, Dtype, Format, Layout, Mode, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::{Along, Call};
use super::gemv::{self, AFFINE, FETCH_FLOATS, FLOATS, GEMV, MINIFLOAT};
use super::grouped;
use super::index::resolve_both;
use super::report::Report;
use super::tiles::{ALL_ROWS, Products, can_multiply, multiply, reads_quantized};
use crate::device::Device;
use crate::queue::Recorder;

const MATMUL: &str = include_str!("../shaders/product/matmul.wgsl");
const BATCHED: &str = include_str!("../shaders/product/batched.wgsl");
const GATHERED: &str = include_str!("../shaders/product/gathered.wgsl");
const SEGMENTED: &str = include_str!("../shaders/product/segmented.wgsl");
const COMPLEX: &str = include_str!("../shaders/product/complex.wgsl");
const CONV: &str = include_str!("../shaders/product/conv.wgsl");
const DIRECT_CONV: &str = include_str!("../shaders/product/conv_direct.wgsl");

/// The most results of a group at a pixel, and the most terms of each, for a direct convolution.
const DIRECT_COLUMNS: usize = 4;
const DIRECT_TERMS: usize = 1024;

/// The two sides of a product, each with the axis of its terms.
fn with_terms<'a, 'b>([left, right]: [&'b Operand<'a>; 2]) -> [(&'b Operand<'a>, usize); 2] {
    [(left, left.layout.shape.len() - 1), (right, right.layout.shape.len() - 2)]
}

fn transposed<'a>(operand: &Operand<'a>) -> Operand<'a> {
    let rank = operand.layout.shape.len();
    Operand { layout: operand.layout.pick((0..rank - 2).chain([rank - 1, rank - 2])), ..*operand }
}

pub(super) fn matmul<'a>(
    recorder: &mut Recorder,
    [left, right]: [&Operand<'a>; 2],
    tf32: bool,
    output: &Operand<'a>,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    let product = Product::new(&left.layout, &right.layout);
    if let Some((fused, inputs)) = product_as_map(left, right, output)
        && inputs.len() < recorder.device.bindings()
    {
        return recorder.fused(&fused, &inputs, std::slice::from_ref(output), scratch);
    }
    if product.n == 1 && product.m > 1 {
        return matmul(recorder, [&transposed(right), &transposed(left)], tf32, &transposed(output), scratch);
    }
    let operands = [left, right, output].map(|operand| (operand.dtype, &operand.layout));
    let bindable = output.dtype != Dtype::C64 && can_multiply(recorder.device, &operands, product.k, 0);
    let batches = |call: Call<'a>| call.walking(&product.batch_of(0)).walking(&product.batch_of(1));
    if bindable && gemv::suits(&product, output.dtype) {
        let call = Call::new(recorder, &[GEMV, FLOATS, FETCH_FLOATS, BATCHED], output.dtype);
        let call = batches(gemv::bind(call, with_terms([left, right]), output));
        return gemv::floats(recorder, call, &product, output);
    }
    if !bindable || product.m.min(product.n) <= 4 {
        let (fused, operands) = product_as_reduction(left, right, output);
        return recorder.fused(&fused, &operands[..2], &operands[2..], scratch);
    }
    multiply(recorder, &[ALL_ROWS, MATMUL, BATCHED], dense(&product, tf32, output), output, scratch, |call| {
        batches(strided(call, [left, right], &product, true))
    })
}

pub(super) fn gathered<'a>(
    recorder: &mut Recorder,
    sides: [&Operand<'a>; 2],
    tf32: bool,
    indices: [&Operand; 2],
    output: &Operand<'a>,
    report: &Report,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    let (pairs, each, matrices) =
        (indices[0].layout.size(), sides[0].layout.shape[1], sides[1].layout.shape[0]);
    let operands = [sides[0], sides[1], output].map(|operand| (operand.dtype, &operand.layout));
    // Pairs that fill tiles by themselves need no sorting.
    if each <= gemv::FEW
        && pairs * each > grouped::FEW_ROWS * matrices
        && grouped::can_multiply(recorder.device, &operands, matrices)
    {
        let along_terms = sides[1].layout.strides[1] == 1;
        let weights =
            grouped::Stack { parts: std::slice::from_ref(sides[1]), format: None, along_terms, tf32 };
        return grouped::multiply(recorder, sides[0], weights, indices, output, report, scratch);
    }
    let [left, right] = resolve_both(recorder, sides.map(|side| &side.layout), indices, report, scratch)?;
    let product = Product::new(&sides[0].layout.pick(1..3), &sides[1].layout.pick(1..3));
    if gemv::suits(&product, output.dtype) {
        let call = Call::new(recorder, &[GEMV, FLOATS, FETCH_FLOATS, GATHERED], output.dtype);
        let call = gemv::bind(call, with_terms(sides), output).reads(&left).reads(&right);
        return gemv::floats(recorder, call, &product, output);
    }
    let inputs = |call| strided(call, sides, &product, true).reads(&left).reads(&right);
    if output.dtype == Dtype::C64 {
        return complex(recorder, &[COMPLEX, MATMUL, GATHERED], &product, output, inputs);
    }
    multiply(recorder, &[ALL_ROWS, MATMUL, GATHERED], dense(&product, tf32, output), output, scratch, inputs)
}

pub(super) fn segmented<'a>(
    recorder: &mut Recorder,
    sides: [&Operand<'a>; 2],
    tf32: bool,
    segments: &Operand<'a>,
    output: &Operand<'a>,
    report: &'a Report,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    let product = Product::new(&sides[0].layout, &sides[1].layout);
    let inputs = |call| strided(call, sides, &product, false).reads(segments).updates(&report.operand());
    if output.dtype == Dtype::C64 {
        return complex(recorder, &[COMPLEX, MATMUL, SEGMENTED], &product, output, inputs);
    }
    multiply(recorder, &[ALL_ROWS, MATMUL, SEGMENTED], dense(&product, tf32, output), output, scratch, inputs)
}

fn complex<'a>(
    recorder: &mut Recorder,
    code: &'static [&'static str],
    &Product { m, n, k, .. }: &Product,
    output: &Operand<'a>,
    inputs: impl FnOnce(Call<'a>) -> Call<'a>,
) -> Result<()> {
    let call = inputs(Call::new(recorder, code, Dtype::C64).writes(output));
    call.with(&[("m", m), ("n", n), ("k", k)]).each(recorder, output.layout.size())
}

/// The product of the rows `x` with packed `weights`, which tiles decode as they load them.
pub(super) fn quantized<'a>(
    recorder: &mut Recorder,
    format: Format,
    x: &Operand<'a>,
    weights: &[Operand<'a>],
    output: &Operand<'a>,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    const ONE: &str = include_str!("../shaders/product/one_quantized.wgsl");
    let code: &[_] = match format.mode() {
        Mode::Affine => &[ALL_ROWS, MATMUL, ONE, AFFINE],
        _ => &[ALL_ROWS, MATMUL, ONE, MINIFLOAT],
    };
    let (&[.., m, n], &[.., k]) = (&output.layout.shape[..], &x.layout.shape[..]) else {
        unreachable!("they are matrices")
    };
    let (along_terms, format_of_right) = ([true; 2], Some(format));
    let products = Products {
        batches: 1,
        m,
        n,
        k,
        batch_step: 0,
        row_step: n,
        along_terms,
        format: format_of_right,
        tf32: false,
    };
    multiply(recorder, code, products, output, scratch, |call| {
        let along = Along::last(x, call.run_length());
        reads_quantized(call.reads_runs(x, along), format, weights).with(&[
            ("left_row", k),
            ("left_column", 1),
            ("right_row", 0),
            ("right_column", 0),
        ])
    })
}

fn along_terms(&Product { strides: [on_left, on_right], .. }: &Product) -> [bool; 2] {
    [on_left[1] == 1, on_right[0] == 1]
}

fn dense(product: &Product, tf32: bool, output: &Operand) -> Products {
    let (&Product { m, n, k, .. }, along_terms) = (product, along_terms(product));
    let batches = output.layout.size() / (m * n);
    Products { batches, m, n, k, batch_step: m * n, row_step: n, along_terms, format: None, tf32 }
}

/// Binds the sides for `matmul.wgsl`. With `all_terms` every sum starts at the first term.
fn strided<'a>(call: Call<'a>, sides: [&Operand<'a>; 2], product: &Product, all_terms: bool) -> Call<'a> {
    let [on_left, on_right] = product.strides;
    let (along_terms, length) = (along_terms(product), call.run_length());
    let along = |side: usize| {
        let is_last = along_terms[side] == (side == 0);
        let axis = sides[side].layout.shape.len() - 2 + usize::from(is_last);
        Along { axis, length, regular: all_terms || !along_terms[side] }
    };
    let bind = |call: Call<'a>, side: usize| match sides[side].dtype {
        Dtype::C64 => call.reads(sides[side]),
        _ => call.reads_runs(sides[side], along(side)),
    };
    bind(bind(call, 0), 1)
        .with(&[("left_row", on_left[0] as usize), ("left_column", on_left[1] as usize)])
        .with(&[("right_row", on_right[0] as usize), ("right_column", on_right[1] as usize)])
}

pub(super) fn can_convolve(device: &Device, conv: &Conv, operands: &[(Dtype, &Layout)]) -> bool {
    let product = ConvProduct::new(conv, [0, 1, 2].map(|index| &operands[index].1.shape[..]));
    let reach = |axis: &ConvAxis| axis.output * axis.stride + axis.window * axis.dilation + axis.padding;
    can_multiply(device, operands, product.k, 0) && conv.axes.iter().all(|axis| reach(axis) <= 1 << 30)
}

pub(super) fn convolve<'a>(
    recorder: &mut Recorder,
    conv: &Conv,
    [a, b]: [&Operand<'a>; 2],
    output: &Operand<'a>,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    const NAMES: [[&str; 6]; 3] = [
        ["input0", "window0", "output0", "stride0", "dilation0", "padding0"],
        ["input1", "window1", "output1", "stride1", "dilation1", "padding1"],
        ["input2", "window2", "output2", "stride2", "dilation2", "padding2"],
    ];
    let ConvProduct { m, n, k, channels, filters, batch_step, row_step, axes } =
        ConvProduct::new(conv, [a, b, output].map(|operand| &operand.layout.shape[..]));
    let geometry: Vec<_> = NAMES.into_iter().flatten().zip(axes.into_iter().flatten()).collect();
    // The right side always runs along the channels of a group.
    let (left, right, on_left) = match conv.role {
        ConvRole::Output => (a, b, channels),
        ConvRole::Input => (a, b, filters),
        ConvRole::Weight => (b, a, filters),
    };
    let described = |call: Call<'a>| {
        let strided = conv.role == ConvRole::Input && conv.axes.iter().any(|axis| axis.stride > 1);
        (call.constants(&[
            ("ROLE", conv.role as usize),
            ("RANK", conv.axes.len()),
            ("STRIDED", strided.into()),
        ]))
        .with(&geometry)
        .with(&[("channels", channels), ("filters", filters)])
    };
    if conv.role != ConvRole::Weight && n <= DIRECT_COLUMNS && k <= DIRECT_TERMS {
        let call = Call::new(recorder, &[CONV, DIRECT_CONV], output.dtype);
        return described(call.writes(output).reads(left).reads(right))
            .with(&[("n", n), ("k", k), ("batches", conv.groups)])
            .each(recorder, output.layout.size());
    }
    let (along_terms, tf32) = ([conv.role != ConvRole::Weight, conv.role == ConvRole::Output], conv.tf32);
    let products =
        Products { batches: conv.groups, m, n, k, batch_step, row_step, along_terms, format: None, tf32 };
    multiply(recorder, &[ALL_ROWS, CONV], products, output, scratch, |call| {
        let length = call.run_length();
        let along = |side, neighbours: usize| Along {
            regular: neighbours.is_multiple_of(length),
            ..Along::last(side, length)
        };
        described(call.reads_runs(left, along(left, on_left)).reads_runs(right, along(right, channels)))
    })
}
