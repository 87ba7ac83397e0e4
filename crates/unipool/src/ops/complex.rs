//! Complex functions, written once in real arithmetic so that no back end needs its own.

use std::f64::consts::{LN_2, LN_10};

use unipool_ir::{BinaryOp, Complex32, Dtype, Result, UnaryOp, bail};

use crate::ops::{self, add, astype, binary, equal, multiply, negative, select, square, subtract, unary};
use crate::{Arg, Array, Operand};

const I: Complex32 = Complex32::I;

/// The real part.
pub fn real(a: impl Operand) -> Result<Array> {
    if a.arg().dtype() == Dtype::C64 { unary(UnaryOp::Real, a.arg(), Dtype::C64) } else { ops::positive(a) }
}

/// The imaginary part, which is zero for a real array.
pub fn imag(a: impl Operand) -> Result<Array> {
    if a.arg().dtype() == Dtype::C64 {
        unary(UnaryOp::Imag, a.arg(), Dtype::C64)
    } else {
        ops::zeros_like(&ops::positive(a)?)
    }
}

/// The complex conjugate; a real array as it is.
pub fn conjugate(a: impl Operand) -> Result<Array> {
    if a.arg().dtype() == Dtype::C64 { join(real(&a)?, negative(imag(&a)?)?) } else { ops::positive(a) }
}

pub(crate) fn join(re: impl Operand, im: impl Operand) -> Result<Array> {
    binary(BinaryOp::Complex, re.arg(), im.arg(), Dtype::F32)
}

fn parts(z: impl Operand) -> Result<(Array, Array)> {
    let z = z.arg().cast(Dtype::C64)?;
    Ok((real(&z)?, imag(&z)?))
}

fn map_parts(z: &Array, function: impl Fn(Array) -> Result<Array>) -> Result<Array> {
    join(function(real(z)?)?, function(imag(z)?)?)
}

/// The larger magnitude of the parts, by which they can be divided so that their squares do not overflow.
pub(crate) fn scale(x: &Array, y: &Array) -> Result<Array> {
    ops::as_divisor(&ops::maximum(ops::abs(x)?, ops::abs(y)?)?)
}

pub(super) fn abs(z: &Array) -> Result<Array> {
    let (x, y) = parts(z)?;
    let scale = scale(&x, &y)?;
    let squares = add(square(ops::divide(&x, &scale)?)?, square(ops::divide(&y, &scale)?)?)?;
    multiply(scale, ops::flat_at_zero(&squares, |squares| ops::sqrt(squares))?)
}

pub(super) fn sign(z: &Array) -> Result<Array> {
    let magnitude = abs(z)?;
    let divisor = select(equal(&magnitude, 0)?, 1, &magnitude)?;
    map_parts(z, |part| ops::divide(part, &divisor))
}

pub(super) fn divide(a: Arg, b: Arg) -> Result<Array> {
    let (x, y) = parts(b)?;
    let scale = scale(&x, &y)?;
    let (x, y) = (ops::divide(x, &scale)?, ops::divide(y, &scale)?);
    let norm = add(square(&x)?, square(&y)?)?;
    // A divisor of zero makes each part infinite, as in real arithmetic.
    let conjugate = join(select(equal(&norm, 0)?, 1, x)?, negative(y)?)?;
    map_parts(&multiply(a, conjugate)?, |part| ops::divide(ops::divide(part, &norm)?, &scale))
}

pub(super) fn power(a: Arg, b: Arg) -> Result<Array> {
    let (a, b) = (astype(a, Dtype::C64)?, astype(b, Dtype::C64)?);
    let is_zero = equal(&a, 0)?;
    let general = ops::exp(multiply(&b, ops::log(select(&is_zero, 1, &a)?)?)?)?;
    select(is_zero, equal(b, 0)?, general)
}

pub(super) fn logaddexp(a: Arg, b: Arg) -> Result<Array> {
    let (larger, smaller) = (ops::maximum(a, b)?, ops::minimum(a, b)?);
    let general = add(&larger, ops::log1p(ops::exp(subtract(&smaller, &larger)?)?)?)?;
    select(ops::isneginf(&real(smaller)?)?, larger, general)
}

fn sqrt(z: &Array) -> Result<Array> {
    let (x, y) = parts(z)?;
    let major = ops::sqrt(add(multiply(abs(z)?, 0.5)?, multiply(ops::abs(&x)?, 0.5)?)?)?;
    let minor = ops::divide(&y, multiply(select(equal(&major, 0)?, 1, &major)?, 2)?)?;
    // The reciprocal tells the two zeros apart, which lie on different sides of the branch cut.
    let side = select(ops::less(ops::reciprocal(ops::stop_gradient(&y)?)?, 0)?, -1.0, 1.0)?;
    select(ops::less(x, 0)?, join(multiply(&minor, &side)?, multiply(&major, side)?)?, join(major, minor)?)
}

