//! The array class: a name for an immutable array, which in-place operators and assignment rebind.
//!
//! Its operators, indexing and conversions are in the modules beside this one.

pub mod from_python;
mod index;
mod lend;
mod operators;
mod to_python;

pub use from_python::convert;
use index::{ArrayAt, ArrayIterator};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use unipool::{Array, Dtype, ops, random};

use crate::arguments::{Ints, Type};
use crate::error::{Outcome, guard, raise, type_name};
use crate::exchange;
use crate::interpreter::{GilCell, waiting};
use crate::results::Out;
use crate::stream::StreamArgument;

type Object<'py> = Bound<'py, PyAny>;

/// array(val, dtype=None)
/// --
///
/// An immutable array that is computed when its value is needed. It has no location.
///
/// `val` is a number, nested lists, or an array of any library, whose values are copied. Python's and
/// NumPy's floats become float32 unless `dtype` says otherwise.
#[pyclass(name = "array", module = "unipool.core", frozen, sequence, subclass, weakref)]
pub struct PyArray(GilCell<Array>);

impl From<Array> for PyArray {
    #[inline]
    fn from(array: Array) -> Self {
        Self(GilCell::new(array))
    }
}

impl PyArray {
    #[inline]
    pub fn array(&self, py: Python<'_>) -> Array {
        self.0.borrow(py).clone()
    }

    /// Makes this object name another array.
    pub fn rebind(&self, py: Python<'_>, array: Array) {
        let old = self.0.replace(py, array);
        random::follow_assignment(&old, &self.0.borrow(py));
    }

    /// Records an operation, which must neither wait nor call Python.
    #[inline]
    fn map(&self, py: Python<'_>, function: impl FnOnce(&Array) -> unipool::Result<Array>) -> Outcome<Out> {
        guard(|| Ok(Out(function(&self.0.borrow(py))?.unaliased())))
    }

    /// Like [`PyArray::map`], for a view.
    #[inline]
    fn view(
        &self,
        py: Python<'_>,
        stream: Option<StreamArgument>,
        function: impl FnOnce(&Array) -> unipool::Result<Array>,
    ) -> Outcome<Out> {
        let _scope = stream.map(|stream| stream.0.enter());
        guard(|| Ok(Out(function(&self.0.borrow(py))?)))
    }
}

/// Lengths or axes, given one by one or as a sequence.
#[inline]
fn listed(arguments: &Bound<'_, PyTuple>) -> Outcome<Ints> {
    if arguments.len() == 1 { arguments.get_borrowed_item(0)?.extract() } else { Ints::of_tuple(arguments) }
}

