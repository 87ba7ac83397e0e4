//! Random numbers from Threefry-2x32, the same on every device.
//!
//! Each function takes a [`key`], and gives the same numbers for the same key. With `None` it splits one
//! off this thread's own, which [`seed`] sets.
//!
//! ```
//! use unipool::{Dtype, ops, random};
//!
//! let key = random::key(7)?;
//! let [a, b] = [(); 2].map(|()| random::normal(&[3], Dtype::F32, Some(&key)));
//! assert!(ops::array_equal(&a?, &b?, false)?.item::<bool>()?);
//! # Ok::<(), unipool::Error>(())
//! ```

use std::cell::RefCell;
use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};
use std::hash::{BuildHasher, RandomState};

use unipool_ir::{Dtype, Primitive, Result, Routine, Shape, Spec, Tuple, ensure};

use crate::ops::{
    self, add, astype, broadcast_to, less, log, maximum, minimum, multiply, negative, reshape_to,
    resolve_axis, select, subtract,
};
use crate::{Arg, Array, Number, Operand};

/// Up to this many integers, one random word makes none likelier than another by more than a 4000th.
const ONE_WORD_RANGE: i128 = 1 << 20;

thread_local! {
    static STATE: RefCell<Option<Array>> = const { RefCell::new(None) };
}

/// The key for `seed`: two `uint32`.
pub fn key(seed: u64) -> Result<Array> {
    Array::from_slice(&[(seed >> 32) as u32, seed as u32], &[2])
}

/// Makes this thread's numbers from now on depend on `seed` alone.
pub fn seed(seed: u64) -> Result<()> {
    set_state(&key(seed)?)
}

/// This thread's key, which is unpredictable until it is seeded.
pub fn state() -> Result<Array> {
    if STATE.with_borrow(Option::is_none) {
        seed(RandomState::new().hash_one(std::time::SystemTime::now()))?;
    }
    Ok(STATE.with_borrow(Option::clone).expect("seeded above"))
}

/// Replaces this thread's key.
pub fn set_state(key: &Array) -> Result<()> {
    check_key(key)?;
    STATE.set(Some(key.clone()));
    Ok(())
}

fn check_key(key: &Array) -> Result<()> {
    ensure!(*key.spec() == Spec::new(&[2], Dtype::U32), "[random] A key is two uint32, not {key:?}.");
    Ok(())
}

/// `count` independent keys from one, as the rows of a matrix.
pub fn split(key: &Array, count: usize) -> Result<Array> {
    bits(&[count, 2], Some(key))
}

fn next_key() -> Result<Array> {
    let pair = ops::unstack(&split(&state()?, 2)?, 0)?;
    set_state(&pair[0])?;
    Ok(pair[1].clone())
}

/// Uniform `uint32`.
pub fn bits(shape: &[usize], key: Option<&Array>) -> Result<Array> {
    let spec = Spec::new(shape, Dtype::U32);
    spec.validate("random")?;
    let key = key.cloned().map_or_else(next_key, Ok)?;
    check_key(&key)?;
    reshape_to(&Array::apply(Primitive::Routine(Routine::RandomBits(spec.size())), &[&key])?, shape)
}

/// Uniform `uint64`.
fn wide_bits(shape: &[usize], key: Option<&Array>) -> Result<Array> {
    reshape_to(&ops::view(&bits(&[shape, &[2]].concat(), key)?, Dtype::U64)?, shape)
}

/// The greatest value below one.
fn below_one(dtype: Dtype) -> f64 {
    dtype.float_limits().map_or(1.0, |(_, epsilon, _)| 1.0 - epsilon / 2.0)
}

/// Uniform in `[0, 1)`.
fn unit(op: &str, shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    ensure!(dtype.is_float(), "[{op}] The dtype must be a real float, not {dtype}.");
    if dtype == Dtype::F64 {
        return multiply(astype(ops::right_shift(wide_bits(shape, key)?, 11)?, dtype)?, 2f64.powi(-53));
    }
    minimum(astype(multiply(bits(shape, key)?, 2f64.powi(-32))?, dtype)?, below_one(dtype))
}

/// Uniform in `(-1, 1)`, in the type that `dtype` is computed in.
fn signed_unit(op: &str, shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    let dtype = dtype.widened();
    subtract(multiply(unit(op, shape, dtype, key)?, 2)?, below_one(dtype))
}

