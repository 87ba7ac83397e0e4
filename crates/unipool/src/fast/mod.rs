//! The building blocks of transformers. All compute in `float32` or wider, whatever their inputs' dtype.

mod attention;
mod cross_entropy;
mod gated_delta;
pub(crate) mod kernels;
mod latent_attention;
mod masks;
mod quantized_attention;
mod rope;

pub use attention::{AttentionOptions, Mask, scaled_dot_product_attention};
pub(crate) use attention::{attend_in_bands, attention_gradient, gradient_in_bands};
pub use cross_entropy::cross_entropy;
pub use gated_delta::gated_delta_update;
#[allow(deprecated)]
pub use kernels::precompiled_cuda_kernel;
pub use kernels::{
    CudaKernel, CudaLaunch, MetalKernel, MetalLaunch, MetalSource, launch_precompiled_cuda_kernel,
};
pub(crate) use quantized_attention::as_attention;
pub use rope::{Frequencies, Rope, rope};
use unipool_ir::{Dtype, Result, Tuple, ensure};
pub use unipool_ir::{MathMode, TemplateValue};

use crate::Array;
use crate::ops::{add, astype, mean, multiply, rsqrt, square, stop_gradient, subtract};
use crate::plan::{Norm, Shortcut};

/// The dtype of an operation along the last axis of `x` with these `parameters`.
fn result_dtype(op: &str, x: &Array, parameters: [Option<&Array>; 2]) -> Result<Dtype> {
    ensure!(x.ndim() > 0, "[{op}] The input needs at least one axis.");
    let mut dtype = x.dtype();
    for parameter in parameters.iter().flatten() {
        let (wanted, given) = (&x.shape()[x.ndim() - 1..], parameter.shape());
        ensure!(
            given == wanted,
            "[{op}] A weight or bias must have shape {}, not {}.",
            Tuple(wanted),
            Tuple(given)
        );
        dtype = dtype.promote(parameter.dtype());
    }
    ensure!(dtype.is_float(), "[{op}] Arrays of {dtype} are not supported.");
    Ok(dtype)
}

fn normalise(x: &Array, centred: bool, [weight, bias]: [Option<&Array>; 2], eps: f64) -> Result<Array> {
    let shortcut = Shortcut::Norm(Norm { centred, weighted: weight.is_some(), biased: bias.is_some(), eps });
    let dtype = result_dtype(shortcut.name(), x, [weight, bias])?;
    let inputs: &[&Array] = match (weight, bias) {
        (Some(weight), Some(bias)) => &[x, weight, bias],
        (Some(only), None) | (None, Some(only)) => &[x, only],
        (None, None) => &[x],
    };
    if let Some(result) = shortcut.record(dtype, inputs)? {
        return Ok(result);
    }
    let mut x = astype(x, dtype.widened())?;
    let mean_square = |x: &Array| mean(&square(x)?, -1, true);
    let variance = if centred {
        // Taken about a constant that equals the mean, it leaves the gradient no sum that waits for another.
        let centre = mean(&x, -1, true)?;
        let fixed = stop_gradient(&centre)?;
        let spread = mean_square(&subtract(&x, &fixed)?)?;
        x = subtract(x, &centre)?;
        subtract(spread, square(subtract(centre, fixed)?)?)?
    } else {
        mean_square(&x)?
    };
    x = multiply(rsqrt(add(variance, eps)?)?, x)?;
    x = weight.iter().try_fold(x, |x, &weight| multiply(x, weight))?;
    astype(bias.iter().try_fold(x, |x, &bias| add(x, bias))?, dtype)
}

/// `x` over the root of the mean square of its last axis, times `weight`. It is one kernel.
pub fn rms_norm(x: &Array, weight: Option<&Array>, eps: f64) -> Result<Array> {
    normalise(x, false, [weight, None], eps)
}

/// `x` with mean zero and variance one along its last axis, times `weight`, plus `bias`. It is one kernel.
pub fn layer_norm(x: &Array, weight: Option<&Array>, bias: Option<&Array>, eps: f64) -> Result<Array> {
    normalise(x, true, [weight, bias], eps)
}
