//! The functions between layers.

use std::f64::consts::FRAC_1_SQRT_2;

use unipool::bridge::ensure;
use unipool::ops::{self, multiply};
use unipool::{Array, Result, random};

/// `max(x, 0)`.
pub fn relu(x: &Array) -> Result<Array> {
    ops::maximum(x, 0)
}

/// `x` times the normal distribution function of `x`, without approximation.
pub fn gelu(x: &Array) -> Result<Array> {
    multiply(multiply(x, 0.5)?, ops::add(ops::erf(multiply(x, FRAC_1_SQRT_2)?)?, 1)?)
}

/// `x * sigmoid(x)`.
pub fn silu(x: &Array) -> Result<Array> {
    multiply(x, ops::sigmoid(x)?)
}

/// The logarithm of the softmax along `axis`.
pub fn log_softmax(x: &Array, axis: isize) -> Result<Array> {
    // Shifting first keeps the small differences between large logits.
    let shifted = ops::subtract(x, ops::stop_gradient(&ops::max(x, axis, true)?)?)?;
    ops::subtract(&shifted, ops::logsumexp(&shifted, axis, true)?)
}

/// Zeroes each element with `probability`, and scales the others so that the mean stays. Outside training, pass
/// zero.
pub fn dropout(x: &Array, probability: f64) -> Result<Array> {
    ensure!(
        (0.0..1.0).contains(&probability),
        "[dropout] The probability must be in [0, 1), not {probability}."
    );
    if probability == 0.0 {
        return Ok(x.clone());
    }
    let kept = random::bernoulli(1.0 - probability, x.shape(), None)?;
    ops::select(kept, multiply(x, 1.0 / (1.0 - probability))?, 0)
}
