//! Mixed products of low rank: a large matrix of 16-bit floats is projected onto a few columns, or made from them.

use unipool_codegen::temporary;
use unipool_ir::{AxisSet, Dtype, Expr, Layout, ProgramBuilder, ReduceOp, Result};
use unipool_runtime::Operand;

use super::matmul::transposed;
use crate::arguments::{self, Thin};
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

const MAX_RANK: usize = 32;
const THREADS: usize = 256;
/// The elements that one load or store of the large matrix moves.
const PACK: usize = 8;
/// The depth that a block of `project` takes at once, and so the least for a part of split-K.
const DEPTH: usize = 512;

pub(super) fn supports(device: &Device, tf32: bool, operands: &[(Dtype, &Layout)]) -> bool {
    let is_packed = |layout: &Layout| {
        let whole = |(length, stride): (usize, isize)| if stride == 1 { length } else { stride as usize };
        layout.strides.contains(&1)
            && layout.axes().map(whole).chain([layout.offset]).all(|step| step.is_multiple_of(PACK))
    };
    let (large, rank) = match *operands {
        _ if operands.iter().any(|(_, layout)| layout.shape.len() != 2) => return false,
        [(Dtype::F32, a), (Dtype::F32, _), (Dtype::F16 | Dtype::BF16, output)] => (output, a.shape[1]),
        [(Dtype::F16 | Dtype::BF16, a), (Dtype::F32, b), (Dtype::F32, _)] => (a, b.shape[1]),
        [(Dtype::F32, a), (Dtype::F16 | Dtype::BF16, b), (Dtype::F32, _)] => (b, a.shape[0]),
        _ => return false,
    };
    tf32 && device.capability >= 80 && rank <= MAX_RANK && is_packed(large)
}

pub(super) fn multiply(on: Launcher, a: &Operand, b: &Operand, output: &Operand) -> Result<()> {
    match (a.dtype, b.dtype) {
        (Dtype::F32, Dtype::F32) => expand(on, a, b, output),
        (Dtype::F32, _) => project(on, &transposed(b), &transposed(a), &transposed(output)),
        _ => project(on, a, b, output),
    }
}

fn module(large: &Operand, thin: [&Operand; 2], rank: usize) -> Module {
    let reach = [large, thin[0], thin[1]].map(|operand| operand.layout.span().len());
    Module::new(File::LowRank, reach).of(large.dtype).with("TILES", rank.div_ceil(8))
}

fn strides(matrix: &Operand) -> [isize; 2] {
    [0, 1].map(|axis| matrix.layout.strides[axis])
}

fn argument(matrix: &Operand) -> Thin {
    Thin { data: address(matrix), strides: strides(matrix) }
}

fn expand(on: Launcher, a: &Operand, b: &Operand, output: &Operand) -> Result<()> {
    let (rows, rank, columns) = (a.layout.shape[0], a.layout.shape[1], b.layout.shape[1]);
    let arguments =
        arguments::Expand { output: address(output), a: argument(a), b: argument(b), rows, columns, rank };
    let module = module(output, [a, b], rank).with("BY_COLUMNS", false);
    on.threads(&module, c"expand", rows.div_ceil(64) * columns.div_ceil(64) * 32, &arguments)
}

fn project(on: Launcher, x: &Operand, thin: &Operand, output: &Operand) -> Result<()> {
    // Adopted memory can start anywhere.
    let x = &match address(x).is_multiple_of(16) {
        true => x.clone(),
        false if x.layout.strides[1] == 1 => on.padded(x, 1)?,
        false => transposed(&on.padded(&transposed(x), 1)?),
    };
    let (rows, depth, rank) = (x.layout.shape[0], x.layout.shape[1], thin.layout.shape[1]);
    let by_columns = x.layout.strides[1] != 1;
    let blocks = rows.div_ceil(if by_columns { 64 } else { 32 });
    let to_fill = (4 * on.device.multiprocessors / blocks).max(1);
    let depth_of_part = depth.div_ceil(to_fill).next_multiple_of(DEPTH);
    let parts = depth.div_ceil(depth_of_part);
    let totals =
        if parts > 1 { temporary(on.scratch, Dtype::F32, &[parts, rows * rank])? } else { output.clone() };
    let arguments = arguments::Project {
        output: address(&totals),
        x: address(x),
        thin: argument(thin),
        rows,
        depth,
        rank,
        pitch: x.layout.strides[usize::from(by_columns)],
        output_strides: strides(output),
        depth_of_part,
    };
    let module = module(x, [thin, &totals], rank).with("BY_COLUMNS", by_columns);
    on.grid(&module, c"project", [blocks, parts], THREADS, 0, &arguments)?;
    if parts == 1 {
        return Ok(());
    }
    let mut builder = ProgramBuilder::default();
    let part = builder.load(0, Dtype::F32, false);
    let sum = builder.push(Expr::Reduce(ReduceOp::Sum, part), Dtype::F32);
    builder.store(sum, true);
    let flat = Layout { offset: output.layout.offset, ..Layout::contiguous(&[rows * rank]) };
    let output = Operand { layout: flat.broadcast(&totals.layout.shape), ..*output };
    on.fused(&builder.finish(&totals.layout.shape, AxisSet::EMPTY.with(0)), &[totals], &[output])
}
