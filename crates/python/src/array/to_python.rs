//! Arrays as Python numbers, lists, NumPy arrays and pickles.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};
use unipool::bridge::count_copy;
use unipool::pool::CopyCause;
use unipool::{Array, Dtype, Number, Scalar, ops};

use super::from_python::convert;
use crate::arguments::{Dims, Returned};
use crate::error::{Outcome, raise};
use crate::exchange::buffer::numpy_bfloat16;
use crate::interpreter::waiting;

pub fn item<'py>(py: Python<'py>, array: &Array) -> Outcome<Bound<'py, PyAny>> {
    Ok(Number::from(waiting(py, || array.to_scalar())?).into_python(py)?)
}

pub fn list<'py>(py: Python<'py>, array: &Array) -> Outcome<Bound<'py, PyAny>> {
    let view = waiting(py, || array.read())?;
    Ok(nest(py, array.shape(), &mut view.iter())?)
}

fn nest<'py>(
    py: Python<'py>,
    shape: &[usize],
    elements: &mut dyn Iterator<Item = Scalar>,
) -> PyResult<Bound<'py, PyAny>> {
    let Some((&length, inner)) = shape.split_first() else {
        return Number::from(elements.next().expect("one for each index")).into_python(py);
    };
    // Unlike `PyList::new`, this raises if memory runs out.
    let list = PyList::new(py, [py.None()])?.as_sequence().repeat(length)?;
    for index in 0..length {
        list.set_item(index, nest(py, inner, elements)?)?;
    }
    Ok(list.into_any())
}

/// The elements in row-major order.
pub fn bytes<'py>(py: Python<'py>, array: &Array) -> Outcome<Bound<'py, PyBytes>> {
    let view = waiting(py, || array.read_contiguous())?;
    let source = view.as_bytes().unwrap_or_default();
    Ok(PyBytes::new_with(py, source.len(), |target| {
        count_copy(CopyCause::Export, source.len(), || target.copy_from_slice(source));
        Ok(())
    })?)
}

/// NumPy calls `__array__` when the buffer protocol fails: for bfloat16, and to learn of an error.
pub fn numpy<'py>(
    py: Python<'py>,
    array: Array,
    dtype: Option<Bound<'py, PyAny>>,
    copy: Option<bool>,
) -> Outcome<Bound<'py, PyAny>> {
    let numpy = py.import("numpy")?;
    let view = |array| {
        numpy.call_method1("asarray", (pyo3::types::PyMemoryView::from(&Array::into_python(array, py)?)?,))
    };
    let view = match (array.dtype(), numpy_bfloat16(py)) {
        (Dtype::BF16, Some(bfloat16)) => {
            view(ops::view(&array, Dtype::U16)?)?.call_method1("view", (bfloat16,))?
        }
        (Dtype::BF16, None) => raise!(PyTypeError, "NumPy needs the ml_dtypes package for bfloat16"),
        _ => view(array)?,
    };
    Ok(numpy.call_method1(if copy == Some(true) { "array" } else { "asarray" }, (view, dtype))?)
}

/// The state in a pickle: the bytes, the dtype's name and the shape. Later releases must read this.
pub fn state<'py>(py: Python<'py>, array: &Array) -> Outcome<Bound<'py, PyTuple>> {
    Ok((bytes(py, array)?, array.dtype().name(), PyTuple::new(py, array.shape())?).into_pyobject(py)?)
}

/// Reads [`state`], or MLX's: a NumPy array and the number of the dtype.
pub fn from_state(state: &Bound<'_, PyAny>) -> Outcome<Array> {
    if let Ok((values, number)) = state.extract::<(Bound<'_, PyAny>, usize)>()
        && let Some(&dtype) = Dtype::ALL.get(number)
    {
        let stored = if dtype == Dtype::BF16 { Dtype::U16 } else { dtype };
        return Ok(ops::view(&convert(&values, Some(stored), None)?, dtype)?);
    }
    let (bytes, name, shape) = state.extract::<(Bound<'_, PyBytes>, String, Dims)>()?;
    match Dtype::ALL.into_iter().find(|dtype| dtype.name() == name) {
        Some(dtype) => Ok(Array::from_bytes(bytes.as_bytes(), &shape, dtype)?),
        None => raise!(PyValueError, "[array] The pickle has the unknown dtype {name:?}."),
    }
}
