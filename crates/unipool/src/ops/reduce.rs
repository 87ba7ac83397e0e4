//! Reductions. They accumulate in a wide type, and with `keepdims` leave their axes at length one.

use unipool_ir::{AxisSet, Dtype, Primitive, ReduceOp, Reduction, Result, Tuple, ensure};

use super::axes::resolve_set;
use super::compare::integer_distance;
use super::{
    Axes, add, astype, complex_from_parts, diagonal, divide, equal, exp, flat_at_zero, flatten, full, imag,
    iota, isfinite, isnan, log, logical_and, logical_or, multiply, real, reshape_to, resolve_axis, select,
    sqrt, square, squeeze_set, stop_gradient, subtract,
};
use crate::Array;
use crate::deferred::Call;
use crate::graph::{Composition, Idiom, Trace};
use crate::transforms::straight_through;

pub(crate) fn reduce(a: &Array, reduction: Reduction, axes: AxisSet, keepdims: bool) -> Result<Array> {
    if axes.is_empty() {
        return Ok(a.clone());
    }
    if count(a, axes) > 0 {
        return Array::apply(Primitive::Reduce { reduction, axes, keepdims }, &[a]);
    }
    let shape = if keepdims { axes.collapse(a.shape()) } else { axes.remove(a.shape()) };
    match reduction {
        Reduction::Fold(ReduceOp::Sum) => full(&shape, 0, a.dtype()),
        Reduction::Fold(op) => full(&shape, crate::Number::from(op.identity(a.dtype())), a.dtype()),
        Reduction::Mean => full(&shape, f64::NAN, a.dtype()),
    }
}

pub(crate) fn fold(a: &Array, op: ReduceOp, axes: AxisSet, keepdims: bool) -> Result<Array> {
    reduce(a, Reduction::Fold(op), axes, keepdims)
}

/// The number of elements that each result covers.
pub(crate) fn count(a: &Array, axes: AxisSet) -> usize {
    axes.iter().map(|axis| a.shape()[axis]).product()
}

/// `a` in the dtype of its sums: integers of at least 32 bits.
pub(super) fn summable(a: &Array) -> Result<Array> {
    match a.dtype() {
        Dtype::Bool | Dtype::I8 | Dtype::I16 => astype(a, Dtype::I32),
        Dtype::U8 | Dtype::U16 => astype(a, Dtype::U32),
        _ => Ok(a.clone()),
    }
}

/// Over no axes nothing is accumulated, and the dtype stays.
fn accumulate(a: &Array, op: ReduceOp, axes: AxisSet, keepdims: bool) -> Result<Array> {
    if axes.is_empty() { Ok(a.clone()) } else { fold(&summable(a)?, op, axes, keepdims) }
}

/// The sum over `axes`.
pub fn sum(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    accumulate(a, ReduceOp::Sum, resolve_set("sum", axes.listed(), a.ndim())?, keepdims)
}

/// The product over `axes`.
pub fn prod(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    let axes = resolve_set("prod", axes.listed(), a.ndim())?;
    let product = accumulate(a, ReduceOp::Prod, axes, keepdims)?;
    zero_beats_overflow(product, a, |kinds| fold(kinds, ReduceOp::Max, axes, keepdims))
}

/// Products of `factors`, made zero where they are NaN only because a zero met an overflow. `greatest` takes the
/// maximum over what each product covers.
pub(crate) fn zero_beats_overflow(
    products: Array,
    factors: &Array,
    greatest: impl FnOnce(&Array) -> Result<Array>,
) -> Result<Array> {
    if !factors.dtype().is_inexact() {
        return Ok(products);
    }
    let kinds = select(isfinite(factors)?, astype(equal(factors, 0)?, Dtype::I32)?, 2)?;
    let mended = select(logical_and(isnan(&products)?, equal(greatest(&kinds)?, 1)?)?, 0, &products)?;
    Ok(straight_through(&products, mended))
}

fn extreme(name: &str, op: ReduceOp, a: &Array, axes: AxisSet, keepdims: bool) -> Result<Array> {
    ensure!(count(a, axes) > 0, "[{name}] An empty axis of shape {} has no extreme.", Tuple(a.shape()));
    fold(a, op, axes, keepdims)
}

/// The greatest element over `axes`, or NaN if there is one.
pub fn max(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    extreme("max", ReduceOp::Max, a, resolve_set("max", axes.listed(), a.ndim())?, keepdims)
}

