//! Arrays made from a few numbers.

use std::f64::consts::TAU;

use unipool_ir::{Dtype, Primitive, Result, Shape, Tuple, ensure, error};

use super::{
    abs, add, astype, broadcast_to, contiguous, cos, diagonal, divide, equal, expand_dims, flatten,
    greater_equal, less_equal, multiply, reshape, select, signed, subtract,
};
use crate::deferred::Call;
use crate::graph::Trace;
use crate::{Arg, Array, Number, Operand};

/// An array of `shape` with `value`, which is broadcast to it.
pub fn full(shape: &[usize], value: impl Operand, dtype: Dtype) -> Result<Array> {
    if !shape.is_empty() {
        Trace::note_fixed_shape();
    }
    match value.arg() {
        Arg::Number(number) => {
            Array::apply(Primitive::Fill(number.to_scalar(dtype)?, Shape::from_slice(shape)), &[])
        }
        Arg::Array(array) => contiguous(&broadcast_to(&astype(array, dtype)?, shape)?, false),
    }
}

/// An array of zeros.
pub fn zeros(shape: &[usize], dtype: Dtype) -> Result<Array> {
    full(shape, 0, dtype)
}

/// An array of ones.
pub fn ones(shape: &[usize], dtype: Dtype) -> Result<Array> {
    full(shape, 1, dtype)
}

/// [`full`] with the shape and dtype of `a`.
pub fn full_like(a: &Array, value: impl Operand) -> Result<Array> {
    if Trace::defers() {
        return Call::FullLike.defer(&[Some(a), Some(&astype(value, a.dtype())?)]);
    }
    full(a.shape(), value, a.dtype())
}

/// Zeros with the shape and dtype of `a`.
pub fn zeros_like(a: &Array) -> Result<Array> {
    full_like(a, 0)
}

/// Ones with the shape and dtype of `a`.
pub fn ones_like(a: &Array) -> Result<Array> {
    full_like(a, 1)
}

/// The narrower signed dtype that holds every index into an axis of `length`.
pub(crate) fn index_dtype(length: usize) -> Dtype {
    if i32::try_from(length).is_ok() { Dtype::I32 } else { Dtype::I64 }
}

/// The indices of an axis of `length`, followed by `trailing` axes of length one.
pub(crate) fn iota(length: usize, trailing: usize, dtype: Dtype) -> Result<Array> {
    Trace::note_fixed_shape();
    let indices = Array::apply(Primitive::Iota(length, dtype), &[])?;
    expand_dims(&indices, signed(1..=trailing))
}

/// The numbers from `start` up to, but not including, `stop`. Element `i` is `start + i * step`,
/// rounded once.
pub fn arange(
    start: impl Into<Number>,
    stop: impl Into<Number>,
    step: impl Into<Number>,
    dtype: Dtype,
) -> Result<Array> {
    ensure!(dtype != Dtype::Bool, "[arange] A range of bool is not supported.");
    let bounds = [start.into(), stop.into(), step.into()];
    let too_long = || error!(Value, "[arange] The range is too long to allocate.");
    if let [Number::Int(start), Number::Int(stop), Number::Int(step)] = bounds {
        ensure!(step != 0, "[arange] The step cannot be zero.");
        let distance = stop.saturating_sub(start).saturating_mul(step.signum()).max(0).unsigned_abs();
        let length = usize::try_from(distance.div_ceil(step.unsigned_abs())).map_err(|_| too_long())?;
        return progression(start, step, length, dtype);
    }
    let [start, stop, step] =
        bounds.map(|number| number.to_scalar(Dtype::F64).map_or(f64::NAN, |s| s.to_f64()));
    ensure!(
        start.is_finite() && stop.is_finite() && !step.is_nan(),
        "[arange] {start} to {stop} by {step} is no finite range."
    );
    ensure!(step != 0.0, "[arange] The step cannot be zero.");
    let goes_on = (stop - start) * step.signum() > 0.0;
    let length = if goes_on { ((stop - start) / step).ceil().max(1.0) } else { 0.0 };
    let length = usize::try_from(length as u128).map_err(|_| too_long())?;
    let step = if length > 1 { step } else { 0.0 };
    if dtype.is_integer() {
        // As in NumPy: the first two elements are truncated, and fix the step.
        return progression(
            start as i128,
            ((start + step) as i128).saturating_sub(start as i128),
            length,
            dtype,
        );
    }
    line(start, step, length, dtype)
}

/// `start + i * step` in integers.
fn progression(start: i128, step: i128, length: usize, dtype: Dtype) -> Result<Array> {
    let last = start.saturating_add(step.saturating_mul(length.saturating_sub(1) as i128));
    let fits = |dtype: &Dtype| [start, last].iter().all(|&end| Number::Int(end).to_scalar(*dtype).is_ok());
    let exact = [index_dtype(length), Dtype::I64, Dtype::U64].into_iter().find(fits);
    let Some(exact) = exact else { return line(start as f64, step as f64, length, dtype) };
    // Wrapping arithmetic gives the right elements even where the step itself does not fit.
    let wrapped = |value| Array::constant(unipool_ir::Scalar::from_i128(value, exact));
    let mut values = iota(length, 0, exact)?;
    if step != 1 {
        values = multiply(values, wrapped(step)?)?;
    }
    if start != 0 {
        values = add(values, wrapped(start)?)?;
    }
    astype(values, dtype)
}