fn parameter(op: &str, value: Arg, shape: &[usize], dtype: Dtype) -> Result<Array> {
    let value = astype(value, dtype)?;
    let fits = broadcast_to(&value, shape).is_ok();
    ensure!(
        fits,
        "[{op}] A parameter of shape {} cannot be broadcast to {}.",
        Tuple(value.shape()),
        Tuple(shape)
    );
    Ok(value)
}

/// Uniform from `low` up to `high`, which broadcast to `shape`.
pub fn uniform(
    low: impl Operand,
    high: impl Operand,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    let (low, high) =
        (parameter("uniform", low.arg(), shape, dtype)?, parameter("uniform", high.arg(), shape, dtype)?);
    add(multiply(subtract(high, &low)?, unit("uniform", shape, dtype, key)?)?, low)
}

/// Normal with mean zero and variance one.
pub fn normal(shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    if dtype == Dtype::C64 {
        let parts = multiply(normal(&[shape, &[2]].concat(), Dtype::F32, key)?, FRAC_1_SQRT_2)?;
        return reshape_to(&ops::view(&parts, dtype)?, shape);
    }
    astype(multiply(ops::erfinv(signed_unit("normal", shape, dtype, key)?)?, SQRT_2)?, dtype)
}

/// Normal, but only between `lower` and `upper`, which broadcast to `shape`.
pub fn truncated_normal(
    lower: impl Operand,
    upper: impl Operand,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    const OP: &str = "truncated_normal";
    ensure!(dtype.is_float(), "[{OP}] The dtype must be a real float, not {dtype}.");
    let wide = dtype.widened();
    let (lower, upper) = (parameter(OP, lower.arg(), shape, wide)?, parameter(OP, upper.arg(), shape, wide)?);
    let quantile = |bound: &Array| ops::erf(multiply(bound, FRAC_1_SQRT_2)?);
    let between = uniform(quantile(&lower)?, quantile(&upper)?, shape, wide, key)?;
    astype(maximum(minimum(multiply(ops::erfinv(between)?, SQRT_2)?, upper)?, lower)?, dtype)
}

/// Vectors along a new last axis, normal with `mean [.., N]` and covariance `cov [.., N, N]`.
pub fn multivariate_normal(mean: &Array, cov: &Array, shape: &[usize], key: Option<&Array>) -> Result<Array> {
    let (&[ref means @ .., size], &[ref covs @ .., rows, columns]) = (mean.shape(), cov.shape()) else {
        unipool_ir::bail!("[multivariate_normal] The mean needs one axis and the covariance two.");
    };
    ensure!(
        rows == size && columns == size,
        "[multivariate_normal] The covariance must be {size} by {size}."
    );
    let batch = ops::broadcast_shapes([shape, means, covs])?;
    let noise = normal(&[&batch[..], &[1, size]].concat(), Dtype::F32, key)?;
    let spread = ops::squeeze(&ops::matmul(&noise, &matrix_root(&astype(cov, Dtype::F32)?)?)?, -2)?;
    add(astype(mean, Dtype::F32)?, spread)
}

/// The symmetric square root, by the Newton-Schulz iteration, which also copes with a singular matrix.
fn matrix_root(matrix: &Array) -> Result<Array> {
    let exact = |a: &Array, b: &Array| ops::product(Routine::Matmul { tf32: false }, a, b, &[]);
    let norm = maximum(ops::sqrt(ops::sum(&ops::square(matrix)?, [-2, -1], true)?)?, f32::MIN_POSITIVE)?;
    let identity = ops::identity(matrix.shape()[matrix.ndim() - 1], Dtype::F32)?;
    let (mut root, mut inverse) = (ops::divide(matrix, &norm)?, identity.clone());
    for _ in 0..20 {
        let step = multiply(subtract(multiply(&identity, 3)?, exact(&inverse, &root)?)?, 0.5)?;
        (root, inverse) = (exact(&root, &step)?, exact(&step, &inverse)?);
    }
    multiply(root, ops::sqrt(norm)?)
}

/// Gumbel's distribution, with location zero and scale one.
pub fn gumbel(shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    let uniform = maximum(unit("gumbel", shape, dtype.widened(), key)?, f32::MIN_POSITIVE)?;
    astype(negative(log(negative(log(uniform)?)?)?)?, dtype)
}

/// Laplace's distribution, with location zero and scale one.
pub fn laplace(shape: &[usize], dtype: Dtype, key: Option<&Array>) -> Result<Array> {
    let uniform = signed_unit("laplace", shape, dtype, key)?;
    astype(multiply(ops::sign(&uniform)?, ops::log1p(negative(ops::abs(&uniform)?)?)?)?, dtype)
}

