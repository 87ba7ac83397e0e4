//! Products with quantized weights.

use smallvec::SmallVec;
use unipool_ir::{Dtype, Format, Layout, Linear, Result};
use unipool_runtime::{Launch, Operand};

use super::linear::grouped::Grouped;
use super::linear::tiling::{Hardware, MOST_SKINNY_ROWS, Tiling, most_rows};
use super::linear::{self, Operands};
use super::{IndexPairs, matmul};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::report::Report;

const MOST_GATHERED: usize = u16::MAX as usize;

/// The product of the last two axes of each.
fn product(dtype: Dtype, format: Format, x: &Layout, packed: &Layout) -> Linear {
    let rank = x.shape.len();
    linear::plain(dtype, Some(format), [x.shape[rank - 2], x.shape[rank - 1], packed.shape[rank - 2]])
}

pub(super) fn supports(device: &Device, format: Format, operands: &[(Dtype, &Layout)]) -> bool {
    let (dtype, x) = operands[0];
    Tiling::new(Hardware::of(device), &product(dtype, format, x, operands[1].1), None).is_some()
}

/// The gathered products of `x` with a stack of `packed` matrices, which are transposed unless `across`.
fn grouped(
    format: Format,
    (dtype, x): (Dtype, &Layout),
    packed: &Layout,
    products: usize,
    across: bool,
) -> Grouped {
    let width = if across { packed.shape[2] * 32 / format.bits() } else { packed.shape[1] };
    let each = linear::plain(dtype, Some(format), [x.shape[1], x.shape[2], width]);
    Grouped { each, products, sources: x.shape[0], matrices: packed.shape[0], across }
}

/// Whether each product can read its matrix by itself.
fn has_gemv(on: Hardware, all: &Grouped) -> bool {
    let is_few = all.each.rows <= MOST_SKINNY_ROWS && all.products <= MOST_GATHERED;
    is_few && Tiling::new(on, &all.each, Some(all.products.max(1))).is_some()
}

pub(super) fn supports_gathered(device: &Device, format: Format, operands: &[(Dtype, &Layout)]) -> bool {
    let on = Hardware::of(device);
    let all = grouped(format, operands[0], operands[3].1, operands[1].1.size(), false);
    all.is_possible() || has_gemv(on, &all)
}

pub(super) fn supports_untransposed(format: Format, operands: &[(Dtype, &Layout)]) -> bool {
    grouped(format, operands[0], operands[3].1, operands[1].1.size(), true).is_possible()
}

pub(super) fn multiply(on: Launcher, format: Format, launch: Launch) -> Result<()> {
    let x = &launch.inputs[0];
    let product = product(x.dtype, format, &x.layout, &launch.inputs[1].layout);
    if product.rows <= most_rows(on.device.capability) {
        return linear::multiply(on, &product, launch.into());
    }
    let values = linear::dequantize(on, &product, &launch.inputs[1..])?;
    matmul::batched(on, false, [x, &matmul::transposed(&values)], &launch.outputs[0])
}

/// Misaligned codes will be copied, and the other parts must lie as that copy does.
fn aligned_stack<'a>(on: Launcher<'a>, parts: &[Operand<'a>]) -> Result<SmallVec<[Operand<'a>; 3]>> {
    let is_aligned = address(&parts[0]).is_multiple_of(16);
    parts.iter().map(|part| if is_aligned { Ok(part.clone()) } else { on.contiguous(part) }).collect()
}

pub(super) fn gathered(on: Launcher, format: Format, launch: Launch, report: &Report) -> Result<()> {
    let [x, left, right, weights @ ..] = launch.inputs else { unreachable!("checked by shape inference") };
    let weights = &aligned_stack(on, weights)?[..];
    let indices = IndexPairs::new([x, &weights[0]], [left, right], report);
    let all = grouped(format, (x.dtype, &x.layout), &weights[0].layout, indices.count(), false);
    let hardware = Hardware::of(on.device);
    if all.pays(hardware) || !has_gemv(hardware, &all) {
        return all.multiply(on, (x, weights), &indices, &launch.outputs[0]);
    }
    let inputs: SmallVec<[Operand; 4]> = [x].into_iter().chain(weights).cloned().collect();
    let operands =
        Operands { inputs: &inputs, outputs: launch.outputs, settled: 0, gathered: Some(&indices) };
    linear::multiply(on, &all.each, operands)
}

pub(super) fn untransposed(on: Launcher, format: Format, launch: Launch, report: &Report) -> Result<()> {
    let [x, left, right, weights @ ..] = launch.inputs else { unreachable!("checked by shape inference") };
    let weights = &aligned_stack(on, weights)?[..];
    let indices = IndexPairs::new([x, &weights[0]], [left, right], report);
    let all = grouped(format, (x.dtype, &x.layout), &weights[0].layout, indices.count(), true);
    all.multiply(on, (x, weights), &indices, &launch.outputs[0])
}