/// `start + i * step` in double precision, unless integers will do.
fn line(start: f64, step: f64, length: usize, dtype: Dtype) -> Result<Array> {
    if [start, step].iter().all(|x| x.fract() == 0.0 && x.abs() < 2f64.powi(31)) && length < 1 << 31 {
        return progression(start as i128, step as i128, length, dtype);
    }
    astype(add(multiply(astype(iota(length, 0, index_dtype(length))?, Dtype::F64)?, step)?, start)?, dtype)
}

/// `count` evenly spaced numbers from `start` to `stop`, which is the last one if `endpoint` is set.
pub fn linspace(start: f64, stop: f64, count: usize, endpoint: bool, dtype: Dtype) -> Result<Array> {
    let intervals = count.saturating_sub(usize::from(endpoint)).max(1);
    let step = stop / intervals as f64 - start / intervals as f64;
    let values = line(start, step, count, dtype)?;
    if !endpoint || count < 2 {
        return Ok(values);
    }
    select(equal(iota(count, 0, index_dtype(count))?, intervals)?, full(&[], stop, dtype)?, values)
}

/// For each element of a matrix, how far its diagonal lies above the main one.
fn diagonal_numbers(rows: usize, columns: usize) -> Result<Array> {
    let dtype = index_dtype(rows.max(columns));
    subtract(iota(columns, 0, dtype)?, iota(rows, 1, dtype)?)
}

/// A matrix with ones on the diagonal that lies `k` above the main one, and zeros elsewhere.
pub fn eye(rows: usize, columns: usize, k: isize, dtype: Dtype) -> Result<Array> {
    astype(equal(diagonal_numbers(rows, columns)?, k)?, dtype)
}

/// The identity matrix.
pub fn identity(size: usize, dtype: Dtype) -> Result<Array> {
    eye(size, size, 0, dtype)
}

/// A matrix with ones on and below diagonal `k`, and zeros above.
pub fn tri(rows: usize, columns: usize, k: isize, dtype: Dtype) -> Result<Array> {
    astype(less_equal(diagonal_numbers(rows, columns)?, k)?, dtype)
}

fn diagonal_numbers_of(op: &str, a: &Array) -> Result<Array> {
    match *a.shape() {
        [.., rows, columns] => diagonal_numbers(rows, columns),
        _ => Err(error!(Value, "[{op}] Shape {} has fewer than two axes.", Tuple(a.shape()))),
    }
}

/// `a` with zeros above diagonal `k` of its last two axes.
pub fn tril(a: &Array, k: isize) -> Result<Array> {
    select(less_equal(diagonal_numbers_of("tril", a)?, k)?, a, false)
}

/// `a` with zeros below diagonal `k` of its last two axes.
pub fn triu(a: &Array, k: isize) -> Result<Array> {
    select(greater_equal(diagonal_numbers_of("triu", a)?, k)?, a, false)
}

/// Diagonal `k` of a matrix, or the matrix that has a vector as that diagonal.
pub fn diag(a: &Array, k: isize) -> Result<Array> {
    ensure!(matches!(a.ndim(), 1 | 2), "[diag] Shape {} is neither a vector nor a matrix.", Tuple(a.shape()));
    if a.ndim() == 2 {
        return diagonal(a, k, 0, 1);
    }
    let side = a.size().saturating_add(k.unsigned_abs());
    let on_diagonal = eye(side, side, k, Dtype::Bool)?;
    let widths = if k > 0 { (side - a.size(), 0) } else { (0, side - a.size()) };
    select(on_diagonal, super::pad(a, &[widths], false)?, false)
}

/// Coordinate grids from coordinate vectors. With `cartesian`, the first two axes are swapped, as in
/// NumPy's `xy` indexing; with `sparse`, each grid has length one along the others' axes.
pub fn meshgrid(vectors: &[Array], sparse: bool, cartesian: bool) -> Result<Vec<Array>> {
    let grid = |(place, vector): (usize, &Array)| {
        let mut shape = vec![1; vectors.len()];
        shape[if cartesian && place < 2 && vectors.len() > 1 { 1 - place } else { place }] =
            vector.size() as isize;
        reshape(&flatten(vector, 0, -1)?, &shape)
    };
    let grids = vectors.iter().enumerate().map(grid).collect::<Result<Vec<_>>>()?;
    if sparse { Ok(grids) } else { super::broadcast_arrays(&grids) }
}

/// Applies `shape` to positions from zero to one.
fn window(length: usize, shape: impl FnOnce(Array) -> Result<Array>) -> Result<Array> {
    if length < 2 {
        return ones(&[length], Dtype::F32);
    }
    shape(divide(iota(length, 0, index_dtype(length))?, length - 1)?)
}

fn cosine_window(length: usize, [mean, first, second]: [f64; 3]) -> Result<Array> {
    window(length, |t| {
        let term = |weight: f64, turns: f64| multiply(cos(multiply(&t, TAU * turns)?)?, weight);
        add(subtract(mean, term(first, 1.0)?)?, term(second, 2.0)?)
    })
}

/// The triangular window.
pub fn bartlett(length: usize) -> Result<Array> {
    window(length, |t| subtract(1, abs(subtract(multiply(t, 2)?, 1)?)?))
}

/// Blackman's window.
pub fn blackman(length: usize) -> Result<Array> {
    cosine_window(length, [0.42, 0.5, 0.08])
}

/// Hamming's window.
pub fn hamming(length: usize) -> Result<Array> {
    cosine_window(length, [0.54, 0.46, 0.0])
}

/// Hann's window.
pub fn hanning(length: usize) -> Result<Array> {
    cosine_window(length, [0.5, 0.5, 0.0])
}
