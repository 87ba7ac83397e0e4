//! Special functions of real numbers. Integers are taken as `float32`.

use std::f64::consts::PI;

use unipool_ir::{BinaryOp, Dtype, Result, UnaryOp, ensure};

use super::{
    abs, add, astype, binary, divide, equal, flat_at_zero, greater, isinf, isnan, less, log, logical_and,
    logical_not, logical_or, maximum, multiply, reciprocal, round, select, sin, sqrt, square, stop_gradient,
    subtract, unary, view,
};
use crate::{Arg, Array, Operand};

/// The dtype that `op` computes in, for operands of `dtype`.
fn real_dtype(op: &str, dtype: Dtype) -> Result<Dtype> {
    ensure!(dtype != Dtype::C64, "[{op}] Complex numbers are not supported.");
    Ok(dtype.inexact())
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $op:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(a: impl Operand) -> Result<Array> {
            unary(UnaryOp::$op, a.arg(), real_dtype(stringify!($name), a.arg().dtype())?)
        }
    )*};
}

functions! {
    /// The logarithm of the magnitude of the gamma function.
    lgamma = Lgamma;
    /// The derivative of [`lgamma`].
    digamma = Digamma;
    /// `1 - erf(a)`, accurate where that is small.
    erfc = Erfc;
    /// The modified Bessel function of the first kind, of order zero.
    i0 = I0;
    /// The same of order one.
    i1 = I1;
}

/// The derivative of [`digamma`], in the wide type.
pub(crate) fn trigamma(a: &Array) -> Result<Array> {
    const BERNOULLI: [f64; 7] =
        [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];
    let (steps, terms) = if a.dtype() == Dtype::F64 { (12, 7) } else { (5, 3) };
    let a = astype(a, a.dtype().widened())?;
    let is_negative = less(&a, 0)?;
    let x = select(&is_negative, subtract(1, &a)?, &a)?;
    // The recurrence takes `x` to where the asymptotic series holds.
    let r = reciprocal(add(&x, steps)?)?;
    let (z, last) = (square(&r)?, astype(BERNOULLI[terms - 1], a.dtype())?);
    let series =
        BERNOULLI[..terms - 1].iter().rev().try_fold(last, |sum, &term| add(multiply(sum, &z)?, term))?;
    let far = add(multiply(add(multiply(series, &r)?, 0.5)?, z)?, r)?;
    let positive =
        (0..steps).rev().try_fold(far, |sum, step| add(sum, square(reciprocal(add(&x, step)?)?)?))?;
    let fraction = select(&is_negative, subtract(&a, round(&a)?)?, 0.5)?;
    select(is_negative, subtract(square(divide(PI, sin(multiply(fraction, PI)?)?)?)?, &positive)?, &positive)
}

/// `sqrt(a² + b²)`, without overflow or underflow on the way. Its slope at the origin is zero.
pub fn hypot(a: impl Operand, b: impl Operand) -> Result<Array> {
    let dtype = real_dtype("hypot", a.arg().promote(b.arg()))?;
    let wide = dtype.widened();
    let (a, b) = (astype(&*a.arg().cast(dtype)?, wide)?, astype(&*b.arg().cast(dtype)?, wide)?);
    // Scaling by a power of two is exact.
    let [limit, scale] = if wide == Dtype::F64 { [400, 700] } else { [40, 90] }.map(|power| 2f64.powi(power));
    let larger = maximum(abs(&a)?, abs(&b)?)?;
    let growth = select(less(&larger, limit.recip())?, astype(scale, wide)?, 1)?;
    let scale = select(greater(larger, limit)?, scale.recip(), growth)?;
    let squares = add(square(multiply(&a, &scale)?)?, square(multiply(&b, &scale)?)?)?;
    let length = divide(flat_at_zero(&squares, |squares| sqrt(squares))?, scale)?;
    astype(select(logical_or(isinf(&a)?, isinf(&b)?)?, f64::INFINITY, length)?, dtype)
}

/// The magnitude of `a` with the sign of `b`.
pub fn copysign(a: impl Operand, b: impl Operand) -> Result<Array> {
    let dtype = real_dtype("copysign", a.arg().promote(b.arg()))?;
    let b = b.arg();
    let sign = match b {
        // CUDA drops the sign of a NaN as it widens a float16.
        Arg::Array(b) if b.dtype() == Dtype::F16 => {
            select(less(view(&stop_gradient(b)?, Dtype::I16)?, 0)?, -1.0, 1.0)?
        }
        _ => return binary(BinaryOp::CopySign, a.arg(), b, dtype),
    };
    binary(BinaryOp::CopySign, a.arg(), sign.arg(), dtype)
}

/// The next value of their dtype after `a` toward `b`.
pub fn nextafter(a: impl Operand, b: impl Operand) -> Result<Array> {
    let dtype = real_dtype("nextafter", a.arg().promote(b.arg()))?;
    if !dtype.is_half() {
        return binary(BinaryOp::NextAfter, a.arg(), b.arg(), dtype);
    }
    // Kernels compute with 16-bit floats in 32 bits, so these step through their bits.
    let (a, b) = (a.arg().cast(dtype)?.into_owned(), b.arg().cast(dtype)?.into_owned());
    let ordinal = |x: &Array| {
        let bits = astype(view(&stop_gradient(x)?, Dtype::I16)?, Dtype::I32)?;
        select(less(&bits, 0)?, subtract(i32::from(i16::MIN), &bits)?, &bits)
    };
    let (start, goal) = (ordinal(&a)?, ordinal(&b)?);
    let next = add(&start, super::sign(subtract(&goal, &start)?)?)?;
    let is_negative = less(add(&start, &next)?, 0)?;
    let stepped = view(
        &astype(select(is_negative, subtract(i32::from(i16::MIN), &next)?, &next)?, Dtype::I16)?,
        dtype,
    )?;
    let stays = logical_or(equal(start, goal)?, isnan(&b)?)?;
    let result = select(isnan(&a)?, &a, select(stays, &b, stepped)?)?;
    Ok(crate::transforms::straight_through(&super::broadcast_to(&a, result.shape())?, result))
}

/// `a * log(b)`, but zero where `a` is, unless `b` is NaN.
pub fn xlogy(a: impl Operand, b: impl Operand) -> Result<Array> {
    let dtype = a.arg().promote(b.arg()).inexact();
    let wide = dtype.widened();
    let (a, b) = (astype(&*a.arg().cast(dtype)?, wide)?, astype(&*b.arg().cast(dtype)?, wide)?);
    // Where the logarithm is finite the product is zero anyway, and has the right slope.
    let is_void =
        logical_and(equal(&a, 0)?, logical_not(logical_or(super::isfinite(&log(&b)?)?, isnan(&b)?)?)?)?;
    astype(multiply(a, log(select(is_void, 1, b)?)?)?, dtype)
}
