//! The gated delta rule: a fused step for each of a few positions, and the chunkwise parallel form for more.
//!
//! Decays over several positions are products built by recursive doubling. Differences of summed logarithms
//! would lose the small decays that follow a large one, and the value and gradient at a decay of zero.

use unipool_ir::{Dtype, Primitive, Result, Routine, Tuple, ensure};

use crate::Array;
use crate::graph::check_rounds;
use crate::ops::{
    add, astype, broadcast_to, concatenate, depends, equal, expand_dims, flip, greater, iota,
    matrix_transpose, multiply, narrow, negative, ones, pad, permute, reshape_to, select, squeeze, stack,
    subtract, sum, unstack, zeros,
};

/// The most positions in a chunk: a power of two.
const CHUNK: usize = 64;
/// The most positions that go step by step. A step is one kernel, and a chunk some dozens.
const STEPS: usize = 4;
/// The most positions whose chunks are prepared together, which bounds the working memory.
const SEGMENT: usize = 32 * CHUNK;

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
    let gates = [batch, length, heads, depth];
    let state_shape = [batch, heads, width, depth];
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
    let wide = dtype.widened();
    let mut state = state.map_or_else(|| zeros(&state_shape, wide), |state| astype(state, wide))?;
    if v.size() == 0 || depth == 0 {
        return Ok((zeros(v.shape(), dtype)?, astype(state, Dtype::F32)?));
    }
    let mut answers = Vec::new();
    for start in (0..length).step_by(SEGMENT) {
        let count = SEGMENT.min(length - start);
        let cut = |array| narrow(array, 1, start, count);
        let part = |array| astype(cut(array)?, wide);
        let segment = Segment {
            q: part(q)?,
            k: part(k)?,
            v: part(v)?,
            gamma: part(gamma)?,
            beta: part(beta)?,
            mask: mask.map(cut).transpose()?,
            dtype,
        };
        state = match count {
            ..=STEPS => segment.stepwise(&state, &mut answers)?,
            _ => segment.chunkwise(&state, &mut answers)?,
        };
    }
    Ok((concatenate(&answers, 1)?, astype(state, Dtype::F32)?))
}

/// Some positions of the inputs, in the dtype to compute in. Both forms take the state before them, add their
/// `answers` and return the state after them.
struct Segment {
    q: Array,
    k: Array,
    v: Array,
    gamma: Array,
    beta: Array,
    mask: Option<Array>,
    /// That of the answers.
    dtype: Dtype,
}

impl Segment {
    fn stepwise(&self, first: &Array, answers: &mut Vec<Array>) -> Result<Array> {
        let [batch, length, key_heads, depth] = lengths(&self.q);
        let [_, _, heads, width] = lengths(&self.v);
        let group = heads / key_heads;
        let decays = self.gamma.shape().get(3).copied().unwrap_or(1);
        // The heads that share a key get an axis of their own, along which it broadcasts.
        let mut state = reshape_to(first, &[batch, key_heads, group, width, depth])?;
        for position in 0..length {
            let at = |array, [a, b, c, d]: [usize; 4]| {
                reshape_to(&narrow(array, 1, position, 1)?, &[batch, a, b, c, d])
            };
            let key = at(&self.k, [key_heads, 1, 1, depth])?;
            let decayed = multiply(&state, at(&self.gamma, [key_heads, group, 1, decays])?)?;
            let recalled = sum(&multiply(&decayed, &key)?, -1, true)?;
            let error = subtract(at(&self.v, [key_heads, group, width, 1])?, recalled)?;
            let delta = multiply(error, at(&self.beta, [key_heads, group, 1, 1])?)?;
            let mut next = add(decayed, multiply(delta, key)?)?;
            let mut answer = sum(&multiply(&next, at(&self.q, [key_heads, 1, 1, depth])?)?, -1, true)?;
            if let Some(mask) = &self.mask {
                let mask = at(mask, [1; 4])?;
                next = select(&mask, next, state)?;
                answer = select(mask, answer, 0)?;
            }
            state = next;
            answers.push(reshape_to(&astype(answer, self.dtype)?, &[batch, 1, heads, width])?);
        }
        reshape_to(&state, first.shape())
    }

