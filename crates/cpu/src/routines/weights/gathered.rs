//! Products with quantized weights that indices choose, one pair after another.

use unipool_ir::{Format, Kernel, Layout, Result, Routine};
use unipool_runtime::{Launch, Operand, Scratch};

use crate::routines::index::Indices;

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
    let mut chosen = [(); 2].map(|()| vec![0; left.layout.size()]);
    for ((stack, indices), chosen) in [(x, left), (&weights[0], right)].into_iter().zip(&mut chosen) {
        // SAFETY: these positions are the whole operand.
        unsafe { Indices::new(indices, stack.layout.shape[0], 1).add_offsets(0, chosen)? };
    }
    let kernel = &Kernel::Routine(Routine::QuantizedMatmul(format));
    for (pair, (&left, &right)) in chosen[0].iter().zip(&chosen[1]).enumerate() {
        let weights = weights.iter().map(|part| matrix(part, right as usize));
        let inputs: Vec<Operand> = [matrix(x, left as usize)].into_iter().chain(weights).collect();
        // SAFETY: the indices were checked, so each matrix lies within its operand.
        unsafe { crate::run(Launch { kernel, inputs: &inputs, outputs: &[matrix(output, pair)] }, scratch)? };
    }
    Ok(())
}

/// One matrix of a contiguous stack.
fn matrix<'a>(stack: &Operand<'a>, index: usize) -> Operand<'a> {
    let layout = Layout::contiguous(&stack.layout.shape[stack.layout.shape.len() - 2..]);
    Operand { layout: Layout { offset: stack.layout.offset + index * layout.size(), ..layout }, ..*stack }
}
