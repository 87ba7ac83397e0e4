//! Convolutions: by cuDNN where it can, by our own kernel where not.

use unipool_codegen::{ConvProduct, by_part, temporary};
use unipool_ir::{Conv, ConvAxis, ConvRole, Layout, Result};
use unipool_runtime::Operand;

use super::cudnn;
use super::matmul::TILE;
use crate::arguments::{self, DepthwiseAxis, Divisor, TiledResult};
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

/// The pixels of a line that a thread of a depthwise convolution takes, where they can share their loads.
const RUN: usize = 4;

pub(super) fn convolve(on: Launcher, conv: &Conv, a: &Operand, b: &Operand, result: &Operand) -> Result<()> {
    let parts = by_part(conv.role, [a, b, result]);
    let one_to_one =
        conv.groups > 1 && [a, result].iter().all(|image| image.layout.shape.last() == Some(&conv.groups));
    // Its sums are running totals, which suits only short windows.
    if conv.role != ConvRole::Weight && one_to_one && b.layout.size() / conv.groups <= 1024 {
        return depthwise(on, conv, a, b, result);
    }
    let done = match conv.axes.iter().all(is_symmetric) {
        true => cudnn::convolve(on, conv, parts)?,
        false => cudnn::is_available() && with_written_padding(on, conv, parts)?,
    };
    if done { Ok(()) } else { own_kernel(on, conv, a, b, result) }
}

/// The stretch of the padded input that the windows cover.
fn covered(axis: &ConvAxis) -> usize {
    (axis.output - 1) * axis.stride + (axis.window - 1) * axis.dilation + 1
}

/// Whether the same padding at both ends gives the axis its output, which is all that cuDNN can say.
fn is_symmetric(axis: &ConvAxis) -> bool {
    (covered(axis)..covered(axis) + axis.stride).contains(&(axis.input + 2 * axis.padding))
}

/// Runs cuDNN on a copy of the input that holds its padding.
fn with_written_padding(on: Launcher, conv: &Conv, [input, weight, output]: [&Operand; 3]) -> Result<bool> {
    let mut unpadded = conv.clone();
    let (mut whole, mut shared) = (input.layout.shape.clone(), input.layout.shape.clone());
    for (index, axis) in unpadded.axes.iter_mut().enumerate() {
        (whole[index + 1], shared[index + 1]) =
            (covered(axis), axis.input.min(covered(axis).saturating_sub(axis.padding)));
        *axis = ConvAxis { input: covered(axis), padding: 0, ..*axis };
    }
    let size = whole.iter().try_fold(1usize, |size, &length| size.checked_mul(length));
    if shared.contains(&0) || size.is_none_or(|size| size > 4 * input.layout.size() + (1 << 20)) {
        return Ok(false);
    }
    let padded = temporary(on.scratch, input.dtype, &whole)?;
    let offset = conv
        .axes
        .iter()
        .zip(&padded.layout.strides[1..])
        .map(|(axis, &stride)| axis.padding * stride as usize)
        .sum();
    let inside = Operand {
        layout: Layout { shape: shared.clone(), strides: padded.layout.strides.clone(), offset },
        ..padded
    };
    let used = Operand { layout: Layout { shape: shared, ..input.layout.clone() }, ..*input };
    if conv.role != ConvRole::Input {
        on.clear(&padded)?;
        on.copy(&used, &inside)?;
    }
    let done = cudnn::convolve(on, &unpadded, [&padded, weight, output])?;
    if done && conv.role == ConvRole::Input {
        if used.layout.shape != input.layout.shape {
            on.clear(input)?;
        }
        on.copy(&inside, &used)?;
    }
    Ok(done)
}

/// One filter for each channel, which is bound by memory and ten times slower in cuDNN.
fn depthwise(on: Launcher, conv: &Conv, image: &Operand, weight: &Operand, result: &Operand) -> Result<()> {
    let (channels, size, transposed) = (conv.groups, result.dtype.size(), conv.role == ConvRole::Input);
    let by_tap = Layout {
        offset: weight.layout.offset,
        ..Layout::contiguous(&[channels, weight.layout.size() / channels]).pick([1, 0])
    };
    let taps = temporary(on.scratch, weight.dtype, &by_tap.shape)?;
    on.copy(&Operand { layout: by_tap, ..*weight }, &taps)?;

    let aligned = ((channels * size) | (address(image) | address(result)) as usize).is_multiple_of(16);
    let width = if aligned { 16 / size } else { 1 };
    let last = conv.axes[conv.axes.len() - 1];
    let line = if transposed { last.input } else { last.output };
    let slides = last.dilation == 1 && last.window <= 9 && last.stride <= if transposed { 1 } else { 2 };
    let run = if slides && line >= RUN { RUN } else { 1 };
    let count = result.layout.size() / width / line * line.div_ceil(run);
    let product = ConvProduct::new(conv, [image, weight, result].map(|operand| &operand.layout.shape[..]));
    let axes = std::array::from_fn(|axis| {
        let [input, window, output, stride, dilation, padding] = product.axes[axis];
        let (read, written) = if transposed { (output, input) } else { (input, output) };
        let written = Divisor::new(written.div_ceil([1, 1, run][axis]));
        DepthwiseAxis { written, stride: Divisor::new(stride), read, window, dilation, padding }
    });
    let arguments = arguments::Depthwise {
        image: address(image),
        weight: address(&taps),
        out: address(result),
        packs: Divisor::new(channels / width),
        count,
        line_length: line,
        axes,
    };
    let module = module(File::Depthwise, conv, [image, weight, result]).with("WIDTH", width).with("RUN", run);
    let module = if run > 1 { module.with("TAPS", last.window).with("STEP", last.stride) } else { module };
    on.threads(&module.with("TRANSPOSED", transposed), c"depthwise", count, &arguments)
}

fn module(file: File, conv: &Conv, operands: [&Operand; 3]) -> Module {
    let reaches = conv.axes.iter().map(|axis| covered(axis) + axis.padding + axis.stride);
    Module::new(file, operands.map(|operand| operand.layout.size()).into_iter().chain(reaches))
        .of(operands[0].dtype)
}

fn own_kernel(on: Launcher, conv: &Conv, a: &Operand, b: &Operand, result: &Operand) -> Result<()> {
    let ConvProduct { m, n, k, channels, filters, batch_step, row_step, axes } =
        ConvProduct::new(conv, [a, b, result].map(|operand| &operand.layout.shape[..]));
    let module = module(File::Conv, conv, [a, b, result]).with("ROLE", conv.role as usize);
    let axis = |[input, window, output, stride, dilation, padding]: [usize; 6]| {
        let [input, window, output, stride] = [input, window, output, stride].map(Divisor::new);
        arguments::ConvAxis { input, window, output, stride, dilation, padding }
    };
    let arguments = arguments::Conv {
        result: TiledResult { out: address(result), m, n, k, batch_step, row_step },
        a: address(a),
        b: address(b),
        channels: Divisor::new(channels),
        filters: Divisor::new(filters),
        groups: conv.groups,
        taps: conv.axes.iter().map(|axis| axis.window).product(),
        axes: axes.map(axis),
    };
    on.blocks(&module, c"convolve", conv.groups * m.div_ceil(TILE) * n.div_ceil(TILE), 256, &arguments)
}
