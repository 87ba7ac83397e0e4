//! Multi-head latent attention (MLA), as programs write it for a prompt.
//!
//! Its keys have a second, positional part that all heads share. Programs multiply that part themselves, and pass
//! the whole matrix of its scores as an added mask. Attention recognises that product, and takes its factors as more
//! features of the queries and keys. Then no scores are stored, and a causal mask skips half of them.

use unipool_ir::{Attention, Primitive, Result, Routine, Scalar};

use super::masks::{is_causal, operands_of, unmasked, with_blind_queries_opened};
use crate::Array;
use crate::ops::{astype, broadcast_to, concatenate, matrix_transpose, multiply, select};

/// With fewer queries, copying the keys costs more than storing the scores.
const MIN_QUERIES: usize = 64;

/// [`Routine::Attention`] without its mask `bias`, if that is a product and the device has a kernel for the longer
/// queries and keys. The mask has not been broadcast.
pub(super) fn attend_with_product(
    settings: Attention,
    [q, k, v]: [&Array; 3],
    bias: &Array,
    sinks: Option<&Array>,
) -> Result<Option<Array>> {
    let ([batch, heads, queries], [groups, keys]) =
        ([0, 1, 2].map(|axis| q.shape()[axis]), [1, 2].map(|axis| k.shape()[axis]));
    let (dtype, scale, shape) = (q.dtype(), settings.scale.to_f64(), [batch, heads, queries, keys]);
    // A greater scale could make the queries overflow.
    let suits =
        queries >= MIN_QUERIES && scale.abs() <= 1.0 && bias.dtype() == dtype && bias.shape() == shape;
    if !suits {
        return Ok(None);
    }
    let (mask, product) = unmasked(bias).map_or((None, bias.clone()), |(mask, plain)| (Some(mask), plain));
    let is_product = |op: &Primitive| matches!(op, Primitive::Routine(Routine::Matmul { .. }));
    let Some([more_q, more_k]) = operands_of(&product, is_product) else { return Ok(None) };
    let features = more_q.shape()[more_q.ndim() - 1];
    let is_shared = more_k.shape().iter().nth_back(2).is_none_or(|&own| own == 1 || own == groups);
    // Beside a window or sinks, a query that sees no key would not see all alike.
    let is_limited = settings.before.is_some() || sinks.is_some();
    if !is_shared || product.dtype() != dtype || features == 0 || mask.is_some() && is_limited {
        return Ok(None);
    }

    let scaled = astype(multiply(astype(q, dtype.widened())?, scale)?, dtype)?;
    let mut q = concatenate(&[scaled, broadcast_to(&more_q, &[batch, heads, queries, features])?], -1)?;
    let more_k = broadcast_to(&matrix_transpose(&more_k)?, &[batch, groups, keys, features])?;
    let k = concatenate(&[k.clone(), more_k], -1)?;
    let mut settings = Attention { scale: Scalar::from_f64(1.0, dtype.widened()), masked: false, ..settings };
    let mut spread = None;
    match mask {
        Some(mask) if is_causal(&mask, queries, keys) => settings.after = Some(0),
        Some(mask) => {
            let (sees_any, opened) = with_blind_queries_opened(&mask)?;
            q = select(sees_any, q, 0)?;
            (spread, settings.masked) = (Some(broadcast_to(&opened, &shape)?), true);
        }
        None => {}
    }
    let inputs: Vec<&Array> = [&q, &k, v].into_iter().chain(&spread).chain(sinks).collect();
    Array::try_kernel(Routine::Attention(settings), &inputs)
}
