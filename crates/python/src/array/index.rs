//! What stands between square brackets, `array.at`, and iteration.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyInt, PyList, PySlice, PyTuple};
use smallvec::SmallVec;
use unipool::ops::{self, Index, Update};
use unipool::{Array, Dtype, MAX_RANK, Operand};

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

#[inline]
fn slice(object: &Bound<'_, PySlice>) -> Outcome<Index> {
    let [mut start, mut stop, mut step] = [0; 3];
    // SAFETY: it is a slice, and the three results have places.
    if unsafe { ffi::PySlice_Unpack(object.as_ptr(), &mut start, &mut stop, &mut step) } < 0 {
        return Err(bad_slice(object, PyErr::fetch(object.py())).into());
    }
    // Bounds that were left out come back as the extremes, or as zero for the start of a forward slice.
    let (first, last) = if step > 0 { (0, isize::MAX) } else { (isize::MAX, isize::MIN) };
    Ok(Index::Slice { start: (start != first).then_some(start), stop: (stop != last).then_some(stop), step })
}

#[cold]
fn bad_slice(object: &Bound<'_, PySlice>, error: PyErr) -> PyErr {
    // Evaluating a bound may have failed, or been interrupted.
    if !error.is_instance_of::<PyTypeError>(object.py()) && !error.is_instance_of::<PyValueError>(object.py())
    {
        return error;
    }
    let mut bounds = ["start", "stop", "step"].into_iter().filter_map(|name| object.getattr(name).ok());
    match bounds.find(|bound| !bound.is_none() && integer(bound).is_none()) {
        Some(bound) => {
            PyValueError::new_err(format!("[index] A slice takes integers, not {}.", type_name(&bound)))
        }
        None if error.is_instance_of::<PyValueError>(object.py()) => {
            PyValueError::new_err("[index] The step of a slice cannot be zero.")
        }
        None => error,
    }
}

#[inline]
fn item(object: &Bound<'_, PyAny>) -> Outcome<Index> {
    if let Ok(object) = object.cast_exact::<PySlice>() {
        slice(object)
    } else if object.is_none() {
        Ok(Index::NewAxis)
    } else if object.is(PyEllipsis::get(object.py())) {
        Ok(Index::Ellipsis)
    } else {
        indices(object)
    }
}

/// An integer, or anything that can be an array of them or a mask.
fn indices(object: &Bound<'_, PyAny>) -> Outcome<Index> {
    Ok(if let Some(array) = as_array(object) {
        Index::Array(array)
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

/// An item for each axis, a new axis for each of the result's, and an ellipsis.
const MAX_KEYS: usize = 2 * MAX_RANK + 1;

type Items = SmallVec<[Index; 4]>;

#[inline]
fn items(key: &Bound<'_, PyAny>) -> Outcome<Items> {
    let mut items = Items::new();
    match key.cast::<PyTuple>() {
        Ok(tuple) => {
            if tuple.len() > MAX_KEYS {
                raise!(PyValueError, "[index] Too many indices: an array has at most {MAX_RANK} axes.");
            }
            for each in tuple.iter_borrowed() {
                items.push(item(&each)?);
            }
        }
        Err(_) => items.push(item(key)?),
    }
    Ok(items)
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
        let py = key.py();
        let (array, items) = (self.array(py), items(key)?);
        let part = run(py, &items, || ops::index(&array, &items))?;
        let is_view = !items.iter().any(|item| matches!(item, Index::Array(_)));
        Ok(Out(if is_view { part } else { part.unaliased() }))
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> Outcome<()> {
        let (py, items) = (key.py(), items(key)?);
        let value = match Value::of(value)? {
            Some(value) => value,
            None => Value::Array(convert(value, Some(self.array(py).dtype()), None)?),
        };
        let mut array = self.array(py);
        let mut result = run(py, &items, || ops::assign(&array, &items, value.arg()))?;
        // Another thread has assigned meanwhile. The masks are known by now, so this time the GIL is kept.
        while array.id() != self.0.borrow(py).id() {
            array = self.array(py);
            result = guard(|| Ok(ops::assign(&array, &items, value.arg())?))?;
        }
        drop(array);
        self.rebind(py, result.unaliased());
        Ok(())
    }

    fn __iter__(&self, py: Python<'_>) -> PyResult<ArrayIterator> {
        self.__len__(py).map(|_| ArrayIterator { array: self.array(py), next: AtomicUsize::new(0) })
    }

    /// Updates by index that return a new array, such as `a.at[index].add(value)`.
    #[getter]
    fn at(&self, py: Python<'_>) -> ArrayAt {
        ArrayAt { array: self.array(py), items: None }
    }
}

/// `a.at[index]`: its methods return `a` updated there. A place named several times takes every update.
#[pyclass(module = "unipool.core", frozen)]
pub struct ArrayAt {
    array: Array,
    items: Option<Items>,
}

impl ArrayAt {
    fn update(&self, py: Python<'_>, value: Value, how: Update) -> Outcome<Out> {
        let Some(items) = &self.items else { raise!(PyValueError, "[at] An index is needed: a.at[index]") };
        run(py, items, || ops::update(&self.array, items, value, how)).map(Array::unaliased).map(Out)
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