/// Integers from `low` up to, but not including, `high`; `low` where there are none.
pub fn randint(
    low: impl Operand,
    high: impl Operand,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    ensure!(!dtype.is_inexact(), "[randint] The dtype must be an integer or bool, not {dtype}.");
    let exact = if dtype == Dtype::U64 { dtype } else { Dtype::I64 };
    let (least, greatest) = dtype.integer_range().unwrap_or_default();
    // The last value rather than the bound, which may itself be one too large for the dtype.
    let (last, most) = match (low.arg(), high.arg()) {
        (low, Arg::Number(Number::Int(high))) => {
            let start = if let Arg::Number(Number::Int(low)) = low { low } else { least };
            let last = Number::Int(high.saturating_sub(1).clamp(least, greatest));
            (astype(last, exact)?, high.saturating_sub(start))
        }
        (_, high) => (subtract(maximum(astype(high, exact)?, Number::Int(least + 1))?, 1)?, greatest - least),
    };
    let low = parameter("randint", low.arg(), shape, exact)?;
    let last = maximum(parameter("randint", last.arg(), shape, exact)?, &low)?;
    let count = add(astype(subtract(last, &low)?, Dtype::U64)?, 1)?;
    let offset = if most < 1 << 32 || dtype.size() <= 4 {
        let key = key.cloned().map_or_else(next_key, Ok)?;
        let mut product = multiply(bits(shape, Some(&key))?, &count)?;
        // One word would favour some values of a long range, so a second carries on its fraction.
        if most > ONE_WORD_RANGE {
            let finer = bits(shape, Some(&bits(&[2], Some(&key))?))?;
            product = add(product, ops::right_shift(multiply(finer, count)?, 32)?)?;
        }
        ops::right_shift(product, 32)?
    } else {
        // A count of zero has wrapped around: every value will do.
        let draws = wide_bits(shape, key)?;
        select(&count, ops::remainder(&draws, &count)?, &draws)?
    };
    astype(add(low, astype(offset, exact)?)?, dtype)
}

/// True with probability `p`, which broadcasts to `shape`.
pub fn bernoulli(p: impl Operand, shape: &[usize], key: Option<&Array>) -> Result<Array> {
    ensure!(
        p.arg().dtype().is_float(),
        "[bernoulli] The probability must be a float, not {}.",
        p.arg().dtype()
    );
    less(unit("bernoulli", shape, Dtype::F32, key)?, parameter("bernoulli", p.arg(), shape, Dtype::F32)?)
}

/// `uint32` indices along `axis`, drawn with the probabilities `softmax(logits)`. The other axes of
/// `logits` broadcast to `shape`, which by default is theirs.
pub fn categorical(
    logits: &Array,
    axis: isize,
    shape: Option<&[usize]>,
    key: Option<&Array>,
) -> Result<Array> {
    let axis = resolve_axis("categorical", axis, logits.ndim())?;
    let mut batch = Shape::from_slice(logits.shape());
    let classes = batch.remove(axis);
    let mut shape = shape.map_or_else(|| batch.clone(), Shape::from_slice);
    let fits = ops::broadcast_shapes([&batch[..], &shape]).is_ok_and(|joint| joint == shape);
    ensure!(
        fits,
        "[categorical] Logits for shape {} cannot be broadcast to {}.",
        Tuple(&batch),
        Tuple(&shape)
    );
    let axis = axis + shape.len() - batch.len();
    shape.insert(axis, classes);
    ops::argmax(&add(gumbel(&shape, Dtype::F32, key)?, logits)?, Some(axis as isize), false)
}

/// `count` draws from each distribution of [`categorical`], along a new last axis.
pub fn categorical_samples(logits: &Array, axis: isize, count: usize, key: Option<&Array>) -> Result<Array> {
    let axis = resolve_axis("categorical", axis, logits.ndim())?;
    let mut shape = Shape::from_slice(logits.shape());
    shape.remove(axis);
    shape.push(count);
    categorical(&ops::expand_dims(logits, -1)?, axis as isize, Some(&shape), key)
}

/// The `uint32` from zero up to `count`, in random order.
pub fn permutation(count: usize, key: Option<&Array>) -> Result<Array> {
    ops::argsort(&bits(&[count], key)?, None)
}

/// `a` with the entries of `axis` in random order.
pub fn shuffle(a: &Array, axis: isize, key: Option<&Array>) -> Result<Array> {
    let length = a.shape()[resolve_axis("permutation", axis, a.ndim())?];
    ops::take(a, &permutation(length, key)?, Some(axis))
}
