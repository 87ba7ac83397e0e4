//! The library's results as Python objects.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use unipool::{Array, Dtype, Number};

use crate::array::PyArray;
use crate::dtype::PyDtype;

/// A result of the library that Python can take.
pub trait Returned: Sized {
    fn into_python(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>>;

    /// With each of its arrays in an alias set of its own.
    fn unaliased(self) -> Self {
        self
    }
}

/// A result on its way to Python.
pub struct Out<T = Array>(pub T);

impl<'py, T: Returned> IntoPyObject<'py> for Out<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    #[inline]
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        self.0.into_python(py)
    }
}

/// Arrays that are returned as a tuple, where a `Vec` is a list.
pub struct Tuple(pub Vec<Array>);

/// Arrays that are returned as a tuple, unless there is just one.
pub struct OneOrTuple(pub Vec<Array>);

macro_rules! returned {
    ($($type:ty: |$value:pat_param, $py:ident| $body:expr $(, |$aliased:pat_param| $unaliased:expr)?;)*) => {$(
        impl Returned for $type {
            #[inline]
            fn into_python(self, $py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
                let $value = self;
                $body.into_bound_py_any($py)
            }

            $(#[inline]
            fn unaliased(self) -> Self {
                let $aliased = self;
                $unaliased
            })?
        }
    )*};
}

returned! {
    Array: |array, py| PyArray::from(array), |array| Array::unaliased(array);
    Dtype: |dtype, py| PyDtype::of(py, dtype)?;
    Vec<Array>: |arrays, py| PyList::new(py, arrays.into_iter().map(Out))?,
        |arrays| arrays.into_iter().map(Array::unaliased).collect();
    Tuple: |Tuple(arrays), py| PyTuple::new(py, arrays.into_iter().map(Out))?,
        |Tuple(arrays)| Tuple(arrays.unaliased());
    OneOrTuple: |OneOrTuple(arrays), py| match <[Array; 1]>::try_from(arrays) {
        Ok([array]) => array.into_python(py)?,
        Err(arrays) => Tuple(arrays).into_python(py)?,
    }, |OneOrTuple(arrays)| OneOrTuple(arrays.unaliased());
    (Array, Array): |(a, b), py| (Out(a), Out(b)), |(a, b)| (a.unaliased(), b.unaliased());
    (Array, Array, Array): |(a, b, c), py| (Out(a), Out(b), Out(c)),
        |(a, b, c)| (a.unaliased(), b.unaliased(), c.unaliased());
    Py<PyAny>: |object, py| object;
    Number: |number, py| python_number(py, number)?;
}

/// PyO3's own conversions panic where memory runs out, as it may among the numbers of a long list.
#[inline]
fn python_number(py: Python<'_>, number: Number) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: each call returns a new reference, or null with an exception set.
    unsafe {
        let object = match number {
            Number::Bool(truth) => ffi::PyBool_FromLong(truth.into()),
            Number::Int(integer) => match (i64::try_from(integer), u64::try_from(integer)) {
                (Ok(signed), _) => ffi::PyLong_FromLongLong(signed),
                (_, Ok(unsigned)) => ffi::PyLong_FromUnsignedLongLong(unsigned),
                _ => return integer.into_bound_py_any(py),
            },
            Number::Float(float) => ffi::PyFloat_FromDouble(float),
            Number::Complex(z) => ffi::PyComplex_FromDoubles(z.re.into(), z.im.into()),
        };
        Bound::from_owned_ptr_or_err(py, object)
    }
}
