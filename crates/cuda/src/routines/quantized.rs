//! The product of a few rows with quantized weights.

use unipool_ir::{Format, Mode, Result};
use unipool_runtime::Operand;

use crate::memory::address;
use crate::queue::{Arguments, Launcher};
use crate::source::{File, Module};

const WARPS: usize = 4;

pub(crate) fn with_format(module: Module, format: Format, columns: usize, aligned: bool) -> Module {
    let module =
        module.with("BITS", format.bits()).with("GROUP", format.group_size()).with("COLUMNS", columns);
    module.with("AFFINE", u8::from(format.mode() == Mode::Affine)).with("ALIGNED", u8::from(aligned))
}

pub(super) fn multiply(on: Launcher, format: Format, inputs: &[Operand], output: &Operand) -> Result<()> {
    let (x, packed) = (&inputs[0], &inputs[1]);
    let (height, depth, width) = (x.layout.shape[0], x.layout.shape[1], packed.layout.shape[0]);
    // More columns to a warp share the work on `x`, as long as there are warps enough to fill the GPU.
    let columns = if 32 * height * width >= on.stream.device.machine.resident { 4 } else { 2 };
    let aligned = [x, packed].iter().all(|operand| address(operand).is_multiple_of(16));
    let module =
        Module::new(File::Quantized, [x, packed, output].map(|operand| operand.layout.size())).of(x.dtype);
    let arguments = Arguments::default()
        .arrays([Some(x), Some(packed), inputs.get(2), inputs.get(3), Some(output)])
        .sizes([height, width, depth / format.group_size().min(32)]);
    let blocks = height * width.div_ceil(WARPS * columns);
    on.blocks(
        &with_format(module, format, columns, aligned),
        c"quantized_matmul",
        blocks,
        32 * WARPS,
        &arguments,
    )
}