    /// The WY form: the deltas of a chunk are `U - W Sᵀ`, where `S` is the state before it and a triangular
    /// system gives `U` and `W`. So only a few products for each chunk wait for one another.
    fn chunkwise(&self, first: &Array, answers: &mut Vec<Array>) -> Result<Array> {
        let [batch, length, heads, width] = lengths(&self.v);
        let size = CHUNK.min(length.next_power_of_two());
        let count = length.div_ceil(size);
        let chunked = |array, neutral| self.chunked(array, neutral, size);
        let q = chunked(&self.q, 0)?;
        let k = chunked(&self.k, 0)?;
        let beta = chunked(&self.beta, 0)?;
        let (decays, [overlaps, scores]) = decayed_products([&k, &q], &k, &chunked(&self.gamma, 1)?)?;
        let solver = multiply(resolvent(&multiply(overlaps, negative(&beta)?)?)?, matrix_transpose(&beta)?)?;

        let by_chunk = |array: Array| {
            let [_, rows, columns] = lengths(&array);
            unstack(&reshape_to(&array, &[count, batch * heads, rows, columns])?, 0)
        };
        let u = by_chunk(product(&solver, &chunked(&self.v, 0)?)?)?;
        let w = by_chunk(product(&solver, &multiply(&k, &decays.prefix)?)?)?;
        let queries = by_chunk(multiply(q, &decays.prefix)?)?;
        let keys = by_chunk(multiply(k, &decays.suffix)?)?;
        let totals = by_chunk(narrow(&decays.prefix, 1, size - 1, 1)?)?;
        let scores = by_chunk(scores)?;

        let mut state = reshape_to(first, &[batch * heads, width, first.shape()[3]])?;
        for chunk in 0..count {
            let transposed = matrix_transpose(&state)?;
            let deltas = subtract(&u[chunk], product(&w[chunk], &transposed)?)?;
            let answer = add(product(&queries[chunk], &transposed)?, product(&scores[chunk], &deltas)?)?;
            let answer = reshape_to(&astype(answer, self.dtype)?, &[batch, heads, size, width])?;
            answers.push(narrow(&permute(&answer, [0, 2, 1, 3])?, 1, 0, size.min(length - chunk * size))?);
            let written = product(&matrix_transpose(&deltas)?, &keys[chunk])?;
            state = add(multiply(state, &totals[chunk])?, written)?;
            // Were the states to run ahead, all of them would be kept for the answers.
            state = depends(&[state], &[answer])?.swap_remove(0);
        }
        reshape_to(&state, first.shape())
    }

    /// An input as a stack of matrices `[size, features]`, ordered by chunk, example and head of the values.
    /// Masked positions and those that fill the last chunk are `neutral`.
    fn chunked(&self, array: &Array, neutral: i32, size: usize) -> Result<Array> {
        let mut array = if array.ndim() == 3 { expand_dims(array, 3)? } else { array.clone() };
        let [batch, length, own_heads, features] = lengths(&array);
        let heads = self.v.shape()[2];
        let count = length.div_ceil(size);
        if let Some(mask) = &self.mask {
            array = select(expand_dims(mask, [2, 3])?, array, neutral)?;
        }
        if count * size > length {
            array = pad(&array, &[(0, 0), (0, count * size - length), (0, 0), (0, 0)], neutral)?;
        }
        let split = reshape_to(&array, &[batch, count, size, own_heads, 1, features])?;
        let ordered = permute(&split, [1, 0, 3, 4, 2, 5])?;
        let shared = broadcast_to(&ordered, &[count, batch, own_heads, heads / own_heads, size, features])?;
        reshape_to(&shared, &[count * batch * heads, size, features])
    }
}

/// Products of the decays within blocks of positions, each `[chunks, size, features]`.
struct Decays {
    /// From the block's first position up to and including this one.
    prefix: Array,
    /// From the next position to the block's last.
    suffix: Array,
}

impl Decays {
    /// From blocks of `half` positions to blocks of twice as many.
    fn doubled(&self, half: usize) -> Result<Self> {
        let prefix = paired(&self.prefix, half)?;
        let neighbour = flip(&narrow(&prefix, 2, half - 1, 1)?, 1)?;
        let is_second = equal(iota(2, 2, Dtype::I32)?, 1)?;
        let prefix = multiply(prefix, select(&is_second, &neighbour, 1)?)?;
        let suffix = multiply(paired(&self.suffix, half)?, select(&is_second, 1, &neighbour)?)?;
        let shape = self.prefix.shape();
        Ok(Self { prefix: reshape_to(&prefix, shape)?, suffix: reshape_to(&suffix, shape)? })
    }
}

