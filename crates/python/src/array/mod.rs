//! The array class: a name for an immutable array, which in-place operators and assignment rebind.

pub mod from_python;
mod index;
mod operators;
mod to_python;

use std::ffi::c_int;

pub use from_python::convert;
use index::{ArrayAt, ArrayIterator};
use operators::{Answer, matmul, op};
use parking_lot::Mutex;
use pyo3::basic::CompareOp;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyCapsule, PyComplex, PyDict, PyFloat, PyInt, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, ffi};
use unipool::{Array, Dtype, ops};

use crate::arguments::{Ints, Out, Type};
use crate::device::StreamArgument;
use crate::error::{Outcome, guard, raise, type_name};
use crate::exchange::{self, buffer, dlpack};
use crate::interpreter::waiting;

type Object<'py> = Bound<'py, PyAny>;

/// array(val, dtype=None)
/// --
///
/// An immutable array that is computed when its value is needed. It has no location.
///
/// `val` is a number, nested lists, or an array of any library, whose values are copied. Python's and
/// NumPy's floats become float32 unless `dtype` says otherwise.
#[pyclass(name = "array", module = "unipool.core", frozen, sequence, subclass, weakref)]
pub struct PyArray(Mutex<Array>);

impl From<Array> for PyArray {
    fn from(array: Array) -> Self {
        Self(Mutex::new(array))
    }
}

impl PyArray {
    #[inline]
    pub fn array(&self) -> Array {
        self.0.lock().clone()
    }

    /// Makes this object name another array.
    pub fn rebind(&self, array: Array) {
        let old = std::mem::replace(&mut *self.0.lock(), array);
        drop(old);
    }

    fn map(&self, function: impl FnOnce(&Array) -> unipool::Result<Array>) -> Outcome<Out> {
        guard(|| Ok(Out(function(&self.array())?)))
    }

    fn map_on(
        &self,
        stream: Option<StreamArgument>,
        function: impl FnOnce(&Array) -> unipool::Result<Array>,
    ) -> Outcome<Out> {
        let _scope = stream.map(|stream| stream.0.enter());
        self.map(function)
    }

    fn converted<'py>(&self, kind: Bound<'py, PyType>) -> Outcome<Object<'py>> {
        Ok(kind.call1((self.item(kind.py())?,))?)
    }
}

