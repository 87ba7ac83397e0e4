//! Comparisons, logic and selection.

use unipool_ir::{BinaryOp, Dtype, Primitive, Result, UnaryOp};

use super::{abs, add, all, astype, binary, imag, maximum, minimum, multiply, real, subtract, unary};
use crate::deferred::Call;
use crate::graph::Trace;
use crate::{Arg, Array, Number, Operand};

/// Whether one is `uint64` and the other signed. They are promoted to `float32`, which cannot tell large
/// neighbours apart.
pub(super) fn lack_common_integer(a: &Array, b: &Array) -> bool {
    a.dtype().is_integer() && b.dtype().is_integer() && !a.dtype().promote(b.dtype()).is_integer()
}

/// Where `uint64` does not hold both of two arrays that [`lack_common_integer`].
fn either_is_negative(a: &Array, b: &Array) -> Result<Array> {
    less(if a.dtype().is_signed() { a } else { b }, 0)
}

/// `|a - b|` for integers, exactly: it is unsigned, since it may be beyond their dtype.
pub(super) fn integer_distance(a: &Array, b: &Array) -> Result<Array> {
    let wrapped = subtract(maximum(a, b)?, minimum(a, b)?)?;
    let size = wrapped.dtype().size();
    let unsigned = Dtype::ALL.into_iter().find(|dtype| dtype.is_unsigned() && dtype.size() == size);
    astype(&wrapped, unsigned.unwrap_or(wrapped.dtype()))
}

fn compare(op: BinaryOp, a: Arg, b: Arg) -> Result<Array> {
    let dtype = a.promote(b);
    if let (Arg::Array(x), Arg::Array(y)) = (a, b)
        && lack_common_integer(x, y)
    {
        return select(either_is_negative(x, y)?, binary(op, a, b, dtype)?, binary(op, a, b, Dtype::U64)?);
    }
    // An integer that the array's dtype cannot hold is beyond all its elements, as an infinity is.
    let infinity = |arg: Arg| match arg {
        Arg::Number(number @ Number::Int(value)) if number.to_scalar(dtype).is_err() => {
            Some(Arg::Number(Number::Float(f64::INFINITY.copysign(value as f64))))
        }
        _ => None,
    };
    match (infinity(a), infinity(b)) {
        (None, None) => binary(op, a, b, dtype),
        (Some(_), Some(_)) => binary(op, a, b, Dtype::F64),
        (left, right) => binary(op, left.unwrap_or(a), right.unwrap_or(b), Dtype::F32),
    }
}

macro_rules! predicates {
    ($($(#[$doc:meta])* $name:ident($a:ident, $b:ident) = $body:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name($a: impl Operand, $b: impl Operand) -> Result<Array> {
            let ($a, $b) = ($a.arg(), $b.arg());
            $body
        }
    )*};
}

predicates! {
    /// `a == b`.
    equal(a, b) = compare(BinaryOp::Equal, a, b);
    /// `a != b`.
    not_equal(a, b) = compare(BinaryOp::NotEqual, a, b);
    /// `a < b`.
    less(a, b) = compare(BinaryOp::Less, a, b);
    /// `a <= b`.
    less_equal(a, b) = compare(BinaryOp::LessEqual, a, b);
    /// `a > b`.
    greater(a, b) = compare(BinaryOp::Less, b, a);
    /// `a >= b`.
    greater_equal(a, b) = compare(BinaryOp::LessEqual, b, a);
    /// Whether both are nonzero.
    logical_and(a, b) = binary(BinaryOp::And, a, b, Dtype::Bool);
    /// Whether either is nonzero.
    logical_or(a, b) = binary(BinaryOp::Or, a, b, Dtype::Bool);
    /// Whether exactly one is nonzero.
    logical_xor(a, b) = binary(BinaryOp::Xor, a, b, Dtype::Bool);
}

/// Whether it is zero.
pub fn logical_not(a: impl Operand) -> Result<Array> {
    unary(UnaryOp::Not, a.arg(), Dtype::Bool)
}

/// `a` where `condition` is nonzero, else `b`: NumPy's `where`.
pub fn select(condition: impl Operand, a: impl Operand, b: impl Operand) -> Result<Array> {
    fn select(condition: Arg, a: Arg, b: Arg) -> Result<Array> {
        let dtype = a.promote(b);
        Array::apply(Primitive::Select, &[&*condition.cast(Dtype::Bool)?, &*a.cast(dtype)?, &*b.cast(dtype)?])
    }
    select(condition.arg(), a.arg(), b.arg())
}

