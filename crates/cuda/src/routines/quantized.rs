//! Products with quantized weights.

use unipool_ir::{Dtype, Format, Layout, Result};
use unipool_runtime::Operand;

use super::matmul;
use super::thin::{self, Weights, with_format};
use crate::arguments::Arguments;
use crate::device::Device;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::report::Report;
use crate::source::{File, Module};

const WARPS: usize = 4;
/// Without tensor cores the weights are read once for each row, of which there may be this many.
const FEW_ROWS: usize = 8;
/// With them, it pays to write out the weights' values for more rows than this.
const MANY_ROWS: usize = 128;
const MOST_GATHERED: usize = u16::MAX as usize;

pub(super) fn supports(device: &Device, operands: &[(Dtype, &Layout)]) -> bool {
    let ((dtype, x), (_, packed)) = (operands[0], operands[1]);
    x.shape[0] <= FEW_ROWS || thin::supports(device, dtype, x, packed)
}

pub(super) fn supports_gathered(device: &Device, operands: &[(Dtype, &Layout)]) -> bool {
    let ((dtype, x), (_, indices), (_, packed)) = (operands[0], operands[1], operands[3]);
    // Each pair reads its matrix by itself, so with many it pays to decode the weights once.
    let is_few = x.shape[1] <= FEW_ROWS && indices.size() <= MOST_GATHERED.min(FEW_ROWS * packed.shape[0]);
    is_few && thin::supports(device, dtype, x, packed)
}

pub(super) fn multiply(on: Launcher, format: Format, inputs: &[Operand], output: &Operand) -> Result<()> {
    let (x, weights) = (&inputs[0], Weights { format: Some(format), parts: &inputs[1..] });
    if !thin::supports(on.device, x.dtype, &x.layout, &inputs[1].layout) {
        return multiply_row_by_row(on, format, inputs, output);
    }
    if x.layout.shape[0] <= MANY_ROWS {
        return thin::multiply(on, x, &weights, None, output);
    }
    let values = weights.decode(on, x.dtype, [output.layout.shape[1], x.layout.shape[1]])?;
    matmul::batched(on, false, [x, &matmul::transposed(&values)], output)
}

pub(super) fn gathered(
    on: Launcher,
    format: Format,
    inputs: &[Operand],
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let weights = Weights { format: Some(format), parts: &inputs[3..] };
    thin::multiply(on, &inputs[0], &weights, Some(([&inputs[1], &inputs[2]], report)), output)
}

fn multiply_row_by_row(on: Launcher, format: Format, inputs: &[Operand], output: &Operand) -> Result<()> {
    let (x, packed) = (&inputs[0], &inputs[1]);
    let (height, depth, width) = (x.layout.shape[0], x.layout.shape[1], packed.layout.shape[0]);
    // More columns to a warp share the work on `x`, as long as there are warps enough to fill the GPU.
    let columns = if 32 * height * width >= on.device.machine.resident { 4 } else { 2 };
    let aligned = [x, packed].iter().all(|operand| address(operand).is_multiple_of(16));
    let module =
        Module::new(File::Quantized, [x, packed, output].map(|operand| operand.layout.size())).of(x.dtype);
    let module = with_format(module, Some(format), aligned).with("COLUMNS", columns);
    let arguments = Arguments::default()
        .arrays([Some(x), Some(packed), inputs.get(2), inputs.get(3), Some(output)])
        .sizes([height, width, depth / format.group_size().min(32)]);
    on.blocks(&module, c"quantized_matmul", height * width.div_ceil(WARPS * columns), 32 * WARPS, &arguments)
}
