//! Elementwise primitives: one table of partial derivatives serves jvp and vjp.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use unipool_ir::{BinaryOp, Primitive, Result, UnaryOp};

use super::{Batched, Call, Derivatives, Rules, align_all, apply_to, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::ops::{
    self, add, complex_from_parts, divide, equal, exp, multiply, negative, rsqrt, select, square, subtract,
};

pub(super) struct Elementwise<'a>(pub(super) &'a Primitive);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Forward,
    Reverse,
}

impl Rules for Elementwise<'_> {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        sum_of_terms(tangents, |input, tangent| self.times_partial(call, input, tangent, Mode::Forward))
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, wanted, |input, cotangent| {
            self.times_partial(call, input, cotangent, Mode::Reverse)
        })
    }

    fn vmap(&self, inputs: &[Batched], _size: usize) -> Result<Vec<Array>> {
        apply_to(self.0.clone(), &align_all(inputs)?)
    }
}

impl Elementwise<'_> {
    /// `d` times the derivative of the output by one input.
    fn times_partial(&self, call: &Call, input: usize, d: &Array, mode: Mode) -> Result<Option<Array>> {
        match (self.0, call.inputs) {
            (&Primitive::Unary(op), [x]) => unary(op, x, call.output(), d, mode),
            (&Primitive::Binary(op), [a, b]) => binary(op, [a, b], call.output(), input == 0, d, mode),
            (Primitive::Select, [mask, ..]) if input == 1 => select(mask, d, 0).map(Some),
            (Primitive::Select, [mask, ..]) if input == 2 => select(mask, 0, d).map(Some),
            // Truncating to an integer is flat almost everywhere.
            (Primitive::Cast(to), [x]) => Ok((to.is_inexact() || !x.dtype().is_inexact()).then(|| d.clone())),
            _ => Ok(None),
        }
    }
}

/// For `y = op(x)`.
fn unary(op: UnaryOp, x: &Array, y: &Array, d: &Array, mode: Mode) -> Result<Option<Array>> {
    use UnaryOp::*;
    // Factored, which is more accurate near ±1.
    let one_minus_square = |x: &Array| multiply(subtract(1, x)?, add(1, x)?);
    match op {
        Sign | Not | Floor | Ceil | Round | Trunc => return Ok(None),
        Abs => multiply(d, ops::sign(x)?),
        Negative => negative(d),
        Real => ops::real(d),
        Imag if mode == Mode::Forward => ops::imag(d),
        Imag => complex_from_parts(0, d),
        Sqrt => divide(multiply(d, 0.5)?, y),
        Rsqrt => multiply(multiply(d, -0.5)?, divide(y, x)?),
        Exp => multiply(d, y),
        Expm1 => multiply(d, exp(x)?),
        Log => divide(d, x),
        Log2 => divide(d, multiply(x, LN_2)?),
        Log10 => divide(d, multiply(x, LN_10)?),
        Log1p => divide(d, add(x, 1)?),
        Sin => multiply(d, ops::cos(x)?),
        Cos => multiply(d, negative(ops::sin(x)?)?),
        Tan => multiply(d, add(square(y)?, 1)?),
        Asin => multiply(d, rsqrt(one_minus_square(x)?)?),
        Acos => multiply(d, negative(rsqrt(one_minus_square(x)?)?)?),
        Atan => divide(d, add(square(widened(x)?)?, 1)?),
        Sinh => multiply(d, ops::cosh(x)?),
        Cosh => multiply(d, ops::sinh(x)?),
        Tanh => multiply(d, subtract(1, square(y)?)?),
        Asinh => divide(d, ops::cosh(y)?),
        Acosh => divide(d, ops::sinh(y)?),
        Atanh => divide(d, one_minus_square(x)?),
        Erf => multiply(d, multiply(exp(negative(square(x)?)?)?, FRAC_2_SQRT_PI)?),
        ErfInv => multiply(d, divide(exp(square(y)?)?, FRAC_2_SQRT_PI)?),
        Sigmoid => multiply(d, multiply(y, subtract(1, y)?)?),
        Erfc => multiply(d, multiply(exp(negative(square(widened(x)?)?)?)?, -FRAC_2_SQRT_PI)?),
        Lgamma => multiply(d, ops::digamma(x)?),
        Digamma => multiply(d, ops::trigamma(x)?),
        I0 => multiply(d, ops::i1(x)?),
        I1 => {
            let (x, at_zero) = (widened(x)?, equal(x, 0)?);
            let ratio = select(&at_zero, 0.5, divide(ops::i1(&x)?, select(&at_zero, 1, &x)?)?)?;
            multiply(d, subtract(ops::i0(&x)?, ratio)?)
        }
    }
    .map(Some)
}

