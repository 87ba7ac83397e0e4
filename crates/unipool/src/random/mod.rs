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

mod categorical;
mod gaussian;
mod rejection;

use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};

pub use categorical::{categorical, categorical_samples};
pub use gaussian::{multivariate_normal, normal, truncated_normal};
pub use rejection::{beta, dirichlet, exponential, gamma, poisson};
use unipool_ir::{Dtype, Primitive, Result, Scalar, Spec, Tuple, ensure};

use crate::graph::Trace;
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

/// Makes `new` this thread's key if `old` is: for languages in which an array can be assigned to.
#[doc(hidden)]
#[inline]
pub fn follow_assignment(old: &Array, new: &Array) {
    let is_key = |array: &Array| array.dtype() == Dtype::U32 && array.shape() == [2];
    if is_key(new) && STATE.with_borrow(|state| state.as_ref().is_some_and(|key| key.id() == old.id())) {
        STATE.set(Some(new.clone()));
    }
}

fn check_key(key: &Array) -> Result<()> {
    ensure!(*key.spec() == Spec::new(&[2], Dtype::U32), "[random] A key is two uint32, not {key:?}.");
    Ok(())
}

/// `count` independent keys from one, as the rows of a matrix.
pub fn split(key: &Array, count: usize) -> Result<Array> {
    bits(&[count, 2], Some(key))
}

pub(crate) fn next_key() -> Result<Array> {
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
    Trace::note_fixed_shape();
    Array::apply(Primitive::Random(spec.shape), &[&key])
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
    // Greater words would round to one.
    let greatest = Number::Int((below_one(dtype) * 2f64.powi(32)) as i128);
    astype(multiply(minimum(bits(shape, key)?, greatest)?, 2f64.powi(-32))?, dtype)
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

/// The value of a parameter that is a plain number.
fn known(value: Arg) -> Option<f64> {
    match value {
        Arg::Number(number) => number.to_scalar(Dtype::F64).ok().map(Scalar::to_f64),
        Arg::Array(_) => None,
    }
}

/// Uniform from `low` up to `high`, which broadcast to `shape`.
pub fn uniform(
    low: impl Operand,
    high: impl Operand,
    shape: &[usize],
    dtype: Dtype,
    key: Option<&Array>,
) -> Result<Array> {
    let greatest = dtype.float_limits().map_or(0.0, |(greatest, ..)| greatest);
    let is_modest = |bound: Arg| known(bound).is_some_and(|bound| bound.abs() <= greatest / 2.0);
    let distance_fits = is_modest(low.arg()) && is_modest(high.arg());
    let (low, high) =
        (parameter("uniform", low.arg(), shape, dtype)?, parameter("uniform", high.arg(), shape, dtype)?);
    let draw = unit("uniform", shape, dtype, key)?;
    if distance_fits {
        return stretched(&draw, &low, &high);
    }
    // Bounds whose distance overflows are halved, which is exact.
    let scale = add(astype(ops::isinf(&subtract(&high, &low)?)?, dtype)?, 1)?;
    multiply(stretched(&draw, &ops::divide(low, &scale)?, &ops::divide(high, &scale)?)?, scale)
}

/// A `draw` from zero to one, taken to the range from `low` to `high`.
fn stretched(draw: &Array, low: &Array, high: &Array) -> Result<Array> {
    add(multiply(subtract(high, low)?, draw)?, low)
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

/// The `uint32` from zero up to `count`, in random order.
pub fn permutation(count: usize, key: Option<&Array>) -> Result<Array> {
    ops::argsort(&bits(&[count], key)?, None)
}

/// `a` with the entries of `axis` in random order.
pub fn shuffle(a: &Array, axis: isize, key: Option<&Array>) -> Result<Array> {
    let length = a.shape()[resolve_axis("permutation", axis, a.ndim())?];
    ops::take(a, &permutation(length, key)?, Some(axis))
}
