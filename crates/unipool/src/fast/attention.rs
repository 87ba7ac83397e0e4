//! Attention. Its composite form takes a band of queries at a time, so that memory is linear in the length
//! of the sequence there too, and in the backward pass.

use unipool_ir::{Attention, Dtype, Primitive, ReduceOp, Result, Routine, Scalar, Tuple, ensure};

use super::latent_attention::attend_with_product;
use super::quantized_attention::attend_packed;
use crate::deferred::Call;
use crate::graph::{Trace, check_rounds, has_kernel};
use crate::ops::{
    self, add, astype, broadcast_to, concatenate, exp, index_dtype, iota, matmul, matrix_transpose, maximum,
    multiply, narrow, reshape_to, select, subtract,
};
use crate::transforms::{checkpoint, vjp};
use crate::{Array, Operand, Stream, tf32};

/// The most queries in a band. Their scores against all keys exist at one time.
const BAND: usize = 512;

/// Which keys a query attends to.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub enum Mask<'a> {
    /// All.
    #[default]
    None,
    /// Those up to its own position, where the last query is at the last key.
    Causal,
    /// Those where a `bool` array is true, or all with a float array added to the scores. It broadcasts to
    /// `[B, heads, queries, keys]`.
    Array(&'a Array),
}

/// The settings of [`scaled_dot_product_attention`] that can be left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionOptions<'a> {
    /// Which keys a query attends to.
    pub mask: Mask<'a>,
    /// Limits those to the keys that are fewer than this many positions away.
    pub window: Option<usize>,
    /// For each head, the score of one more key whose value is zero.
    pub sinks: Option<&'a Array>,
}

/// `softmax(scale * q @ kᵀ) @ v` for `q [B, heads, queries, D]`, `k [B, groups, keys, D]` and
/// `v [B, groups, keys, E]`. Neighbouring heads share a group. A query with no key to attend to gives zeros.
pub fn scaled_dot_product_attention(
    q: &Array,
    k: &Array,
    v: &Array,
    scale: f64,
    options: AttentionOptions,
) -> Result<Array> {
    let mask = if let Mask::Array(mask) = options.mask { Some(mask) } else { None };
    let causal = matches!(options.mask, Mask::Causal);
    if Trace::defers() {
        let call = Call::Attention { scale: scale.into(), causal, window: options.window };
        return call.defer(&[Some(q), Some(k), Some(v), mask, options.sinks]);
    }
    const OP: &str = "scaled_dot_product_attention";
    let mismatch = || {
        format!(
            "[{OP}] Shapes {}, {} and {} do not fit together.",
            Tuple(q.shape()),
            Tuple(k.shape()),
            Tuple(v.shape())
        )
    };
    let (&[batch, heads, queries, depth], &[_, groups, keys, _], &[.., width]) =
        (q.shape(), k.shape(), v.shape())
    else {
        unipool_ir::bail!("{} Each needs four axes.", mismatch());
    };
    let fits = k.shape() == [batch, groups, keys, depth] && v.shape() == [batch, groups, keys, width];
    ensure!(fits && groups > 0 && heads.is_multiple_of(groups), "{}", mismatch());
    let dtype = q.dtype().promote(k.dtype()).promote(v.dtype());
    ensure!(dtype.is_float(), "[{OP}] Arrays of {dtype} are not supported.");
    ensure!(options.window != Some(0), "[{OP}] The window cannot be empty.");
    for extra in mask.iter().chain(&options.sinks) {
        ensure!(
            extra.dtype().promote(dtype) == dtype,
            "[{OP}] A mask or sinks of {} do not promote to {dtype}.",
            extra.dtype()
        );
    }
    ensure!(
        options.sinks.is_none_or(|sinks| sinks.shape() == [heads]),
        "[{OP}] The sinks must have shape ({heads})."
    );
    let before = options.window.and_then(|window| u32::try_from(window - 1).ok());
    let after = if causal { Some(0) } else { before };
    let scale = Scalar::from_f64(scale, dtype.widened());
    let settings = Attention {
        scale,
        before,
        after,
        masked: mask.is_some(),
        sinks: options.sinks.is_some(),
        tf32: dtype == Dtype::F32 && tf32(),
    };
    let (q, k, v) = (q.arg().cast(dtype)?, k.arg().cast(dtype)?, v.arg().cast(dtype)?);
    let spread = |mask: &Array| {
        let mask = mask.arg().cast(if mask.dtype() == Dtype::Bool { Dtype::Bool } else { dtype })?;
        broadcast_to(&mask, &[batch, heads, queries, keys])
    };
    let sinks = options.sinks.map(|sinks| astype(sinks, dtype.widened())).transpose()?;
    if let Some(mask) = mask
        && let Some(result) = attend_with_product(settings, [&q, &k, &v], mask, sinks.as_ref())?
    {
        return ops::swapaxes(&result, 1, 2);
    }
    let mask = mask.map(spread).transpose()?;
    let inputs: &[&Array] = match (&mask, &sinks) {
        (Some(mask), Some(sinks)) => &[&q, &k, &v, mask, sinks],
        (Some(only), None) | (None, Some(only)) => &[&q, &k, &v, only],
        (None, None) => &[&q, &k, &v],
    };
    let plain = || Array::try_kernel(Routine::Attention(settings), inputs);
    let result = match attend_packed(settings, inputs)?.map_or_else(plain, |packed| Ok(Some(packed)))? {
        Some(fused) => fused,
        None => attend_in_bands(&settings, &inputs.iter().copied().cloned().collect::<Vec<_>>())?,
    };
    // Stored by position, the heads can be joined without a copy.
    ops::swapaxes(&result, 1, 2)
}

