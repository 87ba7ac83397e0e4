//! Gathered and segmented products where one length is a low rank. `matmul_low_rank.cu` says what the terms mean.

use unipool_ir::{Dtype, Result};
use unipool_runtime::Operand;

use crate::arguments::{Matmul, TiledResult};
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::Module;

/// A thread takes this much of the rank at a time, and a block has as many warps.
const RANKS: usize = 8;
const PACK: usize = 4;
/// Each eight of the rank read the large operand again, so for more it pays to use tiles.
const MOST_GATHERED_RANK: usize = 64;
const MOST_SEGMENTED_RANK: usize = 32;
/// From so many rows on, enough warps are left if each expands several. Contracting has fewer warps for a row.
const MANY_ROWS: usize = 2048;
/// The second axis of a grid has room for this much.
const MOST_LENGTH: usize = 1 << 20;

fn is_low(dtype: Dtype, rank: usize, most: usize, length: usize) -> bool {
    (dtype == Dtype::F32 || dtype.is_half())
        && (1..=most).contains(&rank)
        && (2 * rank..MOST_LENGTH).contains(&length)
}

/// Whether an operand can be read in packs along an axis.
fn is_packed(operand: &Operand, axis: usize) -> bool {
    let is_whole = |(other, (length, stride)): (usize, (usize, isize))| match other == axis {
        true => stride == 1 && length.is_multiple_of(PACK),
        false => length == 1 || stride.unsigned_abs().is_multiple_of(PACK),
    };
    address(operand).is_multiple_of((PACK * operand.dtype.size()) as u64)
        && operand.layout.axes().enumerate().all(is_whole)
}

fn with_packs(module: Module, along_length: bool, along_rank: bool) -> Module {
    module.with("PACKS_LONG", along_length).with("PACK", if along_length || along_rank { PACK } else { 1 })
}

/// Whether it ran.
pub(super) fn gathered(
    on: Launcher,
    module: Module,
    [left, right]: [&Operand; 2],
    output: &Operand,
    arguments: &Matmul,
) -> Result<bool> {
    let TiledResult { n, k, .. } = arguments.result;
    if !is_low(output.dtype, n.min(k), MOST_GATHERED_RANK, n.max(k)) {
        return Ok(false);
    }
    let (name, layers, module) = if n < k {
        let along_length = is_packed(left, 2) && is_packed(right, 1);
        (c"contract", n.div_ceil(RANKS), with_packs(module, along_length, is_packed(right, 2)))
    } else {
        let along_length = is_packed(output, output.layout.shape.len() - 1) && is_packed(right, 2);
        (c"expand", n.div_ceil(256), with_packs(module, along_length, is_packed(right, 1)))
    };
    let stack = output.layout.size() / n;
    let rows = if stack >= (if n > k { MANY_ROWS } else { 4 * MANY_ROWS }).max(RANKS * right.layout.shape[0])
    {
        4
    } else {
        1
    };
    let (blocks, arguments) = ([stack.div_ceil(RANKS * rows), layers], Matmul { stack, ..arguments.clone() });
    on.grid(&module.with("ROWS", rows), name, blocks, 32 * RANKS, 0, &arguments).map(|()| true)
}

/// Whether it ran.
pub(super) fn segmented(
    on: Launcher,
    module: Module,
    sides: [&Operand; 2],
    output: &Operand,
    arguments: &Matmul,
) -> Result<bool> {
    let TiledResult { m, n, .. } = arguments.result;
    // The left side's own length is its first axis, and the right side's its second.
    let large = usize::from(n > m);
    if !is_low(output.dtype, m.min(n), MOST_SEGMENTED_RANK, m.max(n))
        || sides[large].layout.strides[large] != 1
    {
        return Ok(false);
    }
    let in_packs = is_packed(sides[large], large);
    let module = with_packs(module, in_packs, false).with("THIN", 1 - large);
    let blocks = [
        output.layout.size() / (m * n) * m.min(n).div_ceil(RANKS),
        m.max(n).div_ceil(if in_packs { 32 * PACK } else { 32 }),
    ];
    on.grid(&module, c"sum_segments", blocks, 32 * RANKS, 0, arguments).map(|()| true)
}
