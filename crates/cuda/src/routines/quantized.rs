//! Products with quantized weights.

use smallvec::SmallVec;
use unipool_ir::{Dtype, Format, Layout, Linear, Result};
use unipool_runtime::{Launch, Operand};

use super::linear::tiling::{Hardware, Tiling};
use super::linear::{self, MOST_ROWS, Operands, grouped};
use super::{IndexPairs, matmul};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::report::Report;

const MOST_GATHERED: usize = u16::MAX as usize;

/// The product of the last two axes of each.
fn product(dtype: Dtype, format: Format, x: &Layout, packed: &Layout) -> Linear {
    let rank = x.shape.len();
    linear::plain(dtype, Some(format), [x.shape[rank - 2], x.shape[rank - 1], packed.shape[rank - 2]])
}

pub(super) fn supports(device: &Device, format: Format, operands: &[(Dtype, &Layout)]) -> bool {
    let (dtype, x) = operands[0];
    Tiling::new(Hardware::of(device), &product(dtype, format, x, operands[1].1), 1).is_some()
}

pub(super) fn supports_gathered(device: &Device, format: Format, operands: &[(Dtype, &Layout)]) -> bool {
    let (dtype, x) = operands[0];
    let count = operands[1].1.size();
    let on = Hardware::of(device);
    let packed = operands[3].1;
    let product = product(dtype, format, x, packed);
    let is_few = x.shape[1] <= MOST_ROWS && count <= MOST_GATHERED;
    grouped::suits(on, &product, count, packed)
        || is_few && on.has_tensor_cores(dtype) && Tiling::new(on, &product, count.max(1)).is_some()
}

pub(super) fn multiply(on: Launcher, format: Format, launch: Launch) -> Result<()> {
    let x = &launch.inputs[0];
    let product = product(x.dtype, format, &x.layout, &launch.inputs[1].layout);
    if product.rows <= MOST_ROWS {
        return linear::multiply(on, &product, launch.into());
    }
    let values = linear::dequantize(on, &product, &launch.inputs[1..])?;
    matmul::batched(on, false, [x, &matmul::transposed(&values)], &launch.outputs[0])
}

pub(super) fn gathered(on: Launcher, format: Format, launch: Launch, report: &Report) -> Result<()> {
    let [x, left, right, weights @ ..] = launch.inputs else { unreachable!("checked by shape inference") };
    let indices = IndexPairs::new([x, &weights[0]], [left, right], report);
    let product = product(x.dtype, format, &x.layout, &weights[0].layout);
    if grouped::suits(Hardware::of(on.device), &product, indices.count(), &weights[0].layout) {
        return grouped::multiply(on, &product, (x, weights), &indices, &launch.outputs[0]);
    }
    // Each product reads its matrix by itself.
    let inputs: SmallVec<[Operand; 4]> = [x].into_iter().chain(weights).cloned().collect();
    let operands =
        Operands { inputs: &inputs, outputs: launch.outputs, settled: 0, gathered: Some(&indices) };
    linear::multiply(on, &product, operands)
}