/// The results of [`Routine::AttentionGradient`], from its kernel if the current device has one.
pub(crate) fn attention_gradient(settings: &Attention, inputs: &[Array]) -> Result<Option<Vec<Array>>> {
    let (routine, inputs) = (Routine::AttentionGradient(*settings), inputs.iter().collect::<Vec<_>>());
    let gradients = Array::apply_many(Primitive::Routine(routine.clone()), &inputs)?;
    let operands: Vec<_> = inputs.into_iter().chain(&gradients).map(Array::spec).collect();
    Ok(has_kernel(Stream::current()?.device(), &routine, &operands).then_some(gradients))
}

/// The composite form of [`Routine::AttentionGradient`].
pub(crate) fn gradient_in_bands(settings: &Attention, inputs: &[Array]) -> Result<Vec<Array>> {
    let (mask, sinks) = inputs[5..].split_at(usize::from(settings.masked));
    let attend = |given: &Vec<Array>| attend_in_bands(settings, &[&given[..3], mask, &given[3..]].concat());
    let (_, mut gradients) = vjp(attend, &[&inputs[..3], sinks].concat(), &inputs[4])?;
    for gradient in &mut gradients[..3] {
        *gradient = ops::swapaxes(gradient, 1, 2)?;
    }
    Ok(gradients)
}

