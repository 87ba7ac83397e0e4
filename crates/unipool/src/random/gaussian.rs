//! The normal distribution: plain, truncated and in several dimensions.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use unipool_ir::{AxisSet, Dtype, ReduceOp, Result, Routine, ensure};

use super::{below_one, known, parameter, signed_unit, stretched, unit};
use crate::ops::{
    self, add, astype, divide, greater, less, log, maximum, minimum, multiply, negative, reshape_to, select,
    subtract,
};
use crate::{Array, Operand};

/// Beyond this many deviations `erf` is too close to one to be inverted.
const TAIL: f64 = 4.0;
/// Variances further apart than this are evened out before the root of their matrix is taken.
const WIDEST_RATIO: f64 = 1e3;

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
    let is_central = known(lower.arg()).is_some_and(|lower| lower <= TAIL)
        && known(upper.arg()).is_some_and(|upper| upper >= -TAIL);
    let (lower, upper) = (parameter(OP, lower.arg(), shape, wide)?, parameter(OP, upper.arg(), shape, wide)?);
    let quantile = |bound: &Array| ops::erf(multiply(bound, FRAC_1_SQRT_2)?);
    let draw = unit(OP, shape, wide, key)?;
    let between = stretched(&draw, &quantile(&lower)?, &quantile(&upper)?)?;
    // The inverse is infinite at the ends, which an infinite bound would let through.
    let inside = maximum(minimum(between, below_one(wide))?, -below_one(wide))?;
    let mut value = multiply(ops::erfinv(inside)?, SQRT_2)?;
    if !is_central {
        let is_left = less(&upper, -TAIL)?;
        let mirrored = |left: &Array, right: &Array| select(&is_left, negative(left)?, right);
        let (near, far) = (mirrored(&upper, &lower)?, mirrored(&lower, &upper)?);
        let in_tail = tail_quantile(&draw, &maximum(&near, TAIL)?, &far)?;
        value = select(greater(near, TAIL)?, mirrored(&in_tail, &in_tail)?, value)?;
    }
    astype(maximum(minimum(value, upper)?, lower)?, dtype)
}

/// The point that has the fraction `draw` of the probability from `near` to `far` below it. It is found
/// from logarithms and from distances to `near`, which stay in range however far out that is.
fn tail_quantile(draw: &Array, near: &Array, far: &Array) -> Result<Array> {
    let at_near = hazard(near)?;
    // By how much the logarithm of the probability beyond falls over `distance`, and how fast it ends.
    let fall = |distance: &Array| -> Result<(Array, Array)> {
        let slope = hazard(&add(near, distance)?)?;
        let in_density = multiply(distance, add(near, multiply(distance, 0.5)?)?)?;
        Ok((add(in_density, log(divide(&slope, &at_near)?)?)?, slope))
    };
    let width = maximum(minimum(subtract(far, near)?, 2.0 * TAIL)?, 0)?;
    let covered = ops::expm1(negative(fall(&width)?.0)?)?;
    let wanted = negative(ops::log1p(multiply(draw, covered)?)?)?;
    let mut distance = divide(&wanted, &at_near)?;
    for _ in 0..3 {
        let (fallen, slope) = fall(&distance)?;
        distance = subtract(&distance, divide(subtract(fallen, &wanted)?, slope)?)?;
    }
    add(near, distance)
}

/// The density at `x` over the probability beyond it, by Laplace's continued fraction. `x` is in the tail.
fn hazard(x: &Array) -> Result<Array> {
    (1..=8).rev().try_fold(x.clone(), |rest, term| add(x, divide(term, rest)?))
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
    let cov = astype(cov, Dtype::F32)?;
    let units = units(&cov)?;
    let even = divide(divide(cov, ops::expand_dims(&units, -1)?)?, ops::expand_dims(&units, -2)?)?;
    let spread = ops::squeeze(&ops::matmul(&noise, &matrix_root(&even)?)?, -2)?;
    add(astype(mean, Dtype::F32)?, multiply(spread, units)?)
}

/// A unit for each variable in which `cov` is well scaled. Where one serves them all, the draws stay those
/// of the symmetric root.
fn units(cov: &Array) -> Result<Array> {
    let variances = ops::diagonal(cov, 0, -2, -1)?;
    let last = AxisSet::EMPTY.with(variances.ndim() - 1);
    let [least, greatest] = [ReduceOp::Min, ReduceOp::Max].map(|op| ops::fold(&variances, op, last, true));
    let greatest = greatest?;
    let is_uneven = less(multiply(least?, WIDEST_RATIO)?, &greatest)?;
    ops::sqrt(ops::as_divisor(&select(is_uneven, variances, greatest)?)?)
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
