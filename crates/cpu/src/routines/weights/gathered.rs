//! Products with quantized weights that indices choose, one pair after another.

use unipool_ir::{Format, Kernel, Layout, Result, Routine};
use unipool_runtime::{Launch, Operand, Scratch};

use crate::routines::index;

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply_gathered(
    format: Format,
    launch: Launch<'_>,
    scratch: &dyn Scratch,
) -> Result<()> {
    let ([x, left, right, weights @ ..], output) = (launch.inputs, &launch.outputs[0]) else {
        unreachable!("checked by shape inference")
    };
    // SAFETY: they are index inputs.
    let chosen = |stack: &Layout, indices| unsafe { index::offsets(indices, stack.shape[0], 1) };
    let (left, right) = (chosen(&x.layout, left)?, chosen(&weights[0].layout, right)?);
    let kernel = &Kernel::Routine(Routine::QuantizedMatmul(format));
    for (pair, (&left, &right)) in left.iter().zip(&right).enumerate() {
        let weights = weights.iter().map(|part| matrix(part, right as usize));
        let inputs: Vec<Operand> = [matrix(x, left as usize)].into_iter().chain(weights).collect();
        // SAFETY: the indices were checked, so each matrix lies within its operand.
        unsafe { crate::run(Launch::new(kernel, &inputs, &[matrix(output, pair)]), scratch)? };
    }
    Ok(())
}

/// One matrix of a contiguous stack.
fn matrix<'a>(stack: &Operand<'a>, index: usize) -> Operand<'a> {
    let layout = Layout::contiguous(&stack.layout.shape[stack.layout.shape.len() - 2..]);
    Operand { layout: Layout { offset: stack.layout.offset + index * layout.size(), ..layout }, ..*stack }
}