#[pymethods]
impl PyArray {
    // `__init__` gives the value, so that subclasses and pickles can.
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = None)]
    fn new(py: Python<'_>, _args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Outcome<Self> {
        static EMPTY: PyOnceLock<Array> = PyOnceLock::new();
        Ok(EMPTY.get_or_try_init(py, || Array::from_slice::<f32>(&[], &[0]))?.clone().into())
    }

    #[pyo3(signature = (val, dtype = None))]
    fn __init__(&self, val: &Object<'_>, dtype: Option<Type>) -> PyResult<()> {
        let py = val.py();
        self.rebind(py, guard(|| convert(val, dtype.map(|dtype| dtype.0), Some(true)))?);
        Ok(())
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.array(py).shape())
    }

    /// The type of the elements.
    #[getter]
    fn dtype(&self, py: Python<'_>) -> Out<Dtype> {
        Out(self.0.borrow(py).dtype())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self, py: Python<'_>) -> usize {
        self.0.borrow(py).ndim()
    }

    /// The number of elements.
    #[getter]
    fn size(&self, py: Python<'_>) -> usize {
        self.0.borrow(py).size()
    }

    /// The bytes in one element.
    #[getter]
    fn itemsize(&self, py: Python<'_>) -> usize {
        self.0.borrow(py).dtype().size()
    }

    /// The bytes in all elements.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> usize {
        self.0.borrow(py).nbytes()
    }

    /// The array with its axes reversed.
    #[getter(T)]
    fn transposed(&self, py: Python<'_>) -> Outcome<Out> {
        self.view(py, None, |a| ops::transpose(a, ..))
    }

    /// The array with its last two axes exchanged.
    #[getter(mT)]
    fn matrix_transposed(&self, py: Python<'_>) -> Outcome<Out> {
        self.view(py, None, ops::matrix_transpose)
    }

    /// The real part.
    #[getter]
    fn real(&self, py: Python<'_>) -> Outcome<Out> {
        self.map(py, |a| ops::real(a))
    }

    /// The imaginary part.
    #[getter]
    fn imag(&self, py: Python<'_>) -> Outcome<Out> {
        self.map(py, |a| ops::imag(a))
    }

    /// The elements converted to `dtype`.
    #[pyo3(signature = (dtype, stream = None))]
    fn astype(&self, py: Python<'_>, dtype: Type, stream: Option<StreamArgument>) -> Outcome<Out> {
        let _scope = stream.map(|stream| stream.0.enter());
        self.map(py, |a| ops::astype(a, dtype.0))
    }

    /// As the function `reshape`; the lengths may also be given one by one.
    #[pyo3(signature = (*shape, stream = None))]
    fn reshape(
        &self,
        py: Python<'_>,
        shape: &Bound<'_, PyTuple>,
        stream: Option<StreamArgument>,
    ) -> Outcome<Out> {
        let shape = listed(shape)?;
        self.view(py, stream, |a| ops::reshape(a, &shape))
    }

    /// As the function `transpose`; the axes may also be given one by one.
    #[pyo3(signature = (*axes, stream = None))]
    fn transpose(
        &self,
        py: Python<'_>,
        axes: &Bound<'_, PyTuple>,
        stream: Option<StreamArgument>,
    ) -> Outcome<Out> {
        let axes = (!axes.is_empty()).then(|| listed(axes)).transpose()?;
        self.view(py, stream, |a| ops::transpose(a, axes))
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        match self.0.borrow(py).shape().first() {
            Some(&length) => Ok(length),
            None => raise!(PyTypeError, "an array without axes has no length, and nothing to iterate over"),
        }
    }

    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr() >> 4
    }

    fn __repr__(&self, py: Python<'_>) -> Outcome<String> {
        let array = self.array(py);
        waiting(py, || array.try_to_string())
    }

    fn __format__<'py>(&self, py: Python<'py>, format: &str) -> Outcome<Object<'py>> {
        Ok(match self.ndim(py) {
            0 => self.item(py)?.call_method1("__format__", (format,))?,
            _ if format.is_empty() => self.__repr__(py)?.into_bound_py_any(py)?,
            _ => raise!(PyTypeError, "the format {format:?} needs an array without axes"),
        })
    }

    fn __copy__(&self, py: Python<'_>) -> Outcome<Out> {
        exchange::snapshot(py, self.array(py)).map(Out)
    }

    fn __deepcopy__(&self, memo: &Object<'_>) -> Outcome<Out> {
        self.__copy__(memo.py())
    }

    #[pyo3(signature = (api_version = None))]
    fn __array_namespace__<'py>(
        &self,
        py: Python<'py>,
        api_version: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, PyModule>> {
        if let Some(version) = api_version {
            raise!(PyValueError, "api_version must be None, not a {}", type_name(version));
        }
        py.import("unipool.core")
    }
}

/// The functions that are also methods, with the array as their first argument.
const METHODS: &str = "abs all any argmax argmin conj cos cummax cummin cumprod cumsum diag diagonal exp flatten \
    log log10 log1p log2 logcumsumexp logsumexp max mean min moveaxis prod reciprocal round rsqrt sin split \
    sqrt square squeeze std sum swapaxes var view";

/// Binds a built-in function to the object that it is looked up on, as Python's own functions do.
#[pyclass(frozen)]
struct Method {
    function: Py<PyAny>,
    bind: Py<PyAny>,
}

#[pymethods]
impl Method {
    fn __get__(&self, instance: &Object<'_>, _owner: &Object<'_>) -> PyResult<Py<PyAny>> {
        let py = instance.py();
        if instance.is_none() {
            Ok(self.function.clone_ref(py))
        } else {
            self.bind.call1(py, (&self.function, instance))
        }
    }
}

/// The operations must have been added to `module`.
pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, classes: PyArray, ArrayAt, ArrayIterator);
    crate::add!(module, functions: from_python::asarray, from_python::from_dlpack);
    let bind = module.py().import("types")?.getattr("MethodType")?;
    for name in METHODS.split_whitespace() {
        let method = Method { function: module.getattr(name)?.unbind(), bind: bind.clone().unbind() };
        module.py().get_type::<PyArray>().setattr(name, method)?;
    }
    Ok(())
}
