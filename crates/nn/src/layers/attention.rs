//! Attention, and the transformer layer around it.

use unipool::fast::{self, AttentionOptions, Frequencies, Mask};
use unipool::{Array, Operand, Result};

use crate::error::ensure;
use crate::{KvCache, LayerNorm, Linear, Module, gelu};

/// From `[batch, positions, heads * features]` to `[batch, heads, positions, features]`.
pub fn split_heads(x: &Array, heads: usize) -> Result<Array> {
    let fits = x.ndim() == 3 && heads > 0 && x.shape()[2].is_multiple_of(heads);
    ensure!(fits, "[split_heads] {x:?} is not [batch, positions, features] for {heads} heads.");
    x.unflatten(2, &[heads as isize, (x.shape()[2] / heads) as isize])?.swapaxes(1, 2)
}

/// Undoes [`split_heads`].
pub fn join_heads(x: &Array) -> Result<Array> {
    x.swapaxes(1, 2)?.flatten(2, 3)
}

/// Rotary position embedding. It has no parameters.
#[derive(Clone, Debug)]
pub struct Rotary {
    features: usize,
    neighbours: bool,
    base: f64,
    /// If they are not powers of the base: as numbers, which tell two traces apart, and in the pool.
    periods: Option<(Vec<f32>, Array)>,
}

impl Rotary {
    /// Turns the first `features`. Pair `i` of `n` turns by one radian every `base^(i / n)` positions.
    pub fn new(features: usize, base: f64) -> Self {
        Self { features, neighbours: false, base, periods: None }
    }

    /// With the positions to a radian given for each pair, as in models with a stretched context.
    pub fn with_periods(periods: &[f32]) -> Result<Self> {
        let array = Array::from_slice(periods, &[periods.len()])?;
        Ok(Self { periods: Some((periods.to_vec(), array)), ..Self::new(2 * periods.len(), 1.0) })
    }

    /// Pairs neighbouring features, rather than one from each half.
    pub fn traditional(self) -> Self {
        Self { neighbours: true, ..self }
    }

    /// Turns `x [batch, heads, positions, features]`, whose first position is `offset`.
    pub fn forward(&self, x: &Array, offset: impl Operand) -> Result<Array> {
        let frequencies = match &self.periods {
            Some((_, periods)) => Frequencies::Periods(periods),
            None => Frequencies::Base(self.base),
        };
        let settings =
            fast::Rope { dims: self.features, traditional: self.neighbours, frequencies, scale: 1.0 };
        fast::rope(x, settings, offset)
    }
}

impl Module for Rotary {
    fn walk(&mut self, _: &mut crate::Walk<'_>) {}

    fn settings(&self, state: &mut dyn std::hash::Hasher) {
        self.features.settings(state);
        self.base.settings(state);
        [self.neighbours, self.periods.is_some()].settings(state);
        self.periods.iter().for_each(|(periods, _)| periods.settings(state));
    }
}

/// Attention with several heads, between projections.
#[derive(Clone, Debug, Module)]
pub struct MultiHeadAttention {
    /// Makes the queries.
    pub query_proj: Linear,
    /// Makes the keys.
    pub key_proj: Linear,
    /// Makes the values.
    pub value_proj: Linear,
    /// Mixes the heads' results.
    pub out_proj: Linear,
    /// The number of heads.
    pub heads: usize,
    /// How many heads the keys and values have: `heads`, or a divisor of that.
    pub groups: usize,
    /// Applied to the queries and keys; none by default.
    pub rotary: Option<Rotary>,
}

impl MultiHeadAttention {
    /// With random weights and no biases.
    pub fn new(features: usize, heads: usize) -> Result<Self> {
        Self::grouped(features, heads, heads)
    }

    /// The same, where the heads share `groups` sets of keys and values.
    pub fn grouped(features: usize, heads: usize, groups: usize) -> Result<Self> {
        ensure!(
            heads > 0 && features.is_multiple_of(heads) && heads.is_multiple_of(groups),
            "[MultiHeadAttention] {features} features do not divide into {heads} heads in {groups} groups."
        );
        let project = |outputs| Linear::new(features, outputs).map(Linear::without_bias);
        let shared = features / heads * groups;
        Ok(Self {
            query_proj: project(features)?,
            key_proj: project(shared)?,
            value_proj: project(shared)?,
            out_proj: project(features)?,
            heads,
            groups,
            rotary: None,
        })
    }

    /// Lets `x [batch, positions, features]` attend to `context`, which for self-attention is `x`. With a `cache`,
    /// the context continues what that holds.
    pub fn forward(
        &self,
        x: &Array,
        context: &Array,
        mask: Mask,
        cache: Option<&mut KvCache>,
    ) -> Result<Array> {
        let mut q = split_heads(&self.query_proj.forward(x)?, self.heads)?;
        let mut k = split_heads(&self.key_proj.forward(context)?, self.groups)?;
        let mut v = split_heads(&self.value_proj.forward(context)?, self.groups)?;
        if let Some(rotary) = &self.rotary {
            let offset = cache.as_deref().map_or(0, KvCache::len);
            (q, k) = (rotary.forward(&q, offset)?, rotary.forward(&k, offset)?);
        }
        if let Some(cache) = cache {
            (k, v) = cache.append(&k, &v)?;
        }
        let (scale, options) =
            ((q.shape()[3] as f64).sqrt().recip(), AttentionOptions { mask, ..Default::default() });
        self.out_proj.forward(&join_heads(&fast::scaled_dot_product_attention(&q, &k, &v, scale, options)?)?)
    }
}

/// Self-attention, then two linear layers with a GELU between. Each half normalises its input and adds to it.
#[derive(Clone, Debug, Module)]
pub struct TransformerLayer {
    /// The norm before the attention.
    pub ln1: LayerNorm,
    /// The attention.
    pub attention: MultiHeadAttention,
    /// The norm before the linear layers.
    pub ln2: LayerNorm,
    /// Into the hidden features.
    pub linear1: Linear,
    /// And back.
    pub linear2: Linear,
}

impl TransformerLayer {
    /// With random weights.
    pub fn new(features: usize, heads: usize, hidden: usize) -> Result<Self> {
        Ok(Self {
            ln1: LayerNorm::new(features, 1e-5)?,
            attention: MultiHeadAttention::new(features, heads)?,
            ln2: LayerNorm::new(features, 1e-5)?,
            linear1: Linear::new(features, hidden)?,
            linear2: Linear::new(hidden, features)?,
        })
    }

    /// Transforms `x [batch, positions, features]`, which continues what the `cache` holds.
    pub fn forward(&self, x: &Array, mask: Mask, cache: Option<&mut KvCache>) -> Result<Array> {
        let normed = self.ln1.forward(x)?;
        let x = x.add(self.attention.forward(&normed, &normed, mask, cache)?)?;
        x.add(self.linear2.forward(&gelu(&self.linear1.forward(&self.ln2.forward(&x)?)?)?)?)
    }
}
