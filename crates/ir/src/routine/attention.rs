//! Attention as one kernel, which never stores its scores.

use serde::{Deserialize, Serialize};

use crate::{Dtype, Format, Mode, Scalar, Spec, Specs};

/// From `q [B, H, L, D]`, `k [B, G, S, D]` and `v [B, G, S, E]`, the result `[B, L, H, E]`.
///
/// The three have one dtype, `float32` or a 16-bit float. In a launch their last axis has stride one, and
/// the others any. Neighbouring heads share a group, the last query is at the position of the last key,
/// and a query that sees no key gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    /// What the products of queries and keys are multiplied by.
    pub scale: Scalar,
    /// How many keys before its own position a query sees at most.
    pub before: Option<u32>,
    /// How many after it.
    pub after: Option<u32>,
    /// Whether the next input is a mask `[B, H, L, S]` with any strides: `bool`, or added to the scores.
    pub masked: bool,
    /// Whether the last input is `float32` `[H]`: the score of one more key, whose value is zero.
    pub sinks: bool,
    /// Whether the factors of its products may be rounded from `float32` to TF32.
    #[serde(default)]
    pub tf32: bool,
}

impl Attention {
    /// The most that `D` and `E` may be: that of latent attention.
    pub const MAX_DEPTH: usize = 576;

    /// The most queries that read quantized keys in place. For more it pays to decode them once.
    pub const MAX_PACKED_QUERIES: usize = 8;

    /// The mask and the sinks among the inputs that follow `v`.
    pub fn extras<'a, T>(&self, rest: &'a [T]) -> [Option<&'a T>; 2] {
        [rest.first().filter(|_| self.masked), rest.last().filter(|_| self.sinks)]
    }

    pub(super) fn infer(&self, inputs: &[&Spec]) -> Option<Spec> {
        let [q, k, v, rest @ ..] = inputs else { return None };
        let (&[batch, heads, queries, depth], &[_, groups, keys, width]) = (&q.shape[..], &v.shape[..])
        else {
            return None;
        };
        let (dtype, [mask, sinks]) = (q.dtype, self.extras(rest));
        let fits = rest.len() == usize::from(self.masked) + usize::from(self.sinks)
            && (dtype == Dtype::F32 || dtype.is_half())
            && **k == Spec::new(&[batch, groups, keys, depth], dtype)
            && **v == Spec::new(&[batch, groups, keys, width], dtype)
            && groups > 0
            && heads.is_multiple_of(groups)
            && depth.max(width) <= Self::MAX_DEPTH
            && queries.max(keys) < 1 << 29
            && mask.is_none_or(|mask| {
                mask.shape[..] == [batch, heads, queries, keys] && [Dtype::Bool, dtype].contains(&mask.dtype)
            })
            && sinks.is_none_or(|sinks| **sinks == Spec::new(&[heads], Dtype::F32));
        fits.then(|| Spec::new(&[batch, queries, heads, width], dtype))
    }

    pub(super) fn infer_packed(&self, format: Format, inputs: &[&Spec]) -> Option<Spec> {
        let ([q, k, v, rest @ ..], [k_scales, k_biases, v_scales, v_biases]) = inputs.split_last_chunk()?
        else {
            return None;
        };
        let decoded = |words: &Spec, scales: &Spec, biases: &Spec| {
            let &[batch, groups, keys, length] = &scales.shape[..] else { return None };
            let values = Spec::new(&[batch, groups, keys, length.checked_mul(format.group_size())?], q.dtype);
            format.columns(&values, &[words, scales, biases], 4).map(|_| values)
        };
        let (k, v) = (decoded(k, k_scales, k_biases)?, decoded(v, v_scales, v_biases)?);
        let fits = format.mode() == Mode::Affine && [2, 4, 8].contains(&format.bits());
        self.infer(&[&[*q, &k, &v], rest].concat())
            .filter(|result| fits && result.shape[1] <= Self::MAX_PACKED_QUERIES)
    }

    pub(super) fn infer_gradient(&self, inputs: &[&Spec]) -> Option<Specs> {
        let [q, k, v, result, cotangent, rest @ ..] = inputs else { return None };
        let expected = self.infer(&[&[*q, *k, *v], rest].concat())?;
        let by_position = |x: &Spec| Spec::new(&[0, 2, 1, 3].map(|axis| x.shape[axis]), x.dtype);
        let fits = **result == expected && **cotangent == expected;
        let sinks = self.extras(rest)[1].map(|&sinks| sinks.clone());
        fits.then(|| [q, k, v].into_iter().map(|x| by_position(x)).chain(sinks).collect())
    }
}
