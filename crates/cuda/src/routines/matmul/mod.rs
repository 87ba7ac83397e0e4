//! Matrix products.

mod gathered;
mod low_rank;

use std::ops::Range;

use unipool_codegen::{Product, product_as_map, product_as_reduction, temporary};
use unipool_ir::{Dtype, Result};
use unipool_runtime::{Launch, Operand};

pub(super) use self::gathered::{gathered, segmented};
use super::linear::tiling::Hardware;
use super::{cublas, linear, small_gemm};
use crate::arguments::{Matmul, Matrix, TiledResult, Walk, rank};
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

/// The side of the result that one block of our own kernel computes.
pub(super) const TILE: usize = 64;
/// Up to this many rows, a gathered or batched product reads the right matrix once for each.
const THIN: usize = 4;
/// The most multiplications of a thin batch that run as a reduction, which reads a matrix once for each row.
const MOST_REDUCED: usize = 1 << 24;

pub(super) fn multiply(on: Launcher, tf32: bool, launch: Launch) -> Result<()> {
    let [x, right] = launch.inputs else { unreachable!("checked by shape inference") };
    if let (&[rows, depth], &[_, width]) = (&x.layout.shape[..], &right.layout.shape[..]) {
        let inputs = [x.clone(), transposed(right)];
        let hardware = Hardware::of(on.device);
        let is_small = x.dtype == Dtype::F32 && (rows * depth).saturating_mul(width) <= linear::SMALL;
        if (hardware.has_tensor_cores(x.dtype) || is_small) && inputs.iter().all(has_aligned_lines) {
            let product = linear::plain(x.dtype, None, [rows, depth, width]);
            if linear::supports(
                hardware,
                &product,
                &inputs.each_ref().map(|input| (input.dtype, &input.layout)),
            ) {
                return linear::multiply(on, &product, linear::Operands { inputs: &inputs, ..launch.into() });
            }
        }
    }
    if small_gemm::multiply(on, tf32, [x, right], &launch.outputs[0])? {
        return Ok(());
    }
    batched(on, tf32, [x, right], &launch.outputs[0])
}

pub(super) fn batched(on: Launcher, tf32: bool, sides: [&Operand; 2], output: &Operand) -> Result<()> {
    if let Some((fused, inputs)) = product_as_map(sides[0], sides[1], output) {
        return on.fused(&fused, &inputs, std::slice::from_ref(output));
    }
    let product = Product::new(&sides[0].layout, &sides[1].layout);
    // cuBLASLt does not split the terms of a batch, so it leaves the GPU idle where that has few rows.
    let is_sparse = !product.batch.shape.is_empty()
        && product.m.min(product.n) <= THIN
        && output.layout.size().saturating_mul(product.k) <= MOST_REDUCED;
    if product.m.min(product.n) == 1 || is_sparse {
        let (fused, operands) = product_as_reduction(sides[0], sides[1], output);
        return on.fused(&fused, &operands[..2], &operands[2..]);
    }
    if realigned(on, tf32, sides, output)? || cublas::multiply(on, tf32, &product, sides, output)? {
        return Ok(());
    }
    let module = module(File::Matmul, sides, output).with("BATCH_RANK", rank(&product.batch));
    let arguments = Matmul { batches: Some(Walk::new(&product.batch)), ..arguments(&product, sides, output) };
    tiled(on, &module, &product, output, arguments)
}