/// The decays within each chunk and, for each `x` of `rows`, the lower triangular matrices of the dot products
/// of `x[i]` with `keys[j]` as it has decayed from `j` to `i`.
fn decayed_products(rows: [&Array; 2], keys: &Array, gamma: &Array) -> Result<(Decays, [Array; 2])> {
    if gamma.shape()[2] > 1 {
        let (decays, products) = products_by_doubling(&rows, keys, gamma)?;
        return Ok((decays, [products[0].clone(), products[1].clone()]));
    }
    // One decay for all features is a factor of the plain dot product.
    let unit = ones(gamma.shape(), gamma.dtype())?;
    let (decays, factors) = products_by_doubling(&[&unit], &unit, gamma)?;
    let [first, second] = rows.map(|x| multiply(product(x, &matrix_transpose(keys)?)?, &factors[0]));
    Ok((decays, [first?, second?]))
}

/// [`decayed_products`] for any decays. Between two neighbouring blocks a decay is the first one's suffix times
/// the second one's prefix, which makes their part of the matrix a plain product.
fn products_by_doubling(rows: &[&Array], keys: &Array, gamma: &Array) -> Result<(Decays, Vec<Array>)> {
    let [chunks, size, _] = lengths(gamma);
    let mut decays = Decays { prefix: gamma.clone(), suffix: ones(gamma.shape(), gamma.dtype())? };
    let diagonal = |&x| reshape_to(&sum(&multiply(x, keys)?, -1, true)?, &[chunks * size, 1, 1]);
    let mut products = rows.iter().map(diagonal).collect::<Result<Vec<_>>>()?;
    for half in (0..size.ilog2()).map(|level| 1 << level) {
        let earlier = multiply(member(keys, half, 0)?, member(&decays.suffix, half, 0)?)?;
        for (x, blocks) in rows.iter().zip(&mut products) {
            let later = multiply(member(x, half, 1)?, member(&decays.prefix, half, 1)?)?;
            *blocks = join_lower(blocks, &product(&later, &matrix_transpose(&earlier)?)?)?;
        }
        decays = decays.doubled(half)?;
    }
    Ok((decays, products))
}

/// `(I - L)⁻¹` for the strictly lower triangle `L` of each matrix, by block substitution.
fn resolvent(matrices: &Array) -> Result<Array> {
    let [count, size, _] = lengths(matrices);
    if size == 1 {
        return ones(matrices.shape(), matrices.dtype());
    }
    let half = size / 2;
    let block =
        |row: usize, column: usize| narrow(&narrow(matrices, 1, row * half, half)?, 2, column * half, half);
    let diagonal = reshape_to(&stack(&[block(0, 0)?, block(1, 1)?], 1)?, &[2 * count, half, half])?;
    let inverses = resolvent(&diagonal)?;
    let left = product(&member(&inverses, half, 1)?, &block(1, 0)?)?;
    join_lower(&inverses, &product(&left, &member(&inverses, half, 0)?)?)
}

/// The matrices `[[a, 0], [c, b]]`, where `a` and `b` are neighbours in `diagonal` and `c` is from `corners`.
fn join_lower(diagonal: &Array, corners: &Array) -> Result<Array> {
    let [count, half, _] = lengths(corners);
    let row = iota(2, 3, Dtype::I32)?;
    let column = iota(2, 1, Dtype::I32)?;
    let others = select(greater(&row, &column)?, expand_dims(corners, [1, 3])?, 0)?;
    let joined = select(equal(row, column)?, reshape_to(diagonal, &[count, 2, half, 1, half])?, others)?;
    reshape_to(&joined, &[count, 2 * half, 2 * half])
}

/// The rows of a stack of matrices as pairs of blocks: `[pairs, 2, half, columns]`.
fn paired(matrices: &Array, half: usize) -> Result<Array> {
    let [count, rows, columns] = lengths(matrices);
    reshape_to(matrices, &[count * rows / (2 * half), 2, half, columns])
}

/// The first or the second block of each pair.
fn member(matrices: &Array, half: usize, which: usize) -> Result<Array> {
    squeeze(&narrow(&paired(matrices, half)?, 1, which, 1)?, 1)
}

/// The products of two stacks of matrices, never in TF32: the state would gather its error.
fn product(a: &Array, b: &Array) -> Result<Array> {
    match (lengths(a), lengths(b)) {
        ([_, _, 1], _) => multiply(a, b),
        // A tile of a GEMM would be nearly all padding.
        ([_, ..=4, _], [_, _, ..=4]) => {
            sum(&multiply(expand_dims(a, 2)?, expand_dims(&matrix_transpose(b)?, 1)?)?, -1, false)
        }
        _ => Array::apply(Primitive::Routine(Routine::Matmul { tf32: false }), &[a, b]),
    }
}

fn lengths<const RANK: usize>(array: &Array) -> [usize; RANK] {
    array.shape().try_into().expect("the rank is known")
}