/// For `y = op(a, b)`, by `a` if `first` and else by `b`.
fn binary(
    op: BinaryOp,
    [a, b]: [&Array; 2],
    y: &Array,
    first: bool,
    d: &Array,
    mode: Mode,
) -> Result<Option<Array>> {
    use BinaryOp::*;
    let (own, other) = if first { (a, b) } else { (b, a) };
    // At a tie the second operand takes all.
    let first_where = |mask: Array| if first { select(mask, d, 0) } else { select(mask, 0, d) };
    match op {
        FloorDivide | Equal | NotEqual | Less | LessEqual | And | Or | Xor | ShiftLeft | ShiftRight => {
            return Ok(None);
        }
        CopySign | NextAfter if !first => return Ok(None),
        CopySign => multiply(d, multiply(ops::copysign(1, a)?, ops::copysign(1, b)?)?),
        Add | NextAfter => Ok(d.clone()),
        Subtract | Remainder if first => Ok(d.clone()),
        Subtract => negative(d),
        Remainder => negative(multiply(d, ops::floor_divide(a, b)?)?),
        Multiply if mode == Mode::Reverse => multiply(d, ops::conjugate(other)?),
        Multiply => multiply(d, other),
        Divide if first => divide(d, b),
        Divide => negative(multiply(d, divide(y, b)?)?),
        Power if first => {
            // At `a = 0` the constant `a⁰` has slope zero, not zero times infinity.
            let base = select(ops::logical_and(equal(a, 0)?, equal(b, 0)?)?, 1, a)?;
            multiply(d, multiply(b, ops::power(base, subtract(b, 1)?)?)?)
        }
        Power => {
            let at_zero = equal(a, 0)?;
            multiply(d, multiply(select(&at_zero, 0, y)?, ops::log(select(&at_zero, 1, a)?)?)?)
        }
        Maximum => first_where(ops::greater(a, b)?),
        Minimum => first_where(ops::less(a, b)?),
        Atan2 => {
            let slope = angle_slope(own, other)?;
            multiply(d, if first { slope } else { negative(slope)? })
        }
        LogAddExp => {
            let both_infinite = ops::logical_and(equal(a, b)?, ops::isinf(a)?)?;
            multiply(d, ops::sigmoid(select(both_infinite, 0, subtract(own, other)?)?)?)
        }
        Complex => match (mode, first) {
            (Mode::Forward, true) => complex_from_parts(d, 0),
            (Mode::Forward, false) => complex_from_parts(0, d),
            (Mode::Reverse, true) => ops::real(d),
            (Mode::Reverse, false) => ops::imag(d),
        },
    }
    .map(Some)
}

/// For a slope whose squares would overflow 16 bits long before the slope itself vanishes.
fn widened(x: &Array) -> Result<Array> {
    ops::astype(x, x.dtype().widened())
}

/// `other / (own² + other²)`, and zero at the origin.
fn angle_slope(own: &Array, other: &Array) -> Result<Array> {
    let (own, other) = (widened(own)?, widened(other)?);
    let scale = ops::common_scale(&own, &other)?;
    let (own, other) = (divide(own, &scale)?, divide(other, &scale)?);
    let squares = add(square(own)?, square(&other)?)?;
    divide(divide(other, select(&squares, &squares, 1)?)?, scale)
}