/// The least element over `axes`, or NaN if there is one.
pub fn min(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    extreme("min", ReduceOp::Min, a, resolve_set("min", axes.listed(), a.ndim())?, keepdims)
}

/// [`min`] and [`max`].
pub fn minmax(a: &Array, axes: impl Axes, keepdims: bool) -> Result<(Array, Array)> {
    Ok((min(a, &axes, keepdims)?, max(a, &axes, keepdims)?))
}

/// Whether every element over `axes` is nonzero.
pub fn all(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    fold(&astype(a, Dtype::Bool)?, ReduceOp::Min, resolve_set("all", axes.listed(), a.ndim())?, keepdims)
}

/// Whether any element over `axes` is nonzero.
pub fn any(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    fold(&astype(a, Dtype::Bool)?, ReduceOp::Max, resolve_set("any", axes.listed(), a.ndim())?, keepdims)
}

/// How many elements over `axes` are nonzero.
pub fn count_nonzero(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    let axes = resolve_set("count_nonzero", axes.listed(), a.ndim())?;
    fold(&astype(astype(a, Dtype::Bool)?, super::index_dtype(count(a, axes)))?, ReduceOp::Sum, axes, keepdims)
}

fn mean_over(a: &Array, axes: AxisSet, keepdims: bool) -> Result<Array> {
    match a.dtype().inexact() {
        Dtype::C64 => {
            complex_from_parts(mean_over(&real(a)?, axes, keepdims)?, mean_over(&imag(a)?, axes, keepdims)?)
        }
        dtype => reduce(&astype(a, dtype)?, Reduction::Mean, axes, keepdims),
    }
}

/// The mean over `axes`.
pub fn mean(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    mean_over(a, resolve_set("mean", axes.listed(), a.ndim())?, keepdims)
}

/// The variance in the wide type, and the dtype to narrow it to.
fn wide_variance(a: &Array, axes: Option<&[isize]>, keepdims: bool, ddof: f64) -> Result<(Array, Dtype)> {
    let axes = resolve_set("var", axes, a.ndim())?;
    // Large integers that lie close together, such as timestamps, keep their differences.
    let shifted = match a.dtype().is_integer() && a.dtype().size() >= 4 {
        true => integer_distance(a, &fold(a, ReduceOp::Min, axes, true)?)?,
        false => a.clone(),
    };
    let wide = astype(shifted, a.dtype().inexact().widened())?;
    let deviation = subtract(&wide, mean_over(&wide, axes, true)?)?;
    let (squares, dtype) = match a.dtype().inexact() {
        Dtype::C64 => (add(square(real(&deviation)?)?, square(imag(&deviation)?)?)?, Dtype::F32),
        dtype => (square(deviation)?, dtype),
    };
    if ddof == 0.0 {
        return Ok((mean_over(&squares, axes, keepdims)?, dtype));
    }
    // Counted by the graph, so that it holds for other shapes too.
    let ones = add(astype(equal(&squares, -1)?, squares.dtype())?, 1)?;
    let freedom = super::maximum(subtract(fold(&ones, ReduceOp::Sum, axes, keepdims)?, ddof)?, 0)?;
    Ok((divide(fold(&squares, ReduceOp::Sum, axes, keepdims)?, freedom)?, dtype))
}

/// The variance over `axes`: the sum of squared deviations over the count less `ddof`.
pub fn var(a: &Array, axes: impl Axes, keepdims: bool, ddof: f64) -> Result<Array> {
    let (variance, dtype) = wide_variance(a, axes.listed(), keepdims, ddof)?;
    astype(variance, dtype)
}

/// The square root of [`var`].
pub fn std(a: &Array, axes: impl Axes, keepdims: bool, ddof: f64) -> Result<Array> {
    let (variance, dtype) = wide_variance(a, axes.listed(), keepdims, ddof)?;
    astype(flat_at_zero(&variance, |variance| sqrt(variance))?, dtype)
}

/// `log(sum(exp(a)))` over `axes`, without overflow.
pub fn logsumexp(a: &Array, axes: impl Axes, keepdims: bool) -> Result<Array> {
    let (axes, dtype) = (resolve_set("logsumexp", axes.listed(), a.ndim())?, a.dtype().inexact());
    Composition::LogSumExp { axes, keepdims }.record_one(&[a], |inputs| {
        let (shift, rest) = logsumexp_parts(&astype(inputs[0], dtype.widened())?, axes)?;
        squeeze_set(&astype(add(rest, shift)?, dtype)?, if keepdims { AxisSet::EMPTY } else { axes })
    })
}

