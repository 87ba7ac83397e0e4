//! Dropout.

use unipool::{Array, Result, random};

use crate::error::ensure;
use crate::{Module, Training};

/// Zeroes each element with `probability`, and scales the others so that the mean stays. Outside training, pass
/// zero.
pub fn dropout(x: &Array, probability: f64) -> Result<Array> {
    channel_dropout(x, probability, 0)
}

/// [`dropout`] of whole channels of `[.., ..spatial, channels]`, which has so many `spatial_axes`.
pub fn channel_dropout(x: &Array, probability: f64, spatial_axes: usize) -> Result<Array> {
    ensure!(
        (0.0..1.0).contains(&probability),
        "[dropout] The probability must be in [0, 1), not {probability}."
    );
    ensure!(
        spatial_axes < x.ndim().max(1),
        "[dropout] {x:?} does not have {spatial_axes} spatial axes and one of channels."
    );
    if probability == 0.0 {
        return Ok(x.clone());
    }
    let mut shape = x.shape().to_vec();
    shape.iter_mut().rev().skip(1).take(spatial_axes).for_each(|length| *length = 1);
    random::bernoulli(1.0 - probability, &shape, None)?.select(x.multiply(1.0 / (1.0 - probability))?, 0)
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

/// [`channel_dropout`] while training: `Dropout2d` and `Dropout3d` in Python.
#[derive(Clone, Debug, Module)]
pub struct ChannelDropout {
    /// The share of the channels that is zeroed.
    pub probability: f64,
    /// Two for images, and three for volumes.
    pub spatial_axes: usize,
    /// See [`Module::set_training`].
    pub training: Training,
}

impl ChannelDropout {
    /// It starts out training.
    pub fn new(probability: f64, spatial_axes: usize) -> Self {
        Self { probability, spatial_axes, training: Training::default() }
    }

    /// Takes `[.., ..spatial, channels]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        channel_dropout(x, if self.training.0 { self.probability } else { 0.0 }, self.spatial_axes)
    }
}
