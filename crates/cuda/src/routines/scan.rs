//! Scans.

use unipool_codegen::temporary;
use unipool_ir::{BinaryOp, Result, Scalar};
use unipool_runtime::Operand;

use crate::arguments;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{File, Module};

#[derive(Clone, Copy)]
pub(super) struct Scan {
    pub op: BinaryOp,
    pub reverse: bool,
    pub inclusive: bool,
}

pub(super) fn scan(on: Launcher, how: Scan, axis: usize, input: &Operand, output: &Operand) -> Result<()> {
    let shape = &input.layout.shape;
    let (outer, size, inner): (usize, _, usize) =
        (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product());
    let (kernel, team) = if inner == 1 && size > 32 { (c"scan_rows", 32) } else { (c"scan_columns", 1) };
    // Chunks cost a second read, so they are made only to fill the machine and to bound rounding.
    let to_fill = on.device.machine.resident / (outer * inner * team);
    let shortest = if team > 1 && size > 1 << 14 { 16 * team } else { 64 * team };
    let chunk =
        size.div_ceil(if to_fill >= 4 { 2 * to_fill } else { 1 }).next_multiple_of(shortest).min(1 << 14);
    let chunks = size.div_ceil(chunk);

    let (wide, count) = (input.dtype.widened(), outer * chunks * inner);
    // Eight copies of a logarithm at every step would take seconds to compile.
    let steps = if how.op == BinaryOp::LogAddExp { 2 } else { 8 };
    let module = Module::new(File::Scan, []).of(input.dtype).combining(how.op).with("STEPS", steps);
    let pass = |totals: Option<&Operand>, before: Option<&Operand>| {
        let arguments = arguments::Scan {
            input: address(input),
            out: address(output),
            totals: totals.map_or(0, address),
            before: before.map_or(0, address),
            size,
            inner,
            chunk,
            chunks,
            count,
            reverse: how.reverse,
            inclusive: how.inclusive,
            identity: how.op.identity(wide).map_or(0, Scalar::bits),
        };
        on.threads(&module, kernel, count * team, &arguments)
    };
    if chunks == 1 {
        return pass(None, None);
    }
    let for_chunks = || temporary(on.scratch, wide, &[outer, chunks, inner]);
    let (totals, before) = (for_chunks()?, for_chunks()?);
    pass(Some(&totals), None)?;
    scan(on, Scan { reverse: false, inclusive: false, ..how }, 1, &totals, &before)?;
    pass(None, Some(&before))
}
