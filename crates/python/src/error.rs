//! Errors and panics of the library as Python exceptions, and the reverse for callbacks.

use std::error::Error as _;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyIndexError, PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyType};
use unipool::{Error, ErrorKind};

/// An error of either language, so that `?` takes both.
pub enum Failure {
    Library(Error),
    Python(PyErr),
}

pub type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<std::convert::Infallible> for Failure {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Library(error) => error,
            Failure::Python(error) => Error::external(error),
        }
    }
}

impl From<Failure> for PyErr {
    #[cold]
    fn from(failure: Failure) -> Self {
        let error = match failure {
            Failure::Python(error) => return error,
            Failure::Library(error) => error,
        };
        if let Some(original) = error.source().and_then(|source| source.downcast_ref::<PyErr>()) {
            return Python::attach(|py| original.clone_ref(py));
        }
        let message = error.to_string();
        match error.kind() {
            ErrorKind::Value => PyValueError::new_err(message),
            ErrorKind::Axis => Python::attach(|py| match axis_error(py) {
                Ok(class) => PyErr::from_type(class.clone(), message),
                Err(error) => error,
            }),
            ErrorKind::Index => PyIndexError::new_err(message),
            ErrorKind::Memory => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}

/// The class `AxisError`, which has two bases.
pub fn axis_error(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let class = CLASS.get_or_try_init(py, || {
        let bases = (py.get_type::<PyValueError>(), py.get_type::<PyIndexError>());
        let members = [("__module__", "unipool.core"), ("__doc__", "An axis that the array lacks.")];
        let class = py.get_type::<PyType>().call1(("AxisError", bases, members.into_py_dict(py)?))?;
        PyResult::Ok(class.cast_into::<PyType>()?.unbind())
    });
    Ok(class?.bind(py))
}

/// Returns a Python exception: `raise!(PyTypeError, "expected {what}")`.
macro_rules! raise {
    ($exception:ident, $($message:tt)+) => {
        return Err(::pyo3::exceptions::$exception::new_err(format!($($message)+)).into())
    };
}
pub(crate) use raise;

/// Runs library code. A panic is a bug of ours, but becomes an exception that a program can handle.
#[inline]
pub fn guard<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(internal_error(&*panic)))
}

#[cold]
fn internal_error(panic: &(dyn std::any::Any + Send)) -> Failure {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    PyRuntimeError::new_err(format!("internal error in unipool: {}", text.unwrap_or("a panic"))).into()
}

/// The name of an object's type, for messages.
pub fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".into(), |name| name.to_string())
}