/// The composite form of [`Routine::Attention`].
pub(crate) fn attend_in_bands(settings: &Attention, inputs: &[Array]) -> Result<Array> {
    let ([q, k, v], [mask, sinks]) = ([0, 1, 2].map(|input| &inputs[input]), settings.extras(&inputs[3..]));
    let (queries, keys, scale) = (q.shape()[2], k.shape()[2] as isize, settings.scale.to_f64());
    check_rounds("scaled_dot_product_attention", queries.div_ceil(BAND), "bands of queries")?;
    let sinks = sinks.map(|sinks| ops::expand_dims(sinks, [1, 2])).transpose()?;
    let [before, after] = [settings.before, settings.after].map(|reach| reach.map(|reach| reach as isize));
    // Each band hands these on to the next. In the backward pass it then waits for their gradients so far and
    // adds its own; otherwise the gradients of all bands would be held for one sum.
    let mut handed = [q, k, v].map(Array::clone);
    let band = |first: usize| {
        let (count, position) = (BAND.min(queries - first), first as isize + keys - queries as isize);
        let start = before.map_or(0, |before| (position - before).clamp(0, keys));
        let end = after.map_or(keys, |after| (position + count as isize + after).clamp(start, keys));
        let cut = |a: &Array, axis| narrow(a, axis, start as usize, (end - start) as usize);
        let mask = mask.map(|mask| cut(&narrow(mask, 2, first, count)?, 3)).transpose()?;
        // As an input, so that what follows from it is computed again and not kept for the backward pass.
        let dtype = index_dtype((end - start).max((position - start).abs()) as usize + count);
        let is_limited = count > 1 && before.or(after).is_some();
        let own = is_limited.then(|| add(iota(count, 1, dtype)?, position - start)).transpose()?;
        let inputs = (handed.clone(), [mask, sinks.clone(), own]);
        let attend = |([q, k, v], [mask, sinks, own]): &([Array; 3], [Option<Array>; 3])| {
            let mut scores = scores(&narrow(q, 2, first, count)?, &cut(k, 2)?, scale, mask.as_ref())?;
            if let Some(own) = own {
                scores = within_reach(scores, own, [before, after])?;
            }
            let weights = weights(scores, sinks.as_ref())?;
            let mixed = grouped_product(&astype(weights, v.dtype())?, &cut(v, 2)?)?;
            Ok([ops::swapaxes(&mixed, 1, 2)?, q.clone(), k.clone(), v.clone()])
        };
        let [result, q, k, v] = if queries > BAND { checkpoint(attend)(&inputs) } else { attend(&inputs) }?;
        handed = [q, k, v];
        Ok(result)
    };
    concatenate(&(0..queries.max(1)).step_by(BAND).map(band).collect::<Result<Vec<_>>>()?, 1)
}

/// `a [B, heads, M, K] @ b [B, groups, K, N]`, with the heads of a group as more rows.
fn grouped_product(a: &Array, b: &Array) -> Result<Array> {
    let (&[batch, heads, rows, inner], &[_, groups, _, columns]) = (a.shape(), b.shape()) else {
        unreachable!("checked by the caller")
    };
    reshape_to(
        &matmul(&reshape_to(a, &[batch, groups, heads / groups * rows, inner])?, b)?,
        &[batch, heads, rows, columns],
    )
}

fn scores(q: &Array, k: &Array, scale: f64, mask: Option<&Array>) -> Result<Array> {
    // Scores in 16 bits would lose to the exponential what accuracy they have.
    let summed = q.dtype().widened();
    let products = grouped_product(&astype(q, summed)?, &matrix_transpose(&astype(k, summed)?)?)?;
    let mut scores = multiply(products, scale)?;
    if let Some(mask) = mask {
        scores = if mask.dtype() == Dtype::Bool {
            select(mask, scores, f64::NEG_INFINITY)?
        } else {
            add(scores, mask)?
        };
    }
    Ok(scores)
}

/// Masks the keys out of each query's reach. `own` is a column with the key at each query's position.
fn within_reach(mut scores: Array, own: &Array, [before, after]: [Option<isize>; 2]) -> Result<Array> {
    let ahead = subtract(iota(scores.shape()[3], 0, own.dtype())?, own)?;
    for beyond in before
        .map(|before| ops::less(&ahead, -before))
        .into_iter()
        .chain(after.map(|after| ops::greater(&ahead, after)))
    {
        scores = select(beyond?, f64::NEG_INFINITY, scores)?;
    }
    Ok(scores)
}

/// The softmax of the last axis, with the sinks taking their share, and zeros where all is masked.
fn weights(scores: Array, sinks: Option<&Array>) -> Result<Array> {
    let (last, (greatest, _, least)) =
        (unipool_ir::AxisSet::EMPTY.with(3), scores.dtype().float_limits().unwrap_or_default());
    let mut peak = maximum(ops::fold(&ops::stop_gradient(&scores)?, ReduceOp::Max, last, true)?, -greatest)?;
    if let Some(sinks) = sinks {
        peak = maximum(peak, ops::stop_gradient(sinks)?)?;
    }
    let weights = exp(subtract(scores, &peak)?)?;
    let mut total = ops::sum(&weights, -1, true)?;
    if let Some(sinks) = sinks {
        total = add(total, exp(subtract(sinks, peak)?)?)?;
    }
    multiply(weights, ops::reciprocal(select(ops::less(&total, least)?, 1, &total)?)?)
}
