//! `unipool.core.fast`.

use pyo3::prelude::*;
use pyo3::types::PyString;
use unipool::fast::{self, AttentionOptions, Frequencies, Mask, Rope};

use crate::arguments::{Arr, Count, Value, argument};
use crate::declare::operations;
use crate::error::raise;

enum MaskArgument {
    Causal,
    Array(Arr),
}

argument!(MaskArgument, |object| match object.cast::<PyString>() {
    Ok(name) if name == "causal" => Ok(Self::Causal),
    Ok(name) => raise!(PyValueError, "the only mask with a name is 'causal', not {name:?}"),
    Err(_) => Ok(Self::Array(object.extract()?)),
});

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::kernels::register_all(module)?;
    register(module)
}

operations! {
    /// `x` over the root of the mean square of its last axis, times `weight`.
    fn rms_norm(x: Arr, weight: Option<Arr>, eps: f64, *) => fast::rms_norm(&x, weight.as_deref(), eps);
    /// `x` with mean zero and variance one along its last axis, times `weight`, plus `bias`.
    fn layer_norm(x: Arr, weight: Option<Arr>, bias: Option<Arr>, eps: f64, *)
        => fast::layer_norm(&x, weight.as_deref(), bias.as_deref(), eps);
    /// The negative log-probability of each target class under the logits of the last axis, in float32.
    fn cross_entropy(logits: Arr, targets: Arr, *) => fast::cross_entropy(&logits, &targets);
    /// Turns pairs among the first `dims` features of `a [B, ..., T, D]` by angles that grow along `T`.
    ///
    /// Their periods follow from `base` or are `freqs`. The first position is `offset`, which may be an
    /// array with one for each of `B`. `traditional` pairs neighbours rather than the two halves.
    fn rope(a: Arr, dims: Count, *, traditional: bool, base: Option<f64>, scale: f64, offset: Value, freqs: Option<Arr> = None) => {
        let frequencies = match (base, freqs.as_deref()) {
            (Some(base), None) => Frequencies::Base(base),
            (None, Some(periods)) => Frequencies::Periods(periods),
            _ => raise!(PyValueError, "[rope] Exactly one of base and freqs must be given."),
        };
        fast::rope(&a, Rope { dims: dims.0, traditional, frequencies, scale }, offset)
    };
    /// `softmax(scale * q @ k.T) @ v` for `q [B, heads, T, D]`, and `k` and `v` with as many or fewer heads.
    ///
    /// `mask` is "causal", or a bool or additive array. Only keys fewer than `window_size` positions away
    /// count. `sinks` gives each head the score of one more key, whose value is zero. Memory is always
    /// linear in the length, so `force_fused` changes nothing.
    fn scaled_dot_product_attention(
        q: Arr, k: Arr, v: Arr, *, scale: f64, window_size: isize = (-1, "-1"), mask: Option<MaskArgument> = None,
        sinks: Option<Arr> = None, force_fused: bool = false
    ) => {
        let _ = force_fused;
        let mask = match &mask {
            None => Mask::None,
            Some(MaskArgument::Causal) => Mask::Causal,
            Some(MaskArgument::Array(array)) => Mask::Array(array),
        };
        let options = AttentionOptions { mask, window: window_size.try_into().ok(), sinks: sinks.as_deref() };
        fast::scaled_dot_product_attention(&q, &k, &v, scale, options)
    };
    /// The outputs `[B, T, Hv, Dv]` and the last state `[B, Hv, Dv, Dk]` of a gated delta network.
    ///
    /// At each position the state decays by `gamma`, moves its answer for `k` toward `v` by the share
    /// `beta`, and answers `q`. Where `mask` is false it stays, and the output is zero.
    fn gated_delta_update(
        q: Arr, k: Arr, v: Arr, gamma: Arr, beta: Arr, initial_state: Option<Arr> = None, mask: Option<Arr> = None
    ) -> Vec<unipool::Array>
        => fast::gated_delta_update([&q, &k, &v], &gamma, &beta, initial_state.as_deref(), mask.as_deref())
            .map(|(output, state)| vec![output, state]);
}