/// Whether it is NaN.
pub fn isnan(a: &Array) -> Result<Array> {
    not_equal(a, a)
}

fn equals_infinity(a: &Array, infinity: f64) -> Result<Array> {
    if a.dtype().is_inexact() { equal(a, infinity) } else { isnan(a) }
}

/// Whether it is plus infinity.
pub fn isposinf(a: &Array) -> Result<Array> {
    equals_infinity(a, f64::INFINITY)
}

/// Whether it is minus infinity.
pub fn isneginf(a: &Array) -> Result<Array> {
    equals_infinity(a, f64::NEG_INFINITY)
}

/// Whether it, or one of its parts, is infinite.
pub fn isinf(a: &Array) -> Result<Array> {
    if a.dtype() == Dtype::C64 {
        logical_or(isinf(&real(a)?)?, isinf(&imag(a)?)?)
    } else {
        isposinf(&abs(a)?)
    }
}

/// Whether it is neither infinite nor NaN.
pub fn isfinite(a: &Array) -> Result<Array> {
    match a.dtype() {
        Dtype::C64 => logical_and(isfinite(&real(a)?)?, isfinite(&imag(a)?)?),
        dtype if dtype.is_float() => less(abs(a)?, f64::INFINITY),
        _ => equal(a, a),
    }
}

/// `a` with NaN and the infinities replaced, these by default with the extreme finite values.
pub fn nan_to_num(a: &Array, nan: f64, posinf: Option<f64>, neginf: Option<f64>) -> Result<Array> {
    let Some((greatest, ..)) = a.dtype().float_limits() else { return Ok(a.clone()) };
    if a.dtype() == Dtype::C64 {
        let [re, im] = [real(a)?, imag(a)?].map(|part| nan_to_num(&part, nan, posinf, neginf));
        return super::complex_from_parts(re?, im?);
    }
    let finite = select(isposinf(a)?, posinf.unwrap_or(greatest), a)?;
    select(isnan(a)?, nan, select(isneginf(a)?, neginf.unwrap_or(-greatest), finite)?)
}

/// Whether `|a - b| <= atol + rtol * |b|`. An infinity is close only to itself.
pub fn isclose(a: &Array, b: &Array, rtol: f64, atol: f64, equal_nan: bool) -> Result<Array> {
    let dtype = a.dtype().promote(b.dtype());
    let (x, y) = (astype(a, dtype.inexact().widened())?, astype(b, dtype.inexact().widened())?);
    // Taken in the integers' own type, since floats could not tell large neighbours apart.
    let distance = match dtype {
        _ if dtype.is_integer() => integer_distance(a, b)?,
        _ if lack_common_integer(a, b) => {
            let exact = integer_distance(&astype(a, Dtype::U64)?, &astype(b, Dtype::U64)?)?;
            select(either_is_negative(a, b)?, abs(subtract(&x, &y)?)?, exact)?
        }
        _ => abs(subtract(&x, &y)?)?,
    };
    let near = less_equal(distance, add(multiply(abs(&y)?, rtol)?, atol)?)?;
    let finite = logical_and(isfinite(&x)?, isfinite(&y)?)?;
    logical_or(logical_and(near, finite)?, same(a, b, equal_nan)?)
}

fn same(a: &Array, b: &Array, equal_nan: bool) -> Result<Array> {
    if equal_nan { logical_or(equal(a, b)?, logical_and(isnan(a)?, isnan(b)?)?) } else { equal(a, b) }
}

/// Whether every pair of elements [`isclose`].
pub fn allclose(a: &Array, b: &Array, rtol: f64, atol: f64, equal_nan: bool) -> Result<Array> {
    all(&isclose(a, b, rtol, atol, equal_nan)?, .., false)
}

/// Whether the shapes and all elements are equal.
pub fn array_equal(a: &Array, b: &Array, equal_nan: bool) -> Result<Array> {
    if Trace::defers() {
        return Call::ArrayEqual { equal_nan }.defer(&[Some(a), Some(b)]);
    }
    Trace::note_fixed_shape();
    if a.shape() == b.shape() { all(&same(a, b, equal_nan)?, .., false) } else { Array::constant(false) }
}
