//! Joining, padding, and picking elements by index.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use unipool::ops::{self, Index, PadMode};
use unipool::{Array, Number};

use crate::arguments::{Arr, Arrays, Count, Dims, Ints, Value, as_array, items};
use crate::declare::operations;
use crate::error::{Outcome, guard, raise};
use crate::results::{Out, Returned};

/// NumPy's ways to give the widths before and after each of `rank` axes.
fn pad_widths(widths: &Bound<'_, PyAny>, rank: usize) -> Outcome<Vec<(usize, usize)>> {
    let pair = |object: &Bound<'_, PyAny>| match object.extract::<Dims>()?[..] {
        [both] => Ok((both, both)),
        [before, after] => Ok((before, after)),
        _ => raise!(PyValueError, "[pad] An axis takes one width or two, not {object}."),
    };
    let is_nested = widths.get_item(0).is_ok_and(|first| first.len().is_ok());
    let pairs = if is_nested { items(widths, pair)? } else { vec![pair(widths)?] };
    Ok(if pairs.len() == 1 { pairs.repeat(rank) } else { pairs })
}

fn rolled(a: &Array, shifts: &[isize], axes: Option<&[isize]>) -> Outcome<Array> {
    let Some(axes) = axes else {
        return Ok(shifts.iter().try_fold(a.clone(), |a, &shift| ops::roll(&a, shift, None))?);
    };
    let count = if axes.len() == 1 { shifts.len() } else { axes.len() };
    if shifts.len() != count && shifts.len() != 1 {
        raise!(PyValueError, "[roll] {} shifts do not go with {} axes.", shifts.len(), axes.len());
    }
    let moves = shifts.iter().cycle().zip(axes.iter().cycle()).take(count);
    Ok(moves.into_iter().try_fold(a.clone(), |a, (&shift, &axis)| ops::roll(&a, shift, Some(axis)))?)
}

/// `take` of one index is a view.
fn take_one(a: &Array, index: isize, axis: Option<isize>) -> unipool::Result<Array> {
    ops::index(
        &axis.map_or_else(|| ops::flatten(a, 0, -1), |axis| ops::moveaxis(a, axis, 0))?,
        &[Index::At(index)],
    )
}

operations! {
    /// `a` stored in row-major order or, if allowed and already so, in column-major order.
    fn contiguous(a: Arr, /, allow_col_major: bool = false, *) => ops::contiguous(&a, allow_col_major);
    /// `a`, which gradients treat as a constant.
    fn stop_gradient(a: Arr, /, *) => ops::stop_gradient(&a);

    /// Joins arrays along an axis that they have; with `axis=None`, flattened.
    fn concatenate(arrays: Arrays, axis: Option<isize> = Some(0), *) => match axis {
        Some(axis) => ops::concatenate(&arrays, axis),
        None => ops::concatenate(&arrays.iter().map(|a| ops::flatten(a, 0, -1)).collect::<Result<Vec<_>, _>>()?, 0),
    };
    /// Joins arrays of one shape along a new axis.
    fn stack(arrays: Arrays, axis: Option<isize> = Some(0), *) => ops::stack(&arrays, axis.unwrap_or(0));
    /// Repeats each element along `axis`, or in the flattened array.
    fn repeat(array: Arr, repeats: Count, axis: Option<isize> = None, *) => ops::repeat(&array, repeats.0, axis);
    /// Repeats the whole array, `reps` times along its last axes.
    fn tile(a: Arr, reps: Dims, *) => ops::tile(&a, &reps);
    /// Moves elements along axes, or through the flattened array; those that leave re-enter.
    fn roll(a: Arr, /, shift: Ints, axis: Option<Ints> = None, *) => rolled(&a, &shift, axis.as_deref());
    /// Surrounds `a`. `pad_width` is a width, `(before, after)`, or such a pair for each axis.
    ///
    /// `mode` is "constant", "edge", "reflect" or "symmetric", as in NumPy.
    fn pad(a: Arr, pad_width: &Bound<'_, PyAny>, mode: &str = "constant", constant_values: Value = (Value::int(0), "0"), *) => {
        let widths = pad_widths(pad_width, a.ndim())?;
        match mode {
            "constant" => ops::pad(&a, &widths, constant_values),
            "edge" => ops::pad_from(&a, &widths, PadMode::Edge),
            "reflect" => ops::pad_from(&a, &widths, PadMode::Reflect),
            "symmetric" => ops::pad_from(&a, &widths, PadMode::Symmetric),
            _ => raise!(PyValueError, "[pad] The mode is constant, edge, reflect or symmetric, not {mode:?}."),
        }
    };

    /// The entries of `axis`, or of the flattened array, at `indices`, whose axes take its place.
    fn take(a: Arr, /, indices: Value, axis: Option<isize> = None, *) => match indices {
        Value::Number(Number::Int(index)) => take_one(&a, index.try_into().unwrap_or(isize::MAX), axis),
        _ => ops::take(&a, &indices.array()?, axis),
    };
    /// From each line along `axis`, the elements that the matching line of `indices` names.
    fn take_along_axis(a: Arr, /, indices: Arr, axis: Option<isize> = Some(-1), *) => ops::take_along_axis(&a, &indices, axis);
    /// `a` with `values` where `take_along_axis` would read. Of several for one place, the last stays.
    fn put_along_axis(a: Arr, /, indices: Arr, values: Value, axis: Option<isize> = None, *)
        => ops::put_along_axis(&a, &indices, values, axis);
    /// The box of `slice_size` that begins at the computed `start_indices` along `axes`.
    fn slice(a: Arr, start_indices: Arr, axes: Ints, slice_size: Dims, *) => ops::slice(&a, &start_indices, &axes, &slice_size);
    /// `a` with `update` where `slice` would read.
    fn slice_update(a: Arr, update: Arr, start_indices: Arr, axes: Ints, *)
        => ops::slice_update(&a, &update, &start_indices, &axes);
}

/// The shape that all of `shapes` broadcast to.
#[pyfunction(signature = (*shapes))]
fn broadcast_shapes(py: Python<'_>, shapes: Vec<Dims>) -> Outcome<Bound<'_, PyTuple>> {
    if shapes.is_empty() {
        raise!(PyValueError, "[broadcast_shapes] At least one shape is needed.");
    }
    Ok(PyTuple::new(py, ops::broadcast_shapes(shapes.iter().map(|shape| &shape[..]))?)?)
}

/// `inputs`, an array or a list, such that evaluating any of them first evaluates the `dependencies`.
#[pyfunction]
fn depends<'py>(inputs: &Bound<'py, PyAny>, dependencies: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
    let results =
        guard(|| Ok(ops::depends(&Arrays::one_or_many(inputs)?, &Arrays::one_or_many(dependencies)?)?))?;
    let list = PyList::new(inputs.py(), results.unaliased().into_iter().map(Out))?;
    Ok(if as_array(inputs).is_some() { list.get_item(0)? } else { list.into_any() })
}

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: broadcast_shapes, depends);
    register(module)
}