/// Runs a large product whose lines do not all start at multiples of 16 bytes on copies whose lines do, which
/// is up to four times as fast. False if it is not one of those.
fn realigned(on: Launcher, tf32: bool, [left, right]: [&Operand; 2], output: &Operand) -> Result<bool> {
    let (&[ref batch @ .., m, k], &[.., n]) = (&left.layout.shape[..], &right.layout.shape[..]) else {
        return Ok(false);
    };
    let step = 16 / output.dtype.size();
    let is_aligned = |side: &Operand| {
        let whole = |(length, stride): (usize, isize)| {
            if stride == 1 { length } else { stride as usize }.is_multiple_of(step)
        };
        k.is_multiple_of(step) && address(side).is_multiple_of(16) && side.layout.axes().all(whole)
    };
    // The copies of a batch pay only if each matrix is large and has its own bytes.
    let is_repeated = |side: &Operand| side.layout.axes().any(|(length, stride)| length > 1 && stride == 0);
    let is_large = m.min(n).min(k) >= if batch.is_empty() { 16 } else { 128 }
        && (m * n).saturating_mul(k) >= 1 << 27
        && !is_repeated(left)
        && !is_repeated(right);
    let is_fine = is_aligned(left) && is_aligned(right) && n.is_multiple_of(step);
    if is_fine || !is_large || !suits_tensor_cores(on, tf32, output) {
        return Ok(false);
    }
    let left = if is_aligned(left) { left.clone() } else { on.padded(left, step)? };
    let right = match is_aligned(right) {
        true => right.clone(),
        false => transposed(&on.padded(&transposed(right), step)?),
    };
    let room = if n.is_multiple_of(step) {
        None
    } else {
        Some(temporary(on.scratch, output.dtype, &[batch, &[m, n.next_multiple_of(step)]].concat())?)
    };
    let result = room.as_ref().unwrap_or(output);
    for part in [0..n / step * step, n / step * step..n].into_iter().filter(|part| !part.is_empty()) {
        let [right, result] = [&right, result].map(|matrix| columns(matrix, part.clone()));
        if !cublas::multiply(on, tf32, &Product::new(&left.layout, &right.layout), [&left, &right], &result)?
        {
            return Ok(false);
        }
    }
    room.iter().try_for_each(|room| on.copy(&columns(room, 0..n), output)).map(|()| true)
}

pub(super) fn transposed<'a>(matrix: &Operand<'a>) -> Operand<'a> {
    let rank = matrix.layout.shape.len();
    Operand { layout: matrix.layout.pick((0..rank - 2).chain([rank - 1, rank - 2])), ..*matrix }
}

fn columns<'a>(matrix: &Operand<'a>, range: Range<usize>) -> Operand<'a> {
    let mut layout = matrix.layout.clone();
    let last = layout.shape.len() - 1;
    layout.shape[last] = range.len();
    layout.offset += range.start * layout.strides[last] as usize;
    Operand { layout, ..*matrix }
}

/// Whether the lines of a matrix of floats are contiguous, and start at multiples of 16 bytes.
fn has_aligned_lines(matrix: &Operand) -> bool {
    let strides = &matrix.layout.strides;
    strides[1] == 1 && strides[0] > 0 && strides[0] % 8 == 0 && address(matrix).is_multiple_of(16)
}

fn suits_tensor_cores(on: Launcher, tf32: bool, output: &Operand) -> bool {
    on.device.capability >= 80 && (output.dtype.is_half() || (tf32 && output.dtype == Dtype::F32))
}

fn module(file: File, sides: [&Operand; 2], output: &Operand) -> Module {
    let reach = |operand: &Operand| operand.layout.span().len();
    Module::new(file, [sides[0], sides[1], output].map(reach)).of(output.dtype)
}

fn arguments(product: &Product, sides: [&Operand; 2], output: &Operand) -> Matmul {
    let Product { m, n, k, strides, .. } = *product;
    let matrix = |side: usize| Matrix {
        data: address(sides[side]),
        row_step: strides[side][0],
        column_step: strides[side][1],
    };
    Matmul {
        result: TiledResult { out: address(output), m, n, k, batch_step: m * n, row_step: n },
        sides: [0, 1].map(matrix),
        stack: m,
        gathered: None,
        segments: None,
        batches: None,
    }
}

fn tiled(
    on: Launcher,
    module: &Module,
    product: &Product,
    output: &Operand,
    arguments: Matmul,
) -> Result<()> {
    let Product { m, n, .. } = *product;
    let blocks = output.layout.size() / (m * n) * m.div_ceil(TILE) * n.div_ceil(TILE);
    on.blocks(module, c"multiply", blocks, 256, &arguments)
}