fn tanh(x: &Array, y: &Array) -> Result<Array> {
    let (t, u) = (ops::tanh(x)?, ops::tan(y)?);
    divide(join(&t, &u)?.arg(), join(1, multiply(t, u)?)?.arg())
}

pub(super) fn function(op: UnaryOp, z: &Array) -> Result<Array> {
    let (x, y) = parts(z)?;
    // f(iz) / i turns a hyperbolic function into its circular twin.
    let rotated = |hyperbolic| {
        let (re, im) = parts(function(hyperbolic, &join(negative(&y)?, &x)?)?)?;
        join(im, negative(re)?)
    };
    let shifted = |by: f64| join(add(&x, by)?, &y);
    let from_one = || join(subtract(1, &x)?, negative(&y)?);
    match op {
        UnaryOp::Round => map_parts(z, ops::round),
        UnaryOp::Sqrt => sqrt(z),
        UnaryOp::Rsqrt => ops::reciprocal(sqrt(z)?),
        UnaryOp::Exp => {
            let magnitude = ops::exp(&x)?;
            let im = multiply(&magnitude, ops::sin(&y)?)?;
            // Infinity times a zero sine would be NaN.
            let overflowed = ops::logical_and(ops::isinf(&magnitude)?, equal(&y, 0)?)?;
            join(multiply(magnitude, ops::cos(&y)?)?, select(overflowed, y, im)?)
        }
        UnaryOp::Log => join(ops::log(abs(z)?)?, ops::arctan2(&y, &x)?),
        UnaryOp::Log2 => map_parts(&ops::log(z)?, |part| ops::divide(part, LN_2)),
        UnaryOp::Log10 => map_parts(&ops::log(z)?, |part| ops::divide(part, LN_10)),
        UnaryOp::Log1p => {
            let (far, angle) = parts(ops::log(shifted(1.0)?)?)?;
            let near = multiply(ops::log1p(add(multiply(&x, add(&x, 2)?)?, square(&y)?)?)?, 0.5)?;
            join(select(ops::less(abs(z)?, 0.5)?, near, far)?, angle)
        }
        UnaryOp::Sinh => {
            join(multiply(ops::sinh(&x)?, ops::cos(&y)?)?, multiply(ops::cosh(&x)?, ops::sin(&y)?)?)
        }
        UnaryOp::Cosh => {
            join(multiply(ops::cosh(&x)?, ops::cos(&y)?)?, multiply(ops::sinh(&x)?, ops::sin(&y)?)?)
        }
        UnaryOp::Tanh => tanh(&x, &y),
        UnaryOp::Sin => rotated(UnaryOp::Sinh),
        UnaryOp::Cos => ops::cosh(multiply(z, I)?),
        UnaryOp::Tan => rotated(UnaryOp::Tanh),
        // Kahan's forms, which neither cancel nor cross the branch cuts.
        UnaryOp::Asin | UnaryOp::Acos => {
            let (below, above) = (sqrt(&from_one()?)?, sqrt(&shifted(1.0)?)?);
            let im = ops::arcsinh(imag(multiply(conjugate(&below)?, &above)?)?)?;
            match op {
                UnaryOp::Asin => join(ops::arctan2(&x, real(multiply(below, above)?)?)?, im),
                _ => join(multiply(ops::arctan2(real(below)?, real(above)?)?, 2)?, negative(im)?),
            }
        }
        UnaryOp::Acosh => {
            let (below, above) = (sqrt(&shifted(-1.0)?)?, sqrt(&shifted(1.0)?)?);
            let re = ops::arcsinh(real(multiply(conjugate(&below)?, &above)?)?)?;
            join(re, multiply(ops::arctan2(imag(below)?, real(above)?)?, 2)?)
        }
        UnaryOp::Asinh => rotated(UnaryOp::Asin),
        UnaryOp::Atanh => {
            map_parts(&subtract(ops::log1p(z)?, ops::log1p(negative(z)?)?)?, |part| multiply(part, 0.5))
        }
        UnaryOp::Atan => rotated(UnaryOp::Atanh),
        _ => bail!("[{}] Complex numbers are not supported.", format!("{op:?}").to_lowercase()),
    }
}
