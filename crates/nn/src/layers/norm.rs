//! Normalisation over the last axis.

use unipool::{Array, Dtype, Result, fast, ops};

use crate::Module;

/// Divides by the root of the mean square, then scales each feature.
#[derive(Clone, Debug, Module)]
pub struct RmsNorm {
    /// `[features]`.
    pub weight: Array,
    /// What is added to the mean square.
    pub eps: f64,
}

impl RmsNorm {
    /// With weights of one.
    pub fn new(features: usize, eps: f64) -> Result<Self> {
        Ok(Self { weight: ops::ones(&[features], Dtype::F32)?, eps })
    }

    /// Normalises `x [.., features]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        fast::rms_norm(x, Some(&self.weight), self.eps)
    }
}

/// Makes the mean zero and the variance one, then scales and shifts each feature.
#[derive(Clone, Debug, Module)]
pub struct LayerNorm {
    /// `[features]`.
    pub weight: Array,
    /// `[features]`.
    pub bias: Option<Array>,
    /// What is added to the variance.
    pub eps: f64,
}

impl LayerNorm {
    /// With weights of one and biases of zero.
    pub fn new(features: usize, eps: f64) -> Result<Self> {
        let (weight, bias) = (ops::ones(&[features], Dtype::F32)?, ops::zeros(&[features], Dtype::F32)?);
        Ok(Self { weight, bias: Some(bias), eps })
    }

    /// Normalises `x [.., features]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        fast::layer_norm(x, Some(&self.weight), self.bias.as_ref(), self.eps)
    }
}
