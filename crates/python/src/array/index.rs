//! What stands between square brackets, `array.at`, and iteration.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyInt, PyList, PySlice, PyTuple};
use unipool::ops::{self, Index, Update};
use unipool::{Array, Dtype};

use super::PyArray;
use super::from_python::convert;
use crate::arguments::{Value, array_like, as_array};
use crate::error::{Outcome, guard, raise, type_name};
use crate::exchange;
use crate::interpreter::waiting;
use crate::results::Out;

/// An integer, saturated: nothing beyond `isize` is in range, or makes a slice differ.
fn integer(object: &Bound<'_, PyAny>) -> Option<isize> {
    match object.extract::<isize>() {
        Ok(integer) => Some(integer),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            Some(if object.lt(0).ok()? { -isize::MAX } else { isize::MAX })
        }
        Err(_) => None,
    }
}

fn item(object: &Bound<'_, PyAny>) -> Outcome<Index> {
    let py = object.py();
    if object.is_instance_of::<PySlice>() {
        let bound = |name| {
            let bound = object.getattr(name)?;
            match (!bound.is_none()).then(|| integer(&bound)) {
                Some(None) => {
                    raise!(PyValueError, "[index] A slice takes integers, not {}.", type_name(&bound))
                }
                integer => Outcome::Ok(integer.flatten()),
            }
        };
        let (start, stop) = (bound(intern!(py, "start"))?, bound(intern!(py, "stop"))?);
        return Ok(Index::Slice { start, stop, step: bound(intern!(py, "step"))?.unwrap_or(1) });
    }
    Ok(if let Some(array) = as_array(object) {
        Index::Array(array)
    } else if object.is_none() {
        Index::NewAxis
    } else if object.is(PyEllipsis::get(py)) {
        Index::Ellipsis
    } else if object.is_instance_of::<PyBool>()
        || object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
    {
        let array = convert(object, None, None)?;
        Index::Array(if array.size() == 0 { ops::astype(array, Dtype::I32)? } else { array })
    } else if let Some(index) =
        (object.is_instance_of::<PyInt>() || object.len().is_err()).then(|| integer(object)).flatten()
    {
        Index::At(index)
    } else {
        match array_like(object)?
            .map_or_else(|| exchange::import(object, None, None), |array| Ok(Some(array)))?
        {
            Some(array) => Index::Array(array),
            None => raise!(PyValueError, "[index] A {} cannot index an array.", type_name(object)),
        }
    })
}

fn items(key: &Bound<'_, PyAny>) -> Outcome<Vec<Index>> {
    match key.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter_borrowed().map(|each| item(&each)).collect(),
        Err(_) => Ok(vec![item(key)?]),
    }
}

/// Runs an indexing operation, which may evaluate a mask.
fn run(
    py: Python<'_>,
    items: &[Index],
    work: impl FnOnce() -> unipool::Result<Array> + Send,
) -> Outcome<Array> {
    let has_mask = items.iter().any(|item| matches!(item, Index::Array(mask) if mask.dtype() == Dtype::Bool));
    if has_mask { waiting(py, work) } else { guard(|| Ok(work()?)) }
}

#[pymethods]
impl PyArray {
    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> Outcome<Out> {
        let (array, items) = (self.array(), items(key)?);
        run(key.py(), &items, || ops::index(&array, &items)).map(Out)
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> Outcome<()> {
        let (array, items) = (self.array(), items(key)?);
        let value = match Value::of(value)? {
            Some(value) => value,
            None => Value::Array(convert(value, Some(array.dtype()), None)?),
        };
        self.rebind(run(key.py(), &items, || ops::assign(&array, &items, value))?);
        Ok(())
    }

    fn __iter__(&self) -> PyResult<ArrayIterator> {
        self.__len__().map(|_| ArrayIterator { array: self.array(), next: AtomicUsize::new(0) })
    }

    /// Updates by index that return a new array, such as `a.at[index].add(value)`.
    #[getter]
    fn at(&self) -> ArrayAt {
        ArrayAt { array: self.array(), items: None }
    }
}

/// `a.at[index]`: its methods return `a` updated there. A place named several times takes every update.
#[pyclass(module = "unipool.core", frozen)]
pub struct ArrayAt {
    array: Array,
    items: Option<Vec<Index>>,
}

impl ArrayAt {
    fn update(&self, py: Python<'_>, value: Value, how: Update) -> Outcome<Out> {
        let Some(items) = &self.items else { raise!(PyValueError, "[at] An index is needed: a.at[index]") };
        run(py, items, || ops::update(&self.array, items, value, how)).map(Out)
    }
}

#[pymethods]
impl ArrayAt {
    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> Outcome<Self> {
        Ok(Self { array: self.array.clone(), items: Some(items(key)?) })
    }

    /// Adds `value`.
    fn add(&self, py: Python<'_>, value: Value) -> Outcome<Out> {
        self.update(py, value, Update::Add)
    }

    /// Subtracts `value`.
    fn subtract(&self, py: Python<'_>, value: Value) -> Outcome<Out> {
        self.update(py, value, Update::Subtract)
    }

    /// Multiplies by `value`.
    fn multiply(&self, py: Python<'_>, value: Value) -> Outcome<Out> {
        self.update(py, value, Update::Multiply)
    }

    /// Divides by `value`.
    fn divide(&self, py: Python<'_>, value: Value) -> Outcome<Out> {
        self.update(py, value, Update::Divide)
    }

    /// Keeps the greater of the element and `value`.
    fn maximum(&self, py: Python<'_>, value: Value) -> Outcome<Out> {
        self.update(py, value, Update::Maximum)
    }

    /// Keeps the lesser of the element and `value`.
    fn minimum(&self, py: Python<'_>, value: Value) -> Outcome<Out> {
        self.update(py, value, Update::Minimum)
    }
}

/// Goes through the first axis of an array.
#[pyclass(module = "unipool.core", frozen)]
pub struct ArrayIterator {
    array: Array,
    next: AtomicUsize,
}

#[pymethods]
impl ArrayIterator {
    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(&self) -> Outcome<Option<Out>> {
        let index = self.next.fetch_add(1, Relaxed);
        let entry = || guard(|| Ok(Out(ops::index(&self.array, &[Index::At(index as isize)])?)));
        (index < self.array.shape()[0]).then(entry).transpose()
    }
}
