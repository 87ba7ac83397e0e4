//! Products whose matrices, or ranges of terms, are chosen by indices on the device.

use unipool_codegen::{Product, temporary};
use unipool_ir::{AxisSet, Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::{THIN, TILE, arguments, batched, low_rank, module, suits_tensor_cores, tiled};
use crate::arguments::{Gathered, Matmul, Segments};
use crate::launcher::Launcher;
use crate::memory::address;
use crate::report::Report;
use crate::routines::linear::grouped::Grouped;
use crate::routines::linear::tiling::Hardware;
use crate::routines::{IndexPairs, cublas, index, linear};
use crate::source::{File, Module};

/// For products of more rows, cuBLASLt gains more than the copies of their matrices cost.
const MOST_GROUPED_ROWS: usize = 256;
/// The most bytes of gathered matrices that are copied out for cuBLASLt at a time.
const GATHERED_BYTES: usize = 256 << 20;

pub(crate) fn segmented(
    on: Launcher,
    tf32: bool,
    sides: [&Operand; 2],
    segments: &Operand,
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let product = Product::new(&sides[0].layout, &sides[1].layout);
    let segments = Some(Segments { bounds: address(segments), report: report.argument() });
    let arguments = Matmul { segments, ..arguments(&product, sides, output) };
    let module = |file| module(file, sides, output).with("SEGMENTS", true);
    if low_rank::segmented(on, module(File::SegmentedLowRank), sides, output, &arguments)? {
        return Ok(());
    }
    if suits_tensor_cores(on, tf32, output) {
        return on_tensor_cores(on, module(File::MatmulTensor), product.m, output, arguments);
    }
    tiled(on, &module(File::Matmul), &product, output, arguments)
}

pub(crate) fn gathered(
    on: Launcher,
    tf32: bool,
    sides: [&Operand; 2],
    indices: [&Operand; 2],
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let product = Product::new(&sides[0].layout.pick(1..3), &sides[1].layout.pick(1..3));
    let Product { m, n, k, strides: [left, right], .. } = product;
    let pairs = IndexPairs::new(sides, indices, report);
    let gathered =
        Gathered { indices: pairs.argument(), matrix_steps: sides.map(|side| side.layout.strides[0]) };
    let arguments = Matmul { gathered: Some(gathered), ..arguments(&product, sides, output) };
    let module = |file| pairs.module(module(file, sides, output));
    if m < TILE / 2 && low_rank::gathered(on, module(File::GatheredLowRank), sides, output, &arguments)? {
        return Ok(());
    }
    let across = sides[1].layout.is_contiguous();
    let stack = if across {
        sides[1].clone()
    } else {
        Operand { layout: sides[1].layout.pick([0, 2, 1]), ..*sides[1] }
    };
    let each = linear::plain(output.dtype, None, [m, k, n]);
    let all = Grouped {
        each,
        products: pairs.count(),
        sources: sides[0].layout.shape[0],
        matrices: stack.layout.shape[0],
        across,
    };
    let is_contiguous = stack.layout.is_contiguous() && sides[0].layout.is_contiguous();
    let has_tf32 = output.dtype == Dtype::F32 && suits_tensor_cores(on, tf32, output);
    if is_contiguous && !has_tf32 && m <= MOST_GROUPED_ROWS && all.pays(Hardware::of(on.device)) {
        return all.multiply(on, (sides[0], &[stack]), &pairs, output);
    }
    if m.min(n) >= TILE / 2 && output.dtype.is_inexact() && cublas::is_available() {
        return gather_then_multiply(on, tf32, sides, indices, output, report);
    }
    let rows = output.layout.size() / n;
    if (m > THIN || rows >= 2 * THIN * sides[1].layout.shape[0].max(8))
        && suits_tensor_cores(on, tf32, output)
    {
        return on_tensor_cores(on, module(File::MatmulTensor), rows, output, arguments);
    }
    let module = module(File::Matmul);
    if m > THIN {
        return tiled(on, &module, &product, output, arguments);
    }
    let size = output.dtype.size();
    let steps = [k as isize, left[0], right[1], sides[0].layout.strides[0], sides[1].layout.strides[0]];
    let aligned = steps.iter().all(|step| (step.unsigned_abs() * size).is_multiple_of(16))
        && sides.iter().all(|side| address(side).is_multiple_of(16));
    let width = if aligned && left[1] == 1 && right[0] == 1 { 16 / size } else { 1 };
    let blocks = output.layout.size() / n * n.div_ceil(if right[0] == 1 { 8 } else { 32 });
    on.blocks(&module.with("WIDTH", width), c"multiply", blocks, 256, &arguments)
}

/// For matrices so large that tensor cores gain more than the copies cost.
fn gather_then_multiply(
    on: Launcher,
    tf32: bool,
    sides: [&Operand; 2],
    indices: [&Operand; 2],
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let (count, dtype) = (indices[0].layout.size(), output.dtype);
    let indices = [on.contiguous(indices[0])?, on.contiguous(indices[1])?];
    let sizes = sides.map(|side| side.layout.shape[1] * side.layout.shape[2]);
    let at_once = (GATHERED_BYTES / ((sizes[0] + sizes[1]) * dtype.size())).clamp(1, count);
    let copies = [
        temporary(on.scratch, dtype, &[at_once * sizes[0]])?,
        temporary(on.scratch, dtype, &[at_once * sizes[1]])?,
    ];
    let (m, n) = (sides[0].layout.shape[1], sides[1].layout.shape[2]);
    for first in (0..count).step_by(at_once) {
        let count = at_once.min(count - first);
        let fetch = |side: usize| {
            // The copy keeps the order in memory, transposed or not.
            let order = if sides[side].layout.strides[2] == 1 { [0, 1, 2] } else { [0, 2, 1] };
            let source = Operand { layout: sides[side].layout.pick(order), ..*sides[side] };
            let layout = Layout::contiguous(&[count, source.layout.shape[1], source.layout.shape[2]]);
            let (copy, chosen) = (Operand { layout, ..copies[side] }, part(&indices[side], first, &[count]));
            index::gather(on, AxisSet::EMPTY.with(0), &source, &[chosen], &copy, report)
                .map(|()| Operand { layout: copy.layout.pick(order), ..copy })
        };
        batched(on, tf32, [&fetch(0)?, &fetch(1)?], &part(output, first * m * n, &[count, m, n]))?;
    }
    Ok(())
}

/// The elements of a contiguous operand from `first` on.
fn part<'a>(operand: &Operand<'a>, first: usize, shape: &[usize]) -> Operand<'a> {
    Operand {
        layout: Layout { offset: operand.layout.offset + first, ..Layout::contiguous(shape) },
        ..*operand
    }
}

/// A block takes its rows from one `stack` of so many.
fn on_tensor_cores(
    on: Launcher,
    module: Module,
    stack: usize,
    output: &Operand,
    arguments: Matmul,
) -> Result<()> {
    const SIDE: usize = 128;
    let n = output.layout.shape[output.layout.shape.len() - 1];
    let blocks = output.layout.size() / (stack * n) * stack.div_ceil(SIDE) * n.div_ceil(SIDE);
    on.blocks(&module.with("TENSOR", true), c"multiply", blocks, 256, &Matmul { stack, ..arguments })
}
