//! The recurrence of a gated delta network, one position after another.

use unipool_ir::{Dtype, Result, Tuple, ensure};

use crate::Array;
use crate::graph::check_rounds;
use crate::ops::{add, astype, expand_dims, multiply, repeat, select, stack, subtract, sum, unstack, zeros};

/// At each position the state `[B, Hv, Dv, Dk]` decays by `gamma`, moves its answer for the key toward the
/// value by the share `beta`, and then answers the query. Returns those answers and the last state.
///
/// `q` and `k` are `[B, T, Hk, Dk]`, `v` is `[B, T, Hv, Dv]`, `beta` is `[B, T, Hv]`, and `gamma` is that or
/// `[B, T, Hv, Dk]`. Where `mask [B, T]` is false, the state stays and the answer is zero.
pub fn gated_delta_update(
    [q, k, v]: [&Array; 3],
    gamma: &Array,
    beta: &Array,
    state: Option<&Array>,
    mask: Option<&Array>,
) -> Result<(Array, Array)> {
    let (&[batch, length, key_heads, depth], &[_, _, heads, width]) = (q.shape(), v.shape()) else {
        unipool_ir::bail!("[gated_delta_update] The queries and values need four axes.");
    };
    ensure!(
        key_heads > 0 && heads.is_multiple_of(key_heads),
        "[gated_delta_update] {heads} heads cannot share {key_heads} keys."
    );
    check_rounds("gated_delta_update", length, "positions")?;
    let (gates, state_shape) = ([batch, length, heads, depth], [batch, heads, width, depth]);
    let expected = [
        ("k", Some(k), q.shape()),
        ("v", Some(v), &[batch, length, heads, width]),
        ("gamma", Some(gamma), &gates[..gamma.ndim().clamp(3, 4)]),
        ("beta", Some(beta), &gates[..3]),
        ("the state", state, &state_shape),
        ("the mask", mask, &gates[..2]),
    ];
    for (name, array, shape) in expected {
        ensure!(
            array.is_none_or(|array| array.shape() == shape),
            "[gated_delta_update] The shape of {name} must be {}.",
            Tuple(shape)
        );
    }
    let dtype = q.dtype().promote(k.dtype()).promote(v.dtype());
    ensure!(dtype.is_float(), "[gated_delta_update] Arrays of {dtype} are not supported.");
    // Each position's part, with axes such that it broadcasts against the state.
    let steps = |array: &Array, new_axes: &[isize]| unstack(&expand_dims(array, new_axes)?, 1);
    let shared = |array| steps(&repeat(array, heads / key_heads, Some(2))?, &[3]);
    let (q, k, values, beta) = (shared(q)?, shared(k)?, steps(v, &[4])?, steps(beta, &[3, 4])?);
    let gamma = steps(gamma, &[3, 4][..5 - gamma.ndim()])?;
    let mask = mask.map(|mask| steps(mask, &[2, 3, 4])).transpose()?;
    let mut state =
        state.map_or_else(|| zeros(&state_shape, Dtype::F32), |state| astype(state, Dtype::F32))?;
    let mut answers = Vec::with_capacity(length);
    for t in 0..length {
        let decayed = multiply(&state, &gamma[t])?;
        let error = subtract(&values[t], sum(&multiply(&decayed, &k[t])?, -1, true)?)?;
        let next = add(decayed, multiply(multiply(error, &beta[t])?, &k[t])?)?;
        let mut answer = sum(&multiply(&next, &q[t])?, -1, true)?;
        state = match &mask {
            Some(mask) => {
                answer = select(&mask[t], answer, 0)?;
                select(&mask[t], next, state)?
            }
            None => next,
        };
        answers.push(astype(answer, dtype)?);
    }
    let output = if length == 0 { astype(v, dtype)? } else { crate::ops::squeeze(&stack(&answers, 1)?, -1)? };
    Ok((output, astype(state, Dtype::F32)?))
}
