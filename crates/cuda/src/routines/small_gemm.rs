//! Small TF32 products, as of a recurrent layer's state. A call of cuBLASLt costs the host more than one of these costs
//! the GPU, and ends the run of kernels that a CUDA graph replays.

use unipool_ir::{Dtype, Result};
use unipool_runtime::Operand;

use crate::arguments;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

const TILE: usize = 32;
const THREADS: usize = 256;
const MAX_ROWS: usize = 128;
/// One block takes the whole depth.
const MAX_DEPTH: usize = 4096;
/// The most multiply-adds, with the rows rounded up to tiles.
const MAX_WORK: usize = 1 << 27;

/// Runs the product, or returns false if it is not one of these.
pub(super) fn multiply(on: Launcher, tf32: bool, [a, b]: [&Operand; 2], output: &Operand) -> Result<bool> {
    let (&[rows, depth], &[_, columns]) = (&a.layout.shape[..], &b.layout.shape[..]) else {
        return Ok(false);
    };
    let by_columns = b.layout.strides[0] == 1;
    let pitches =
        [a.layout.strides[0], b.layout.strides[usize::from(by_columns)]].map(|pitch| pitch as usize);
    let suits = tf32
        && output.dtype == Dtype::F32
        && on.device.capability >= 80
        && (2..=MAX_ROWS).contains(&rows)
        && depth <= MAX_DEPTH
        && (rows.next_multiple_of(TILE) * depth).saturating_mul(columns) <= MAX_WORK
        && a.layout.strides[1] == 1
        && (by_columns || b.layout.strides[1] == 1)
        && [depth, columns, pitches[0], pitches[1]].iter().all(|length| length.is_multiple_of(4))
        && [a, b, output].iter().all(|operand| address(operand).is_multiple_of(16));
    if !suits {
        return Ok(false);
    }
    let module = Module::new(File::SmallGemm, [a, b].map(|side| side.layout.span().len()));
    let arguments = arguments::SmallGemm {
        output: address(output),
        a: address(a),
        b: address(b),
        rows,
        columns,
        depth,
        a_pitch: pitches[0],
        b_pitch: pitches[1],
    };
    let blocks = [columns.div_ceil(TILE), rows.div_ceil(TILE)];
    on.grid(&module.with("BY_COLUMNS", by_columns), c"multiply", blocks, THREADS, 0, &arguments)
        .map(|()| true)
}
