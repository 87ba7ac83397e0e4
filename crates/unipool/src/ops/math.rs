//! Elementwise functions. Integers are taken as `float32`.

use unipool_ir::{BinaryOp, Dtype, Result, UnaryOp, ensure};

use super::{
    binary, complex, equal, greater, isfinite, logical_and, multiply, positive, select, stop_gradient, unary,
};
use crate::{Arg, Array, Operand};

#[inline]
fn function(op: UnaryOp, a: Arg) -> Result<Array> {
    match a.dtype().inexact() {
        Dtype::C64 => complex::function(op, &*a.cast(Dtype::C64)?),
        dtype => unary(op, a, dtype),
    }
}

fn rounding(op: UnaryOp, a: Arg) -> Result<Array> {
    if a.dtype().is_inexact() { function(op, a) } else { positive(a) }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $kind:ident($op:ident);)*) => {$(
        $(#[$doc])*
        pub fn $name(a: impl Operand) -> Result<Array> {
            $kind(UnaryOp::$op, a.arg())
        }
    )*};
}

functions! {
    /// Rounded down.
    floor = rounding(Floor);
    /// Rounded up.
    ceil = rounding(Ceil);
    /// Rounded to the nearest whole number, ties to even.
    round = rounding(Round);
    /// Rounded toward zero.
    trunc = rounding(Trunc);
    /// The square root.
    sqrt = function(Sqrt);
    /// One over the square root.
    rsqrt = function(Rsqrt);
    /// `e` to the power `a`.
    exp = function(Exp);
    /// `exp(a) - 1`, accurate near zero.
    expm1 = function(Expm1);
    /// The natural logarithm.
    log = function(Log);
    /// The logarithm to base 2.
    log2 = function(Log2);
    /// The logarithm to base 10.
    log10 = function(Log10);
    /// `log(1 + a)`, accurate near zero.
    log1p = function(Log1p);
    /// The sine.
    sin = function(Sin);
    /// The cosine.
    cos = function(Cos);
    /// The tangent.
    tan = function(Tan);
    /// The inverse sine.
    arcsin = function(Asin);
    /// The inverse cosine.
    arccos = function(Acos);
    /// The inverse tangent.
    arctan = function(Atan);
    /// The hyperbolic sine.
    sinh = function(Sinh);
    /// The hyperbolic cosine.
    cosh = function(Cosh);
    /// The hyperbolic tangent.
    tanh = function(Tanh);
    /// The inverse hyperbolic sine.
    arcsinh = function(Asinh);
    /// The inverse hyperbolic cosine.
    arccosh = function(Acosh);
    /// The inverse hyperbolic tangent.
    arctanh = function(Atanh);
    /// The error function.
    erf = function(Erf);
    /// The inverse of [`erf`].
    erfinv = function(ErfInv);
    /// `1 / (1 + exp(-a))`.
    sigmoid = function(Sigmoid);
}

/// `function(a)`, which is zero at zero and has no finite slope there. It gets the slope zero, so that a length
/// of zero does not turn gradients into NaN.
pub(crate) fn flat_at_zero(a: &Array, function: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
    if !a.is_traced() {
        return function(a);
    }
    let is_zero = equal(a, 0)?;
    select(&is_zero, 0, function(&select(&is_zero, 1, a)?)?)
}

/// A magnitude that others are divided by to keep them in range: a constant, and one unless it is finite and positive.
pub(crate) fn as_divisor(magnitude: &Array) -> Result<Array> {
    let magnitude = stop_gradient(magnitude)?;
    select(logical_and(isfinite(&magnitude)?, greater(&magnitude, 0)?)?, &magnitude, 1)
}

/// The angle of the point `(x, y)`, between -π and π.
pub fn arctan2(y: impl Operand, x: impl Operand) -> Result<Array> {
    let dtype = y.arg().promote(x.arg()).inexact();
    ensure!(dtype != Dtype::C64, "[arctan2] Complex numbers are not supported.");
    binary(BinaryOp::Atan2, y.arg(), x.arg(), dtype)
}

/// `log(exp(a) + exp(b))`, without overflow.
pub fn logaddexp(a: impl Operand, b: impl Operand) -> Result<Array> {
    match a.arg().promote(b.arg()).inexact() {
        Dtype::C64 => complex::logaddexp(a.arg(), b.arg()),
        dtype => binary(BinaryOp::LogAddExp, a.arg(), b.arg(), dtype),
    }
}

/// Radians as degrees.
pub fn degrees(a: impl Operand) -> Result<Array> {
    multiply(a, 1f64.to_degrees())
}

/// Degrees as radians.
pub fn radians(a: impl Operand) -> Result<Array> {
    multiply(a, 1f64.to_radians())
}
