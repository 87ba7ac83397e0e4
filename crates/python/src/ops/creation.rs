//! Arrays made from a few numbers.

use pyo3::prelude::*;
use unipool::{Array, Number, Operand, ops};

use crate::arguments::{Arr, Arrays, Count, Dims, Type, Value, argument, as_number, or_float32};
use crate::declare::operations;
use crate::error::{Outcome, raise, type_name};
use crate::results::Tuple;

/// An integer or a float, also from an array of one element.
#[derive(Clone, Copy)]
struct Real(Number);

argument!(Real, |object| {
    let number = match Value::of(object)? {
        Some(Value::Number(number)) => Some(number),
        Some(Value::Array(array)) if array.size() == 1 => as_number(&object.call_method0("item")?)?,
        _ => None,
    };
    match number {
        Some(Number::Bool(truth)) => Ok(Self(Number::Int(truth.into()))),
        Some(number @ (Number::Int(_) | Number::Float(_))) => Ok(Self(number)),
        _ => raise!(PyTypeError, "expected an integer or a float, not {}", type_name(object)),
    }
});

fn range(start: Option<Real>, stop: Option<Real>, step: Option<Real>, dtype: Option<Type>) -> Outcome<Array> {
    let (start, stop) = match (start, stop) {
        (Some(start), Some(stop)) => (start.0, stop.0),
        (Some(stop), None) | (None, Some(stop)) => (Number::Int(0), stop.0),
        (None, None) => raise!(PyTypeError, "[arange] It needs a stop."),
    };
    let step = step.map_or(Number::Int(1), |step| step.0);
    let natural = start.dtype(None).promote(stop.dtype(None)).promote(step.dtype(None));
    Ok(ops::arange(start, stop, step, dtype.map_or(natural, |dtype| dtype.0))?)
}

fn like(a: &Array, value: Value, dtype: Option<Type>) -> unipool::Result<Array> {
    ops::full_like(&ops::astype(a, dtype.map_or(a.dtype(), |dtype| dtype.0))?, value)
}

operations! {
    /// An array of zeros, by default float32.
    fn zeros(shape: Dims, dtype: Option<Type> = None, *) => ops::zeros(&shape, or_float32(dtype));
    /// An array of ones, by default float32.
    fn ones(shape: Dims, dtype: Option<Type> = None, *) => ops::ones(&shape, or_float32(dtype));
    /// `vals` broadcast to `shape`, by default with their own dtype.
    fn full(shape: Dims, vals: Value, dtype: Option<Type> = None, *)
        => ops::full(&shape, &vals, dtype.map_or(vals.arg().dtype(), |dtype| dtype.0));
    /// Zeros with the shape of `a`, and by default its dtype.
    fn zeros_like(a: Arr, /, dtype: Option<Type> = None, *) => like(&a, Value::int(0), dtype);
    /// Ones with the shape of `a`, and by default its dtype.
    fn ones_like(a: Arr, /, dtype: Option<Type> = None, *) => like(&a, Value::int(1), dtype);
    /// `vals` broadcast to the shape of `a`, by default with its dtype.
    fn full_like(a: Arr, vals: Value, dtype: Option<Type> = None, *) => like(&a, vals, dtype);
    /// The numbers from `start` up to, but not including, `stop`; from zero if only one is given.
    ///
    /// Element `i` is `start + i * step`, rounded once.
    fn arange(start: Option<Real> = None, stop: Option<Real> = None, step: Option<Real> = None, dtype: Option<Type> = None, *)
        => range(start, stop, step, dtype);
    /// `num` evenly spaced numbers from `start` to `stop`, which is the last one if `endpoint` is set.
    fn linspace(start: f64, stop: f64, num: Count = (Count(50), "50"), endpoint: bool = true, dtype: Option<Type> = None)
        => ops::linspace(start, stop, num.0, endpoint, or_float32(dtype));
    /// An `n` by `m` matrix with ones on the diagonal that lies `k` above the main one.
    fn eye(n: Count, m: Option<Count> = None, k: isize = 0, dtype: Option<Type> = None, *)
        => ops::eye(n.0, m.unwrap_or(n).0, k, or_float32(dtype));
    /// The identity matrix.
    fn identity(n: Count, dtype: Option<Type> = None, *) => ops::identity(n.0, or_float32(dtype));
    /// An `n` by `m` matrix with ones on and below diagonal `k`.
    fn tri(n: Count, m: Option<Count> = None, k: isize = 0, dtype: Option<Type> = None, *)
        => ops::tri(n.0, m.unwrap_or(n).0, k, or_float32(dtype));
    /// `x` with zeros above diagonal `k` of its last two axes.
    fn tril(x: Arr, k: isize = 0, *) => ops::tril(&x, k);
    /// `x` with zeros below diagonal `k` of its last two axes.
    fn triu(x: Arr, k: isize = 0, *) => ops::triu(&x, k);
    /// Diagonal `k` of a matrix, or the matrix that has a vector as that diagonal.
    fn diag(a: Arr, /, k: isize = 0, *) => ops::diag(&a, k);
    /// Coordinate grids from coordinate vectors. `indexing` "xy" swaps the first two axes, "ij" does not.
    fn meshgrid(*arrays, sparse: bool = false, indexing: &str = "xy") -> Tuple => match indexing {
        "xy" | "ij" => ops::meshgrid(&arrays.extract::<Arrays>()?, sparse, indexing == "xy").map(Tuple),
        _ => raise!(PyValueError, "[meshgrid] The indexing must be 'xy' or 'ij', not {indexing:?}."),
    };
    /// The triangular window of `M` points.
    fn bartlett(M: isize, *) => ops::bartlett(M.max(0) as usize);
    /// Blackman's window of `M` points.
    fn blackman(M: isize, *) => ops::blackman(M.max(0) as usize);
    /// Hamming's window of `M` points.
    fn hamming(M: isize, *) => ops::hamming(M.max(0) as usize);
    /// Hann's window of `M` points.
    fn hanning(M: isize, *) => ops::hanning(M.max(0) as usize);
}
