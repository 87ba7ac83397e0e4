//! Elementwise operations. Their operands broadcast, and may be numbers or NumPy arrays.

use unipool::{Array, Error, ErrorKind, Operand, ops};

use crate::arguments::{Arr, Type, Value};
use crate::declare::operations;

/// MLX's functions, unlike its operators, refuse floats with a `RuntimeError`.
fn on_bits(
    a: Value,
    b: Value,
    operation: fn(Value, Value) -> unipool::Result<Array>,
) -> unipool::Result<Array> {
    let has_floats = a.arg().promote(b.arg()).is_inexact();
    operation(a, b)
        .map_err(|error| if has_floats { Error::new(ErrorKind::Runtime, error.to_string()) } else { error })
}

operations! {
    /// The magnitude, which is float32 for a complex number.
    fn abs(a: Value, /, *) => ops::abs(a);
    /// `-a`.
    fn negative(a: Value, /, *) => ops::negative(a);
    /// `a` as it is.
    fn positive(a: Value, /, *) => ops::positive(a);
    /// -1, 0 or 1; for a complex number, its direction.
    fn sign(a: Value, /, *) => ops::sign(a);
    /// `a * a`.
    fn square(a: Value, /, *) => ops::square(a);
    /// `1 / a`.
    fn reciprocal(a: Value, /, *) => ops::reciprocal(a);
    /// Rounded down.
    fn floor(a: Value, /, *) => ops::floor(a);
    /// Rounded up.
    fn ceil(a: Value, /, *) => ops::ceil(a);
    /// Rounded toward zero.
    fn trunc(a: Value, /, *) => ops::trunc(a);
    /// The logarithm of the magnitude of the gamma function.
    fn lgamma(a: Value, /, *) => ops::lgamma(a);
    /// The derivative of `lgamma`.
    fn digamma(a: Value, /, *) => ops::digamma(a);
    /// `1 - erf(a)`, accurate where that is small.
    fn erfc(a: Value, /, *) => ops::erfc(a);
    /// The modified Bessel function of the first kind, of order zero.
    fn i0(a: Value, /, *) => ops::i0(a);
    /// The modified Bessel function of the first kind, of order one.
    fn i1(a: Value, /, *) => ops::i1(a);
    /// `sqrt(a * a + b * b)`, without overflow or underflow on the way.
    fn hypot(a: Value, b: Value, /, *) => ops::hypot(a, b);
    /// The magnitude of `a` with the sign of `b`.
    fn copysign(a: Value, b: Value, /, *) => ops::copysign(a, b);
    /// The next value of their dtype after `a` toward `b`.
    fn nextafter(a: Value, b: Value, /, *) => ops::nextafter(a, b);
    /// `a * log(b)`, but zero where `a` is, unless `b` is NaN.
    fn xlogy(a: Value, b: Value, /, *) => ops::xlogy(a, b);
    /// The square root.
    fn sqrt(a: Value, /, *) => ops::sqrt(a);
    /// One over the square root.
    fn rsqrt(a: Value, /, *) => ops::rsqrt(a);
    /// `e ** a`.
    fn exp(a: Value, /, *) => ops::exp(a);
    /// `exp(a) - 1`, accurate near zero.
    fn expm1(a: Value, /, *) => ops::expm1(a);
    /// The natural logarithm.
    fn log(a: Value, /, *) => ops::log(a);
    /// The logarithm to base 2.
    fn log2(a: Value, /, *) => ops::log2(a);
    /// The logarithm to base 10.
    fn log10(a: Value, /, *) => ops::log10(a);
    /// `log(1 + a)`, accurate near zero.
    fn log1p(a: Value, /, *) => ops::log1p(a);
    /// The sine.
    fn sin(a: Value, /, *) => ops::sin(a);
    /// The cosine.
    fn cos(a: Value, /, *) => ops::cos(a);
    /// The tangent.
    fn tan(a: Value, /, *) => ops::tan(a);
    /// The inverse sine.
    fn arcsin(a: Value, /, *) => ops::arcsin(a);
    /// The inverse cosine.
    fn arccos(a: Value, /, *) => ops::arccos(a);
    /// The inverse tangent.
    fn arctan(a: Value, /, *) => ops::arctan(a);
    /// The hyperbolic sine.
    fn sinh(a: Value, /, *) => ops::sinh(a);
    /// The hyperbolic cosine.
    fn cosh(a: Value, /, *) => ops::cosh(a);
    /// The hyperbolic tangent.
    fn tanh(a: Value, /, *) => ops::tanh(a);
    /// The inverse hyperbolic sine.
    fn arcsinh(a: Value, /, *) => ops::arcsinh(a);
    /// The inverse hyperbolic cosine.
    fn arccosh(a: Value, /, *) => ops::arccosh(a);
    /// The inverse hyperbolic tangent.
    fn arctanh(a: Value, /, *) => ops::arctanh(a);
    /// The error function.
    fn erf(a: Value, /, *) => ops::erf(a);
    /// The inverse of `erf`.
    fn erfinv(a: Value, /, *) => ops::erfinv(a);
    /// `1 / (1 + exp(-a))`.
    fn sigmoid(a: Value, /, *) => ops::sigmoid(a);
    /// Radians as degrees.
    fn degrees(a: Value, /, *) => ops::degrees(a);
    /// Degrees as radians.
    fn radians(a: Value, /, *) => ops::radians(a);
    /// The real part.
    fn real(a: Value, /, *) => ops::real(a);
    /// The imaginary part.
    fn imag(a: Value, /, *) => ops::imag(a);
    /// Whether it is zero.
    fn logical_not(a: Value, /, *) => ops::logical_not(a);

    /// The complex conjugate.
    fn conjugate(a: Value, *) => ops::conjugate(a);
    /// Every bit flipped, of integers or bool.
    fn bitwise_invert(a: Value, *) => ops::bitwise_invert(a);

    /// Whether it is NaN.
    fn isnan(a: Value, *) => ops::isnan(&a.array()?);
    /// Whether it is infinite.
    fn isinf(a: Value, *) => ops::isinf(&a.array()?);
    /// Whether it is plus infinity.
    fn isposinf(a: Value, *) => ops::isposinf(&a.array()?);
    /// Whether it is minus infinity.
    fn isneginf(a: Value, *) => ops::isneginf(&a.array()?);
    /// Whether it is neither infinite nor NaN.
    fn isfinite(a: Value, *) => ops::isfinite(&a.array()?);

    /// `a + b`.
    fn add(a: Value, b: Value, *) => ops::add(a, b);
    /// `a - b`.
    fn subtract(a: Value, b: Value, *) => ops::subtract(a, b);
    /// `a * b`.
    fn multiply(a: Value, b: Value, *) => ops::multiply(a, b);
    /// `a / b`, in floating point even for integers.
    fn divide(a: Value, b: Value, *) => ops::divide(a, b);
    /// `a / b` rounded down. An integer divided by zero gives zero.
    fn floor_divide(a: Value, b: Value, *) => ops::floor_divide(a, b);
    /// The remainder of `floor_divide`, with the sign of `b`.
    fn remainder(a: Value, b: Value, *) => ops::remainder(a, b);
    /// `a == b`.
    fn equal(a: Value, b: Value, *) => ops::equal(a, b);
    /// `a != b`.
    fn not_equal(a: Value, b: Value, *) => ops::not_equal(a, b);
    /// `a < b`.
    fn less(a: Value, b: Value, *) => ops::less(a, b);
    /// `a <= b`.
    fn less_equal(a: Value, b: Value, *) => ops::less_equal(a, b);
    /// `a > b`.
    fn greater(a: Value, b: Value, *) => ops::greater(a, b);
    /// `a >= b`.
    fn greater_equal(a: Value, b: Value, *) => ops::greater_equal(a, b);
    /// `a & b`, of integers or bool.
    fn bitwise_and(a: Value, b: Value, *) => on_bits(a, b, ops::bitwise_and);
    /// `a | b`, of integers or bool.
    fn bitwise_or(a: Value, b: Value, *) => on_bits(a, b, ops::bitwise_or);
    /// `a ^ b`, of integers or bool.
    fn bitwise_xor(a: Value, b: Value, *) => on_bits(a, b, ops::bitwise_xor);
    /// `a << b`.
    fn left_shift(a: Value, b: Value, *) => on_bits(a, b, ops::left_shift);
    /// `a >> b`, keeping the sign.
    fn right_shift(a: Value, b: Value, *) => on_bits(a, b, ops::right_shift);

    /// `a ** b`.
    fn power(a: Value, b: Value, /, *) => ops::power(a, b);
    /// The greater of the two, or NaN if either is.
    fn maximum(a: Value, b: Value, /, *) => ops::maximum(a, b);
    /// The lesser of the two, or NaN if either is.
    fn minimum(a: Value, b: Value, /, *) => ops::minimum(a, b);
    /// The angle of the point whose y is `a` and x is `b`.
    fn arctan2(a: Value, b: Value, /, *) => ops::arctan2(a, b);
    /// `log(exp(a) + exp(b))`, without overflow.
    fn logaddexp(a: Value, b: Value, /, *) => ops::logaddexp(a, b);
    /// Whether both are nonzero.
    fn logical_and(a: Value, b: Value, /, *) => ops::logical_and(a, b);
    /// Whether either is nonzero.
    fn logical_or(a: Value, b: Value, /, *) => ops::logical_or(a, b);
    /// Whether exactly one is nonzero.
    fn logical_xor(a: Value, b: Value, /, *) => ops::logical_xor(a, b);

    /// `floor_divide` and `remainder`.
    fn divmod(a: Value, b: Value, *) -> Vec<Array> => ops::divmod(a, b).map(|(quotient, rest)| vec![quotient, rest]);
    /// Rounded to `decimals` places after the point, or before it if negative. Ties go to even.
    fn round(a: Value, /, decimals: i32 = 0, *) => ops::round_to(&a.array()?, decimals);
    /// `a` kept within the bounds, of which one may be `None`.
    fn clip(a: Arr, /, a_min: Option<Value>, a_max: Option<Value>, *)
        => ops::clip(&a, a_min.as_ref().map(Operand::arg), a_max.as_ref().map(Operand::arg));
    /// `x` where `condition` is nonzero, else `y`.
    fn r#where(condition: Value, x: Value, y: Value, /, *) => ops::select(condition, x, y);
    /// The elements converted to `dtype`. Floats become integers by truncating and saturating.
    fn astype(a: Arr, /, dtype: Type, *) => ops::astype(a, dtype.0);
    /// `a` with NaN and the infinities replaced, these by default with the extreme finite values.
    fn nan_to_num(a: Value, nan: f64 = 0.0, posinf: Option<f64> = None, neginf: Option<f64> = None, *)
        => ops::nan_to_num(&a.array()?, nan, posinf, neginf);
    /// Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself.
    fn isclose(a: Value, b: Value, /, rtol: f64 = 1e-5, atol: f64 = 1e-8, *, equal_nan: bool = false)
        => ops::isclose(&a.beside(&b)?, &b.beside(&a)?, rtol, atol, equal_nan);
    /// Whether `isclose` holds for every element.
    fn allclose(a: Value, b: Value, /, rtol: f64 = 1e-5, atol: f64 = 1e-8, *, equal_nan: bool = false)
        => ops::allclose(&a.beside(&b)?, &b.beside(&a)?, rtol, atol, equal_nan);
    /// Whether the shapes and all elements are equal.
    fn array_equal(a: Value, b: Value, *, equal_nan: bool = false)
        => ops::array_equal(&a.beside(&b)?, &b.beside(&a)?, equal_nan);
}
