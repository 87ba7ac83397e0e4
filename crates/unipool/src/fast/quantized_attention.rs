//! Attention over a quantized cache.
//!
//! MLX has no call for it, so programs spell it out: a quantized product, a mask, a softmax and another product.
//! The second product recognises that, and records attention in its place, which stores no scores.

use smallvec::SmallVec;
use unipool_ir::{Attention, BinaryOp, Dtype, Format, Primitive, Result, Routine, View};

use super::masks::{is_causal, operands_of, unmasked, with_blind_queries_opened};
use super::{AttentionOptions, Mask, scaled_dot_product_attention};
use crate::Array;
use crate::graph::Idiom;
use crate::ops::{broadcast_to, reshape_to, select};
use crate::quantized::Quantized;

/// [`Routine::QuantizedAttention`] in place of attention to `inputs`, if their keys and values are decoded from
/// one format and the device has a kernel for that.
pub(super) fn attend_packed(settings: Attention, inputs: &[&Array]) -> Result<Option<Array>> {
    let (Some((format, keys)), Some((other, values))) = (packed(inputs[1]), packed(inputs[2])) else {
        return Ok(None);
    };
    if format != other || inputs.iter().any(|input| input.is_traced()) {
        return Ok(None);
    }
    let over = |part: &Array| {
        let lines = inputs[1].shape();
        reshape_to(&unexpanded(part), &[lines[0], lines[1], lines[2], part.shape()[part.ndim() - 1]])
    };
    let parts = keys.iter().chain(&values).map(over).collect::<Result<SmallVec<[Array; 6]>>>()?;
    let main = [inputs[0], &parts[0], &parts[3]].into_iter().chain(inputs[3..].iter().copied());
    let inputs: SmallVec<[&Array; 9]> = main.chain(&parts[1..3]).chain(&parts[4..]).collect();
    Array::try_kernel(Routine::QuantizedAttention(settings, format), &inputs)
}

/// `a` before it was given more axes, as the parts of a cache are for heads that share them.
fn unexpanded(a: &Array) -> Array {
    let is_expanded = matches!(a.0.primitive(), Some(Primitive::View(View::ExpandDims(_))));
    is_expanded.then(|| a.inputs().pop()).flatten().unwrap_or_else(|| a.clone())
}

/// The format and parts that `values` are decoded from, perhaps with other axes before the last.
fn packed(values: &Array) -> Option<(Format, SmallVec<[Array; 4]>)> {
    let source = match values.0.primitive() {
        Some(Primitive::View(View::Reshape(_))) => values.inputs().pop()?,
        _ => values.clone(),
    };
    let (Idiom::Decoded(format), parts) = source.idiom()? else { return None };
    (source.shape().last() == values.shape().last()).then_some((format, parts))
}

/// `weights @ values` as attention, if the weights are a softmax of products with quantized keys. The heads
/// are `[B, H]`, or `[B, G, R]` where `R` of them share keys.
pub(crate) fn as_attention(weights: &Array, values: &Quantized, dtype: Dtype) -> Result<Option<Array>> {
    let Some(Scores { q, keys, mask }) = Scores::behind(weights) else { return Ok(None) };
    let (keys, values) = (keys.dequantize(Some(q.dtype()))?, &values.dequantize(Some(dtype))?);
    let (rank, shape) = (q.ndim(), weights.shape());
    let fits = |side: &Array| {
        let lines = &side.shape()[..side.ndim() - 2];
        side.dtype() == q.dtype()
            && side.ndim() == rank
            && lines[..2] == q.shape()[..2]
            && lines[2..].iter().all(|&n| n == 1)
    };
    if !(4..=5).contains(&rank)
        || values.is_traced()
        || weights.size() == 0
        || values.size() == 0
        || !fits(&keys)
        || !fits(values)
    {
        return Ok(None);
    }
    let [queries, length] = [shape[rank - 2], shape[rank - 1]];
    let by_head = |a: &Array| {
        let (lines, matrix) = a.shape().split_at(rank - 2);
        reshape_to(a, &[lines[0], lines[1..].iter().product(), matrix[0], matrix[1]])
    };
    let (mut q, array_mask) = (by_head(&q)?, mask.as_ref().filter(|mask| !is_causal(mask, queries, length)));
    let spread;
    let mask = match array_mask {
        None if mask.is_some() => Mask::Causal,
        None => Mask::None,
        Some(bias) if bias.dtype() != Dtype::Bool => {
            spread = by_head(&broadcast_to(bias, shape)?)?;
            Mask::Array(&spread)
        }
        Some(mask) => {
            let (sees_any, opened) = with_blind_queries_opened(mask)?;
            q = select(by_head(&broadcast_to(&sees_any, &[&shape[..rank - 1], &[1]].concat())?)?, q, 0)?;
            spread = by_head(&broadcast_to(&opened, shape)?)?;
            Mask::Array(&spread)
        }
    };
    let options = AttentionOptions { mask, ..AttentionOptions::default() };
    let result = scaled_dot_product_attention(&q, &by_head(&keys)?, &by_head(values)?, 1.0, options)?;
    reshape_to(&result, &[&shape[..rank - 1], &values.shape()[rank - 1..]].concat()).map(Some)
}

struct Scores {
    q: Array,
    keys: Quantized,
    /// Where it is false the score is the least finite number. If it is no `bool`, it is added.
    mask: Option<Array>,
}

impl Scores {
    fn behind(weights: &Array) -> Option<Self> {
        let (Idiom::Softmax, mut operands) = weights.idiom()? else { return None };
        let (mut scores, mut mask) = (operands.pop()?, None);
        if let Some((keep, plain)) = unmasked(&scores) {
            (scores, mask) = (plain, Some(keep));
        } else if let Some([plain, bias]) = operands_of(&scores, |op| *op == Primitive::Binary(BinaryOp::Add))
        {
            (plain.shape() == scores.shape()).then_some(())?;
            (scores, mask) = (plain, Some(bias));
        }
        let (Idiom::Scores(format), operands) = scores.idiom()? else { return None };
        let [q, packed, scales, biases] = <[Array; 4]>::try_from(operands.into_vec()).ok()?;
        let keys = Quantized { format, packed, scales, biases: Some(biases), global_scale: None };
        let is_plain =
            q.ndim() == scores.ndim() && q.dtype() == scores.dtype() && q.dtype() == weights.dtype();
        (is_plain && q.size() > 0).then_some(Self { q, keys, mask })
    }
}
