//! The building blocks of transformers. All compute in `float32` or wider, whatever their inputs' dtype.

mod attention;
mod recurrent;
mod rope;

pub(crate) use attention::attend_in_bands;
pub use attention::{AttentionOptions, Mask, scaled_dot_product_attention};
pub use recurrent::gated_delta_update;
pub use rope::{Frequencies, Rope, rope};
use unipool_ir::{Dtype, Result, Tuple, ensure};

use crate::Array;
use crate::ops::{
    add, astype, expand_dims, logsumexp, mean, multiply, rsqrt, square, squeeze, subtract, take_along_axis,
};

/// `x` in the wide type, and the dtype of its norm with these `parameters`.
fn prepare(op: &str, x: &Array, parameters: &[Option<&Array>]) -> Result<(Array, Dtype)> {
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
    Ok((astype(x, dtype.widened())?, dtype))
}

fn normalised(x: &Array, weight: Option<&Array>, eps: f64) -> Result<Array> {
    let unit = multiply(x, rsqrt(add(mean(&square(x)?, -1, true)?, eps)?)?)?;
    weight.map_or_else(|| Ok(unit.clone()), |weight| multiply(&unit, weight))
}

/// `x` over the root of the mean square of its last axis, times `weight`. It is one kernel.
pub fn rms_norm(x: &Array, weight: Option<&Array>, eps: f64) -> Result<Array> {
    let (wide, dtype) = prepare("rms_norm", x, &[weight])?;
    astype(normalised(&wide, weight, eps)?, dtype)
}

/// `x` with mean zero and variance one along its last axis, times `weight`, plus `bias`. It is one kernel.
pub fn layer_norm(x: &Array, weight: Option<&Array>, bias: Option<&Array>, eps: f64) -> Result<Array> {
    let (wide, dtype) = prepare("layer_norm", x, &[weight, bias])?;
    let scaled = normalised(&subtract(&wide, mean(&wide, -1, true)?)?, weight, eps)?;
    astype(bias.map_or_else(|| Ok(scaled.clone()), |bias| add(&scaled, bias))?, dtype)
}

/// `-log(softmax(logits)[target])` over the last axis, in `float32` or wider.
pub fn cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    let (wide, _) = prepare("cross_entropy", logits, &[])?;
    let batch = &logits.shape()[..logits.ndim() - 1];
    ensure!(
        targets.shape() == batch,
        "[cross_entropy] The targets must have shape {}, not {}.",
        Tuple(batch),
        Tuple(targets.shape())
    );
    let chosen = take_along_axis(logits, &expand_dims(targets, -1)?, Some(-1))?;
    subtract(logsumexp(&wide, -1, false)?, squeeze(&chosen, -1)?)
}
