//! The operations whose results are views: a write to lent bytes shows in both.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unipool::{Array, ops};

use crate::arguments::{Arr, Arrays, Count, Dims, Ints, Type, Value, items};
use crate::declare::operations;
use crate::error::Outcome;
use crate::results::{Returned, Tuple};

/// One result for one argument, else a list.
fn each(arrays: &Bound<'_, PyTuple>, function: fn(&Array) -> unipool::Result<Array>) -> Outcome<Py<PyAny>> {
    let results: Vec<Array> = items(arrays, |array| Ok(function(&array.extract::<Value>()?.array()?)?))?;
    let py = arrays.py();
    Ok(match &results[..] {
        [only] => only.clone().into_python(py)?.unbind(),
        _ => results.into_python(py)?.unbind(),
    })
}

operations! {
    views:
    /// The elements in row-major order under a new shape, in which one length may be -1.
    fn reshape(a: Arr, /, shape: Ints, *) => ops::reshape(&a, &shape);
    /// Merges the axes from `start_axis` to `end_axis` inclusive.
    fn flatten(a: Arr, /, start_axis: isize = 0, end_axis: isize = -1, *) => ops::flatten(&a, start_axis, end_axis);
    /// Splits `axis` into several, one of whose lengths may be -1.
    fn unflatten(a: Arr, /, axis: isize, shape: Ints, *) => ops::unflatten(&a, axis, &shape);
    /// Removes axes of length one: those named, or all there are.
    fn squeeze(a: Arr, /, axis: Option<Ints> = None, *) => ops::squeeze(&a, axis);
    /// Inserts axes of length one, named by their places in the result.
    fn expand_dims(a: Arr, /, axis: Ints, *) => ops::expand_dims(&a, axis);
    /// Puts the axes in the given order, or reverses them.
    fn transpose(a: Arr, /, axes: Option<Ints> = None, *) => ops::transpose(&a, axes);
    /// Exchanges the last two axes.
    fn matrix_transpose(a: Arr, /, *) => ops::matrix_transpose(&a);
    /// Exchanges two axes.
    fn swapaxes(a: Arr, /, axis1: isize, axis2: isize, *) => ops::swapaxes(&a, axis1, axis2);
    /// Moves one axis, keeping the order of the others.
    fn moveaxis(a: Arr, /, source: isize, destination: isize, *) => ops::moveaxis(&a, source, destination);
    /// Repeats `a` to fill `shape`, without copying.
    fn broadcast_to(a: Value, /, shape: Dims, *) => ops::broadcast_to(&a.array()?, &shape);
    /// The arrays, each broadcast to their common shape.
    fn broadcast_arrays(*arrays) -> Tuple => ops::broadcast_arrays(&arrays.extract::<Arrays>()?).map(Tuple);
    /// Each array with at least one axis.
    fn atleast_1d(*arys) -> Py<PyAny> => each(arys, ops::atleast_1d);
    /// Each array with at least two axes, the new ones in front.
    fn atleast_2d(*arys) -> Py<PyAny> => each(arys, ops::atleast_2d);
    /// Each array with at least three axes: a vector becomes `(1, N, 1)` and a matrix `(M, N, 1)`.
    fn atleast_3d(*arys) -> Py<PyAny> => each(arys, ops::atleast_3d);
    /// Any layout, in elements, over `a` in row-major order. One that reaches outside is refused.
    fn as_strided(a: Arr, /, shape: Option<Dims> = None, strides: Option<Ints> = None, offset: Count = (Count(0), "0"), *)
        => ops::as_strided(&a, shape.as_deref().unwrap_or(a.shape()), strides.as_deref(), offset.0);
    /// The same bytes as `dtype`. If its size differs, the last axis grows or shrinks.
    fn view(a: Value, dtype: Type, *) => ops::view(&a.array()?, dtype.0);
    /// Reverses the order of the elements along the given axes, or all.
    fn flip(a: Arr, /, axis: Option<Ints> = None, *) => ops::flip(&a, axis);
    /// The diagonal that lies `offset` above the main one of two axes, as a new last axis in their place.
    fn diagonal(a: Arr, offset: isize = 0, axis1: isize = 0, axis2: isize = 1) => ops::diagonal(&a, offset, axis1, axis2);
    /// The entries of `axis`, each without it.
    fn unstack(x: Arr, /, *, axis: isize = 0) -> Tuple => ops::unstack(&x, axis).map(Tuple);
    /// Cuts `axis` into that many equal parts, or before each of a list of indices.
    fn split(a: Arr, /, indices_or_sections: &Bound<'_, PyAny>, axis: isize = 0, *) -> Vec<Array>
        => match indices_or_sections.len() {
            Ok(_) => ops::split_at(&a, &indices_or_sections.extract::<Ints>()?, axis),
            Err(_) => ops::split(&a, indices_or_sections.extract::<Count>()?.0, axis),
        };
}
