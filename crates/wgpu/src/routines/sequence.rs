//! Scans.

use unipool_codegen::{WORKGROUP, temporary};
use unipool_ir::{BinaryOp, Dtype, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::Call;
use crate::queue::Recorder;

/// The steps of a scan that one thread takes.
const CHUNK: usize = 256;
/// Those that a workgroup takes at once, where they are neighbours.
const TILE: usize = 4 * WORKGROUP;

#[derive(Clone, Copy)]
pub(super) struct Scan {
    pub op: BinaryOp,
    pub reverse: bool,
    pub inclusive: bool,
}

pub(super) fn scan(
    recorder: &mut Recorder,
    how: Scan,
    axis: usize,
    input: &Operand,
    output: &Operand,
    scratch: &dyn Scratch,
) -> Result<()> {
    let shape = &input.layout.shape;
    let (outer, size, inner) =
        (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product());
    // NVIDIA's driver loses the values of `bool` arrays in workgroup memory.
    let by_groups = inner == 1 && size >= TILE / 8 && input.dtype != Dtype::Bool;
    let fills_device = outer * WORKGROUP >= recorder.device.machine.resident / 4;
    let chunk = if by_groups { TILE * if fills_device { 64 } else { 4 } } else { CHUNK };
    let chunks = size.div_ceil(chunk);
    let pass = |recorder: &mut Recorder, result: &Operand, before: &Operand, totals: bool| {
        let code: &[_] = if by_groups {
            &[include_str!("../shaders/sequence/scan_lines.wgsl")]
        } else {
            &[include_str!("../shaders/sequence/scan.wgsl")]
        };
        let call = (Call::new(recorder, code, input.dtype).folding(Some(how.op)))
            .writes(result)
            .reads(input)
            .reads(before)
            .with(&[("size", size), ("inner", inner), ("chunks", chunks), ("totals", totals.into())])
            .with(&[("reverse", how.reverse.into()), ("inclusive", how.inclusive.into())]);
        if by_groups {
            return call.with(&[("chunk", chunk), ("all_chunks", outer * chunks)]).run(
                recorder,
                outer * chunks,
                1,
            );
        }
        call.each(recorder, outer * chunks * inner)
    };
    let for_chunks = if chunks > 1 { [outer, chunks, inner] } else { [1; 3] };
    let before = temporary(scratch, input.dtype.widened(), &for_chunks)?;
    if chunks > 1 {
        let totals = temporary(scratch, before.dtype, &for_chunks)?;
        pass(recorder, &totals, &before, true)?;
        scan(recorder, Scan { reverse: false, inclusive: false, ..how }, 1, &totals, &before, scratch)?;
    }
    pass(recorder, output, &before, false)
}
