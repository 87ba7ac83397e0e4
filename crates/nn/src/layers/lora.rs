//! Low-rank adaptation (LoRA).

use unipool::quantized::quantize;
use unipool::{Array, Dtype, Result, ops};

use super::initial;
use crate::error::{invalid, tuple};
use crate::{Dropout, Linear, Module, Weight};

/// A frozen linear layer, plain or quantized, plus `scale * x @ lora_a @ lora_b`. Its parameters have the names
/// and layouts of mlx-lm's adapters.
#[derive(Clone, Debug, Module)]
pub struct LoraLinear {
    /// The layer that it adapts.
    #[module(frozen)]
    pub linear: Linear,
    /// `[inputs, rank]`.
    pub lora_a: Array,
    /// `[rank, outputs]`.
    pub lora_b: Array,
    /// The weight of the adapter.
    pub scale: f64,
    /// On the adapter's input; none by default.
    pub dropout: Dropout,
}

impl LoraLinear {
    /// It starts out equal to `linear`.
    pub fn new(linear: Linear, rank: usize, scale: f64) -> Result<Self> {
        let weight = linear.weight.floats()?;
        let &[outputs, inputs] = weight.shape() else {
            return Err(invalid(format!(
                "[LoraLinear] A weight of shape {} is no matrix.",
                tuple(weight.shape())
            )));
        };
        let (lora_a, lora_b) = (initial(&[inputs, rank], inputs)?, ops::zeros(&[rank, outputs], Dtype::F32)?);
        Ok(Self { linear, lora_a, lora_b, scale, dropout: Dropout::new(0.0) })
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let base = self.linear.forward(x)?;
        let change = self.dropout.forward(x)?.matmul(&self.lora_a)?.matmul(&self.lora_b)?;
        base.add(change.multiply(self.scale)?.astype(base.dtype())?)
    }

    /// One layer with the adapter added to its weight, which is quantized again if it was.
    pub fn fuse(&self) -> Result<Linear> {
        let old = self.linear.weight.floats()?;
        let change = self.lora_a.matmul(&self.lora_b)?.multiply(self.scale)?.matrix_transpose()?;
        let new = old.add(change)?.astype(old.dtype())?;
        let weight = match &self.linear.weight {
            Weight::Plain(_) => Weight::Plain(new),
            Weight::Quantized(packed) => {
                let greatest =
                    packed.global_scale.as_ref().map(|_| new.abs()?.max(.., false)?.astype(Dtype::F32));
                Weight::Quantized(quantize(&new, packed.format, greatest.transpose()?.as_ref())?)
            }
        };
        Ok(Linear { weight, bias: self.linear.bias.clone() })
    }
}
