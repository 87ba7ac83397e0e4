//! Attention over a quantized cache.
//!
//! MLX has no call for it, so programs spell it out: a quantized product, a mask, a softmax and another product.
//! The second product recognises that, and records attention in its place, which stores no scores.

use smallvec::SmallVec;
use unipool_ir::{Attention, BinaryOp, Dtype, Format, Primitive, Result, Routine, Scalar, View};

use super::{AttentionOptions, Mask, scaled_dot_product_attention};
use crate::Array;
use crate::graph::Idiom;
use crate::ops::{any, broadcast_to, logical_not, logical_or, reshape_to, select};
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
        reshape_to(part, &[&inputs[1].shape()[..3], &part.shape()[part.ndim() - 1..]].concat())
    };
    let parts = keys.iter().chain(&values).map(over).collect::<Result<SmallVec<[Array; 6]>>>()?;
    let main = [inputs[0], &parts[0], &parts[3]].into_iter().chain(inputs[3..].iter().copied());
    let inputs: SmallVec<[&Array; 9]> = main.chain(&parts[1..3]).chain(&parts[4..]).collect();
    Array::try_kernel(Routine::QuantizedAttention(settings, format), &inputs)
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
            // Scores that are all the least number are equal, so a query that is to see nothing sees all alike.
            let sees_any = if mask.ndim() == 0 { mask.clone() } else { any(mask, -1, true)? };
            q = select(by_head(&broadcast_to(&sees_any, &[&shape[..rank - 1], &[1]].concat())?)?, q, 0)?;
            spread = by_head(&broadcast_to(&logical_or(mask, logical_not(sees_any)?)?, shape)?)?;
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
        if let Some([keep, kept, hidden]) = operands_of(&scores, |op| *op == Primitive::Select) {
            let least = match scores.dtype() {
                Dtype::F16 => half::f16::MIN.into(),
                Dtype::BF16 => half::bf16::MIN.into(),
                _ => f32::MIN.into(),
            };
            (constant(&hidden)? == least && kept.shape() == scores.shape()).then_some(())?;
            (scores, mask) = (kept, Some(keep));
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

/// What `array` is computed from, if its primitive `is_wanted` and it has not been scheduled.
fn operands_of<const N: usize>(array: &Array, is_wanted: impl Fn(&Primitive) -> bool) -> Option<[Array; N]> {
    let array = array.original();
    array.0.primitive().filter(|primitive| is_wanted(primitive))?;
    array.inputs().into_vec().try_into().ok()
}

fn constant(array: &Array) -> Option<Scalar> {
    match *array.0.primitive()? {
        // Once it has bytes, a view may have written to them.
        Primitive::Fill(value, _) if !array.is_scheduled() => Some(value),
        _ => None,
    }
}

/// Whether `mask` is `arange(length - queries, length)[:, None] >= arange(length)`.
fn is_causal(mask: &Array, queries: usize, length: usize) -> bool {
    let sides = operands_of(mask, |op| *op == Primitive::Binary(BinaryOp::LessEqual));
    sides.is_some_and(|[columns, rows]| {
        rows.shape().ends_with(&[queries, 1])
            && columns.shape().last() == Some(&length)
            && Some(start(&rows, queries)) == length.checked_sub(queries).map(|first| Some(first as f64))
            && start(&columns, length) == Some(0.0)
    })
}

/// The first of `length` consecutive integers, if that is what `line` is.
fn start(line: &Array, length: usize) -> Option<f64> {
    match (line.0.primitive().filter(|_| !line.is_scheduled() && line.size() == length)?, &line.inputs()[..])
    {
        (Primitive::Iota(..), []) => Some(0.0),
        (Primitive::View(View::Reshape(_) | View::ExpandDims(_)), [source]) => start(source, length),
        (Primitive::Binary(BinaryOp::Add), [source, offset]) => {
            Some(start(source, length)? + constant(offset)?.to_f64())
        }
        _ => None,
    }
}
