//! Dropout.

use unipool::{Array, Result, random};

use crate::error::ensure;
use crate::{Module, Training};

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
    random::bernoulli(1.0 - probability, x.shape(), None)?.select(x.multiply(1.0 / (1.0 - probability))?, 0)
}

/// [`dropout`] while training, and nothing otherwise.
#[derive(Clone, Debug, Module)]
pub struct Dropout {
    /// The share that is zeroed.
    pub probability: f64,
    /// See [`Module::set_training`].
    pub training: Training,
}

impl Dropout {
    /// It starts out training.
    pub fn new(probability: f64) -> Self {
        Self { probability, training: Training::default() }
    }

    /// Takes any shape.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        dropout(x, if self.training.0 { self.probability } else { 0.0 })
    }
}