/// Lengths or axes, given one by one or as a sequence.
fn listed(arguments: &Bound<'_, PyTuple>) -> Outcome<Ints> {
    if arguments.len() == 1 { arguments.get_borrowed_item(0)?.extract() } else { arguments.extract() }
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
        self.rebind(guard(|| convert(val, dtype.map(|dtype| dtype.0), Some(true)))?);
        Ok(())
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.array().shape())
    }

    /// The type of the elements.
    #[getter]
    fn dtype(&self) -> Out<Dtype> {
        Out(self.0.lock().dtype())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.0.lock().ndim()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.0.lock().size()
    }

    /// The bytes in one element.
    #[getter]
    fn itemsize(&self) -> usize {
        self.0.lock().dtype().size()
    }

    /// The bytes in all elements.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.lock().nbytes()
    }

    /// The array with its axes reversed.
    #[getter(T)]
    fn transposed(&self) -> Outcome<Out> {
        self.map(|a| ops::transpose(a, ..))
    }

    /// The array with its last two axes exchanged.
    #[getter(mT)]
    fn matrix_transposed(&self) -> Outcome<Out> {
        self.map(ops::matrix_transpose)
    }

    /// The real part.
    #[getter]
    fn real(&self) -> Outcome<Out> {
        self.map(|a| ops::real(a))
    }

    /// The imaginary part.
    #[getter]
    fn imag(&self) -> Outcome<Out> {
        self.map(|a| ops::imag(a))
    }

    /// Updates by index that return a new array, such as `a.at[index].add(value)`.
    #[getter]
    fn at(&self) -> ArrayAt {
        ArrayAt::new(self.array())
    }

    /// The elements converted to `dtype`.
    #[pyo3(signature = (dtype, stream = None))]
    fn astype(&self, dtype: Type, stream: Option<StreamArgument>) -> Outcome<Out> {
        self.map_on(stream, |a| ops::astype(a, dtype.0))
    }

    /// As the function `reshape`; the lengths may also be given one by one.
    #[pyo3(signature = (*shape, stream = None))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>, stream: Option<StreamArgument>) -> Outcome<Out> {
        let shape = listed(shape)?;
        self.map_on(stream, |a| ops::reshape(a, &shape))
    }

    /// As the function `transpose`; the axes may also be given one by one.
    #[pyo3(signature = (*axes, stream = None))]
    fn transpose(&self, axes: &Bound<'_, PyTuple>, stream: Option<StreamArgument>) -> Outcome<Out> {
        let axes = (!axes.is_empty()).then(|| listed(axes)).transpose()?;
        self.map_on(stream, |a| ops::transpose(a, axes))
    }

    /// Evaluates an array of one element, and returns that as a Python number.
    fn item<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        to_python::item(py, &self.array())
    }

    /// Evaluates the array, and returns nested lists of Python numbers; without axes, one number.
    fn tolist<'py>(&self, py: Python<'py>) -> Outcome<Object<'py>> {
        to_python::list(py, &self.array())
    }

    fn __getitem__(&self, key: &Object<'_>) -> Outcome<Out> {
        index::read(&self.array(), key).map(Out)
    }

    fn __setitem__(&self, key: &Object<'_>, value: &Object<'_>) -> Outcome<()> {
        self.rebind(index::write(&self.array(), key, value)?);
        Ok(())
    }

    fn __len__(&self) -> PyResult<usize> {
        match self.0.lock().shape().first() {
            Some(&length) => Ok(length),
            None => raise!(PyTypeError, "an array without axes has no length, and nothing to iterate over"),
        }
    }

    fn __iter__(&self) -> PyResult<ArrayIterator> {
        self.__len__().map(|_| ArrayIterator::new(self.array()))
    }

    fn __add__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(add))
    }

    fn __radd__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(add))
    }

    fn __iadd__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(add))
    }

    fn __sub__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(subtract))
    }

    fn __rsub__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(subtract))
    }

    fn __isub__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(subtract))
    }

    fn __mul__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(multiply))
    }

    fn __rmul__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(multiply))
    }

    fn __imul__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(multiply))
    }

    fn __truediv__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(divide))
    }

    fn __rtruediv__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(divide))
    }

    fn __div__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(divide))
    }

    fn __rdiv__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(divide))
    }

    fn __floordiv__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(floor_divide))
    }

    fn __rfloordiv__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(floor_divide))
    }

    fn __ifloordiv__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(floor_divide))
    }

    fn __mod__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(remainder))
    }

    fn __rmod__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(remainder))
    }

    fn __imod__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(remainder))
    }

    fn __matmul__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, matmul)
    }

    fn __rmatmul__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, matmul)
    }

    fn __imatmul__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, matmul)
    }

    fn __and__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(bitwise_and))
    }

    fn __rand__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(bitwise_and))
    }

    fn __iand__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(bitwise_and))
    }

    fn __or__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(bitwise_or))
    }

    fn __ror__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(bitwise_or))
    }

    fn __ior__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(bitwise_or))
    }

    fn __xor__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(bitwise_xor))
    }

    fn __rxor__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(bitwise_xor))
    }

    fn __ixor__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(bitwise_xor))
    }

    fn __lshift__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(left_shift))
    }

    fn __rlshift__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(left_shift))
    }

    fn __ilshift__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(left_shift))
    }

    fn __rshift__(&self, other: &Object<'_>) -> Answer {
        self.operator(other, op!(right_shift))
    }

    fn __rrshift__(&self, other: &Object<'_>) -> Answer {
        self.reflected(other, op!(right_shift))
    }

    fn __irshift__(&self, other: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(right_shift))
    }

    fn __pow__(&self, other: &Object<'_>, modulus: &Object<'_>) -> Answer {
        if !modulus.is_none() {
            raise!(PyTypeError, "[power] A modulus is not supported.");
        }
        self.operator(other, op!(power))
    }

    fn __rpow__(&self, other: &Object<'_>, _modulus: &Object<'_>) -> Answer {
        self.reflected(other, op!(power))
    }

    fn __ipow__(&self, other: &Object<'_>, _modulus: &Object<'_>) -> Outcome<()> {
        self.in_place(other, op!(power))
    }

    fn __itruediv__(&self, other: &Object<'_>) -> Outcome<()> {
        let dtype = self.0.lock().dtype();
        if !dtype.is_inexact() {
            raise!(PyValueError, "[divide] An array of {dtype} cannot hold the result of /=.");
        }
        self.in_place(other, op!(divide))
    }

    fn __richcmp__(&self, other: &Object<'_>, comparison: CompareOp) -> Answer {
        self.compare(other, comparison)
    }

    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr() >> 4
    }

    fn __neg__(&self) -> Outcome<Out> {
        self.map(|a| ops::negative(a))
    }

    fn __pos__(&self) -> Out {
        Out(self.array())
    }

    fn __abs__(&self) -> Outcome<Out> {
        self.map(|a| ops::abs(a))
    }

    fn __invert__(&self) -> Outcome<Out> {
        self.map(|a| ops::bitwise_invert(a))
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
        let array = self.array();
        if array.ndim() > 0 || !array.dtype().is_integer() {
            raise!(PyTypeError, "only an integer array without axes can be an index, not {array:?}");
        }
        self.item(py)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyBytes>> {
        to_python::bytes(py, &self.array())
    }

    fn __repr__(&self, py: Python<'_>) -> Outcome<String> {
        let array = self.array();
        waiting(py, || array.try_to_string())
    }

    fn __format__<'py>(&self, py: Python<'py>, format: &str) -> Outcome<Object<'py>> {
        Ok(match self.ndim() {
            0 => self.item(py)?.call_method1("__format__", (format,))?,
            _ if format.is_empty() => self.__repr__(py)?.into_bound_py_any(py)?,
            _ => raise!(PyTypeError, "the format {format:?} needs an array without axes"),
        })
    }

    fn __copy__(&self, py: Python<'_>) -> Outcome<Out> {
        exchange::detached(py, self.array()).map(Out)
    }

    fn __deepcopy__(&self, memo: &Object<'_>) -> Outcome<Out> {
        self.__copy__(memo.py())
    }

    fn __getstate__<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyTuple>> {
        to_python::state(py, &self.array())
    }

    fn __setstate__(&self, state: &Object<'_>) -> Outcome<()> {
        self.rebind(guard(|| to_python::from_state(state))?);
        Ok(())
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Object<'py>>,
        copy: Option<bool>,
    ) -> Outcome<Object<'py>> {
        to_python::numpy(py, self.array(), dtype, copy)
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

    unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: the caller passes a view for us to fill.
        Ok(buffer::lend(&slf, &slf.get().array(), unsafe { &mut *view }, flags)?)
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python calls this once for each view that `__getbuffer__` filled.
        unsafe { buffer::take_back(&mut *view) }
    }

    /// A DLPack capsule that lends the array's bytes. A consumer that names neither a stream nor a
    /// device gets host memory.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Object<'py>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Outcome<Bound<'py, PyCapsule>> {
        let (names_a_stream, versioned) = (stream.is_some(), max_version >= Some((1, 0)));
        dlpack::lend(
            py,
            &self.array(),
            dlpack::Request { names_a_stream, versioned, device: dl_device, copy },
        )
    }

    /// Evaluates the array, and says where DLPack can lend it without a copy.
    fn __dlpack_device__(&self, py: Python<'_>) -> Outcome<(i32, i32)> {
        let array = self.array();
        waiting(py, || dlpack::device_of(&array))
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
