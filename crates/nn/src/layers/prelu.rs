//! The one activation with parameters.

use unipool::{Array, Dtype, Result, ops};

use crate::{Module, prelu};

/// [`prelu`] with learned slopes.
#[derive(Clone, Debug, Module)]
pub struct Prelu {
    /// The slopes: `[channels]`, or `[1]` for all.
    pub weight: Array,
}

impl Prelu {
    /// With slopes of 0.25.
    pub fn new(channels: usize) -> Result<Self> {
        Ok(Self { weight: ops::ones(&[channels], Dtype::F32)?.multiply(0.25)? })
    }

    /// Takes `[.., channels]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        prelu(x, &self.weight)
    }
}
