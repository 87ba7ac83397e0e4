//! Linear layers and embeddings, plain or quantized.

use std::hash::Hasher;

use unipool::quantized::{Format, Quantized, quantize, quantized_matmul};
use unipool::transforms::Tree;
use unipool::{Array, Dtype, Result, random};

use super::{add_bias, initial};
use crate::error::invalid;
use crate::walk::Found;
use crate::{Module, Walk};

/// A matrix `[outputs, inputs]` that [`Module::quantize`] can pack. Its parameters are `weight` and, once it is
/// quantized, `scales` and `biases`.
#[derive(Clone, Debug)]
pub enum Weight {
    /// Floats.
    Plain(Array),
    /// A few bits for each, which are not trained.
    Quantized(Quantized),
}

impl Weight {
    /// `x @ selfᵀ`.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        match self {
            Self::Plain(weight) => x.matmul(&weight.matrix_transpose()?),
            Self::Quantized(weight) => quantized_matmul(x, weight, true),
        }
    }

    /// The rows at `indices`, as floats.
    pub fn rows(&self, indices: &Array) -> Result<Array> {
        let pick = |part: &Array| part.take(indices, Some(0));
        let all = match self {
            Self::Plain(weight) => return pick(weight),
            Self::Quantized(all) => all,
        };
        // One more axis, so that a single row is a matrix too.
        let pick = |part: &Array| pick(part)?.expand_dims(0);
        let (packed, scales) = (pick(&all.packed)?, pick(&all.scales)?);
        let few =
            Quantized { packed, scales, biases: all.biases.as_ref().map(pick).transpose()?, ..all.clone() };
        few.dequantize(None)?.squeeze(0)
    }

    /// All of it, as floats.
    pub fn floats(&self) -> Result<Array> {
        match self {
            Self::Plain(weight) => Ok(weight.clone()),
            Self::Quantized(weight) => weight.dequantize(None),
        }
    }

    pub(crate) fn quantize(&mut self, path: &str, format: Format) -> Result<()> {
        let packed = match &*self {
            Self::Plain(weight) => quantize(weight, format, None),
            Self::Quantized(same) if same.format == format => return Ok(()),
            Self::Quantized(other) => quantize(&other.dequantize(None)?, format, None),
        };
        *self = Self::Quantized(packed.map_err(|cause| invalid(format!("{cause} The layer is {path:?}.")))?);
        Ok(())
    }
}

impl Module for Weight {
    fn walk(&mut self, walk: &mut Walk<'_>) {
        walk.show(Found::Weight(self));
        match self {
            Self::Plain(weight) => walk.field("weight", weight),
            Self::Quantized(weight) => {
                walk.frozen("weight", &mut weight.packed);
                walk.frozen("scales", &mut weight.scales);
                walk.frozen("biases", &mut weight.biases);
                walk.frozen("global_scale", &mut weight.global_scale);
            }
        }
    }

    fn settings(&self, state: &mut dyn Hasher) {
        state.write_u8(matches!(self, Self::Plain(_)).into());
        if let Self::Quantized(weight) = self {
            weight.describe(state);
        }
    }
}

/// `x @ weightᵀ + bias`.
#[derive(Clone, Debug, Module)]
pub struct Linear {
    /// `[outputs, inputs]`.
    #[module(flatten)]
    pub weight: Weight,
    /// `[outputs]`.
    pub bias: Option<Array>,
}

impl Linear {
    /// With random weights and a bias.
    pub fn new(inputs: usize, outputs: usize) -> Result<Self> {
        let weight = Weight::Plain(initial(&[outputs, inputs], inputs)?);
        Ok(Self { weight, bias: Some(initial(&[outputs], inputs)?) })
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        add_bias(self.weight.apply(x)?, self.bias.as_ref())
    }
}

/// A table with a vector for each token.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    /// `[tokens, features]`.
    #[module(flatten)]
    pub weight: Weight,
}

impl Embedding {
    /// With random vectors of about unit length.
    pub fn new(tokens: usize, features: usize) -> Result<Self> {
        let normal = random::normal(&[tokens, features], Dtype::F32, None)?;
        Ok(Self { weight: Weight::Plain(normal.divide((features as f64).sqrt())?) })
    }

    /// From integers `[..]` to `[.., features]`.
    pub fn forward(&self, tokens: &Array) -> Result<Array> {
        self.weight.rows(tokens)
    }

    /// From `[.., features]` to a score for each token: the output layer of a model with tied weights.
    pub fn as_linear(&self, x: &Array) -> Result<Array> {
        self.weight.apply(x)
    }
}
