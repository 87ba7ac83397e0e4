//! Arrays as Python numbers, lists, bytes and pickles.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyComplex, PyFloat, PyInt, PyList, PyTuple, PyType};
use unipool::bridge::count_copy;
use unipool::pool::CopyCause;
use unipool::{Array, Dtype, Number, Scalar, ops};

use super::from_python::{check_list_size, convert};
use super::{Object, PyArray};
use crate::arguments::Dims;
use crate::error::{Outcome, guard, raise};
use crate::interpreter::waiting;
use crate::results::Returned;

#[pymethods]
impl PyArray {
    /// Evaluates an array of one element, and returns that as a Python number.
    pub(super) fn item<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        let array = self.array(py);
        Ok(Number::from(waiting(py, || array.to_scalar())?).into_python(py)?)
    }

    /// Evaluates the array, and returns nested lists of Python numbers; without axes, one number.
    fn tolist<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        let array = self.array(py);
        check_list_size("tolist", array.shape(), size_of::<usize>())?;
        let view = waiting(py, || array.read())?;
        Ok(nest(py, array.shape(), &mut view.iter())?)
    }

    fn __bool__(&self, py: Python<'_>) -> Outcome<bool> {
        Ok(self.item(py)?.is_truthy()?)
    }

    fn __int__<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        self.converted(py.get_type::<PyInt>())
    }

    fn __float__<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        self.converted(py.get_type::<PyFloat>())
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        self.converted(py.get_type::<PyComplex>())
    }

    fn __index__<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        let array = self.array(py);
        if array.ndim() > 0 || !array.dtype().is_integer() {
            raise!(PyTypeError, "only an integer array without axes can be an index, not {array:?}");
        }
        self.item(py)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyBytes>> {
        let array = self.array(py);
        let view = waiting(py, || array.read_contiguous())?;
        let source = view.as_bytes().unwrap_or_default();
        Ok(PyBytes::new_with(py, source.len(), |target| {
            count_copy(CopyCause::Export, source.len(), || target.copy_from_slice(source));
            Ok(())
        })?)
    }

    // The bytes in row-major order, the dtype's name and the shape. Later releases must read this.
    fn __getstate__<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyTuple>> {
        let array = self.array(py);
        let bytes = Self::from(array.clone()).__bytes__(py)?;
        Ok((bytes, array.dtype().name(), PyTuple::new(py, array.shape())?).into_pyobject(py)?)
    }

    fn __setstate__(&self, state: &Object<'_>) -> Outcome<()> {
        let py = state.py();
        self.rebind(py, guard(|| from_state(state))?);
        Ok(())
    }
}

impl PyArray {
    fn converted<'py>(&self, kind: Bound<'py, PyType>) -> Outcome<Object<'py>> {
        Ok(kind.call1((self.item(kind.py())?,))?)
    }
}

fn nest<'py>(
    py: Python<'py>,
    shape: &[usize],
    elements: &mut dyn Iterator<Item = Scalar>,
) -> PyResult<Object<'py>> {
    let Some((&length, inner)) = shape.split_first() else {
        return Number::from(elements.next().expect("one for each index")).into_python(py);
    };
    // Unlike `PyList::new`, repeating raises if memory runs out.
    static ONE: PyOnceLock<Py<PyList>> = PyOnceLock::new();
    let one = ONE.get_or_try_init(py, || PyList::new(py, [py.None()]).map(Bound::unbind))?;
    let list = one.bind(py).as_sequence().repeat(length)?;
    for index in 0..length {
        if index % (1 << 16) == 0 {
            py.check_signals()?;
        }
        list.set_item(index, nest(py, inner, elements)?)?;
    }
    Ok(list.into_any())
}

/// Reads the state of our pickles, or of MLX's: a NumPy array and the number of the dtype.
fn from_state(state: &Bound<'_, PyAny>) -> Outcome<Array> {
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