/// Two terms that add up to [`logsumexp`], with the axes kept: the peak, and a small rest.
pub(crate) fn logsumexp_parts(a: &Array, axes: AxisSet) -> Result<(Array, Array)> {
    ensure!(count(a, axes) > 0, "[logsumexp] An axis of shape {} to sum over is empty.", Tuple(a.shape()));
    let peak = fold(&real(stop_gradient(a)?)?, ReduceOp::Max, axes, true)?;
    let shift = select(isfinite(&peak)?, &peak, 0)?;
    let total = fold(&exp(subtract(a, &shift)?)?, ReduceOp::Sum, axes, true)?;
    if !total.is_traced() {
        return Ok((shift, log(total)?));
    }
    // Where every term is impossible the slope is zero, not 0 / 0.
    let is_zero = equal(&total, 0)?;
    Ok((shift, select(&is_zero, f64::NEG_INFINITY, log(select(&is_zero, 1, total)?)?)?))
}

/// `exp(a)`, scaled to sum to one over `axes`. It is always computed in at least `float32`.
pub fn softmax(a: &Array, axes: impl Axes) -> Result<Array> {
    let (axes, dtype) = (resolve_set("softmax", axes.listed(), a.ndim())?, a.dtype().inexact());
    let result = Composition::Softmax(axes).record_one(&[a], |inputs| {
        let wide = astype(inputs[0], dtype.widened())?;
        let weights = exp(subtract(&wide, fold(&stop_gradient(&wide)?, ReduceOp::Max, axes, true)?)?)?;
        astype(multiply(&weights, super::reciprocal(fold(&weights, ReduceOp::Sum, axes, true)?)?)?, dtype)
    })?;
    // Only that of attention's scores is worth a mark.
    let is_of_heads = a.ndim() >= 4 && axes == AxisSet::EMPTY.with(a.ndim() - 1);
    Ok(if is_of_heads { result.known_as(Idiom::Softmax, &[a]) } else { result })
}

fn first_extreme(name: &str, op: ReduceOp, a: &Array, axis: Option<isize>, keepdims: bool) -> Result<Array> {
    let Some(axis) = axis else {
        let place = first_extreme(name, op, &flatten(a, 0, -1)?, Some(0), false)?;
        return reshape_to(&place, &vec![1; if keepdims { a.ndim() } else { 0 }]);
    };
    let axis = resolve_axis(name, axis, a.ndim())?;
    let (axes, length) = (AxisSet::EMPTY.with(axis), a.shape()[axis]);
    Composition::FirstExtreme { op, axis, keepdims }.record_one(&[a], |inputs| {
        let a = stop_gradient(inputs[0])?;
        let mut hit = equal(&a, extreme(name, op, &a, axes, true)?)?;
        if a.dtype().is_inexact() {
            hit = logical_or(hit, isnan(&a)?)?;
        }
        let dtype = if u32::try_from(length).is_ok() { Dtype::U32 } else { Dtype::U64 };
        fold(&select(hit, iota(length, a.ndim() - 1 - axis, dtype)?, length)?, ReduceOp::Min, axes, keepdims)
    })
}

/// The index of the first greatest element, or of the first NaN, along `axis` or in the flattened array.
pub fn argmax(a: &Array, axis: Option<isize>, keepdims: bool) -> Result<Array> {
    if Trace::defers() {
        return Call::Argmax { axis, keepdims }.defer(&[Some(a)]);
    }
    first_extreme("argmax", ReduceOp::Max, a, axis, keepdims)
}

/// The index of the first least element, or of the first NaN, along `axis` or in the flattened array.
pub fn argmin(a: &Array, axis: Option<isize>, keepdims: bool) -> Result<Array> {
    if Trace::defers() {
        return Call::Argmin { axis, keepdims }.defer(&[Some(a)]);
    }
    first_extreme("argmin", ReduceOp::Min, a, axis, keepdims)
}

/// The sum of a [`diagonal`].
pub fn trace(a: &Array, offset: isize, row_axis: isize, column_axis: isize) -> Result<Array> {
    sum(&diagonal(a, offset, row_axis, column_axis)?, -1, false)
}
