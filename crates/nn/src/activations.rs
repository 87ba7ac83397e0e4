//! The functions between layers. The operations of each fuse into one kernel.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use unipool::ops::Axes;
use unipool::{Array, Dtype, Operand, Result, ops};

/// `max(x, 0)`.
pub fn relu(x: &Array) -> Result<Array> {
    x.maximum(0)
}

/// `max(x, 0)²`.
pub fn relu2(x: &Array) -> Result<Array> {
    relu(x)?.square()
}

/// `x` clipped to `[0, 6]`.
pub fn relu6(x: &Array) -> Result<Array> {
    hard_tanh(x, 0, 6.0)
}

/// `max(slope * x, x)`.
pub fn leaky_relu(x: &Array, slope: impl Operand) -> Result<Array> {
    x.multiply(slope)?.maximum(x)
}

/// `x` where positive, else `slope * x`, for any slope. [`Prelu`](crate::Prelu) learns that.
pub fn prelu(x: &Array, slope: impl Operand) -> Result<Array> {
    ops::maximum(0, x)?.add(ops::multiply(slope, ops::minimum(0, x)?)?)
}

/// `x` where positive, else `alpha * (exp(x) - 1)`.
pub fn elu(x: &Array, alpha: impl Operand) -> Result<Array> {
    where_negative(x, |x| x.expm1()?.multiply(alpha))
}

/// `x` where positive, else `alpha * (exp(x / alpha) - 1)`.
pub fn celu(x: &Array, alpha: impl Operand) -> Result<Array> {
    where_negative(x, |x| x.divide(&alpha)?.expm1()?.multiply(&alpha))
}

fn where_negative(x: &Array, branch: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
    let positive = x.greater(0)?;
    // The branch not taken must not overflow, or its gradient would be NaN.
    positive.select(x, branch(&positive.select(0, x)?)?)
}

/// `1.0507 * elu(x, 1.67326)`, which keeps activations normalised.
pub fn selu(x: &Array) -> Result<Array> {
    elu(x, 1.67326)?.multiply(1.0507)
}

/// `x` times the normal distribution function of `x`, without approximation.
pub fn gelu(x: &Array) -> Result<Array> {
    x.multiply(x.multiply(FRAC_1_SQRT_2)?.erf()?.multiply(0.5)?.add(0.5)?)
}

/// [`gelu`] through `tanh`, within 0.0005 of it.
pub fn gelu_approx(x: &Array) -> Result<Array> {
    // In float16 the cube overflows early, which would make the gradient NaN. Beyond 10 the tangent is one.
    let near = if x.dtype() == Dtype::F16 { hard_tanh(x, -10, 10)? } else { x.clone() };
    let half = x.multiply(0.5)?;
    let cubic = near.add(near.multiply(0.044715)?.multiply(&near)?.multiply(&near)?)?;
    half.multiply(cubic.multiply(FRAC_2_PI.sqrt())?.tanh()?.add(1)?)
}

/// `x * sigmoid(1.702 * x)`, a rougher approximation of [`gelu`].
pub fn gelu_fast_approx(x: &Array) -> Result<Array> {
    x.multiply(x.multiply(1.702)?.sigmoid()?)
}

/// `x * sigmoid(x)`.
pub fn silu(x: &Array) -> Result<Array> {
    x.multiply(x.sigmoid()?)
}

/// `log(1 + exp(x))`.
pub fn softplus(x: &Array) -> Result<Array> {
    x.logaddexp(0)
}

/// `x / (1 + |x|)`.
pub fn softsign(x: &Array) -> Result<Array> {
    x.divide(x.abs()?.add(1)?)
}

/// `log(sigmoid(x))`.
pub fn log_sigmoid(x: &Array) -> Result<Array> {
    softplus(&x.negative()?)?.negative()
}

/// `x * tanh(softplus(x))`.
pub fn mish(x: &Array) -> Result<Array> {
    x.multiply(softplus(x)?.tanh()?)
}

/// `x * relu6(x + 3) / 6`.
pub fn hardswish(x: &Array) -> Result<Array> {
    x.multiply(relu6(&x.add(3)?)?.divide(6)?)
}

/// `x` clipped to `[least, greatest]`.
pub fn hard_tanh(x: &Array, least: impl Operand, greatest: impl Operand) -> Result<Array> {
    x.maximum(least)?.minimum(greatest)
}

/// Zero within `margin` of zero, else `x`.
pub fn hard_shrink(x: &Array, margin: impl Operand) -> Result<Array> {
    x.abs()?.greater(margin)?.select(x, 0)
}

/// `x` moved towards zero by `margin`, stopping there.
pub fn softshrink(x: &Array, margin: impl Operand) -> Result<Array> {
    x.abs()?.greater(&margin)?.select(x.subtract(x.sign()?.multiply(&margin)?)?, 0)
}

/// The logarithm of the softmax along `axes`.
pub fn log_softmax(x: &Array, axes: impl Axes) -> Result<Array> {
    // Shifting first keeps the small differences between large logits.
    let shifted = x.subtract(x.max(&axes, true)?.stop_gradient()?)?;
    shifted.subtract(shifted.logsumexp(&axes, true)?)
}

/// `a * sigmoid(b)`, where `a` and `b` are the halves of `x` along `axis`.
pub fn glu(x: &Array, axis: isize) -> Result<Array> {
    let halves = x.split(2, axis)?;
    halves[0].multiply(halves[1].sigmoid()?)
}
