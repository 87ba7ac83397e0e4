//! Dtypes, their categories and their limits.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple};
use unipool::{Category, Dtype};

use crate::arguments::{Type, argument, as_array};
use crate::enums::Enum;
use crate::error::{Outcome, raise, type_name};
use crate::results::Out;

/// The type of an array's elements.
#[pyclass(name = "Dtype", module = "unipool.core", frozen)]
pub struct PyDtype(pub Dtype);

impl PyDtype {
    /// The one object of that dtype.
    pub fn of(py: Python<'_>, dtype: Dtype) -> PyResult<&Bound<'_, Self>> {
        static OBJECTS: PyOnceLock<Vec<Py<PyDtype>>> = PyOnceLock::new();
        let all =
            OBJECTS.get_or_try_init(py, || Dtype::ALL.iter().map(|&d| Py::new(py, Self(d))).collect())?;
        Ok(all[dtype as usize].bind(py))
    }
}

fn python_name(dtype: Dtype) -> &'static str {
    if dtype == Dtype::Bool { "bool_" } else { dtype.name() }
}

#[pymethods]
impl PyDtype {
    /// The bytes in one element.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    // Programs take dtypes apart by this text, and write it in their files.
    fn __repr__(&self) -> String {
        format!("mlx.core.{}", self.0)
    }

    fn __hash__(&self) -> usize {
        self.0 as usize
    }

    fn __reduce__(&self) -> &'static str {
        python_name(self.0)
    }
}

static CATEGORIES: Enum<Category> = Enum::new(
    "DtypeCategory",
    &[
        ("complexfloating", Category::ComplexFloating),
        ("floating", Category::Floating),
        ("inexact", Category::Inexact),
        ("signedinteger", Category::SignedInteger),
        ("unsignedinteger", Category::UnsignedInteger),
        ("integer", Category::Integer),
        ("number", Category::Number),
        ("generic", Category::Generic),
    ],
);

/// A dtype, or an array for its dtype.
struct TypeOf(Dtype);

argument!(TypeOf, |object| match (as_array(object), object.cast::<PyDtype>()) {
    (Some(array), _) => Ok(Self(array.dtype())),
    (_, Ok(dtype)) => Ok(Self(dtype.get().0)),
    _ => raise!(PyValueError, "expected a dtype or an array, not {}", type_name(object)),
});

/// Whether the dtype or category `arg1` is `arg2`, or lies within it.
#[pyfunction]
fn issubdtype(arg1: &Bound<'_, PyAny>, arg2: &Bound<'_, PyAny>) -> Outcome<bool> {
    enum Kind {
        One(Dtype),
        Family(Category),
    }
    let kind = |object: &Bound<'_, PyAny>| match (object.cast::<PyDtype>(), CATEGORIES.value_of(object)?) {
        (Ok(dtype), _) => PyResult::Ok(Kind::One(dtype.get().0)),
        (_, Some(category)) => Ok(Kind::Family(category)),
        _ => raise!(PyValueError, "[issubdtype] Expected a dtype or a category, not {}.", type_name(object)),
    };
    Ok(match (kind(arg1)?, kind(arg2)?) {
        (Kind::One(dtype), Kind::One(other)) => dtype == other,
        (Kind::One(dtype), Kind::Family(category)) => dtype.is(category),
        (Kind::Family(category), Kind::Family(other)) => category.is_within(other),
        (Kind::Family(_), Kind::One(_)) => false,
    })
}

/// Whether `dtype` is of `kind`: a dtype, one of the array API's names for a kind, or a tuple of these.
#[pyfunction]
fn isdtype(dtype: Type, kind: &Bound<'_, PyAny>) -> Outcome<bool> {
    let (mut pending, mut found) = (vec![kind.clone()], false);
    while let Some(kind) = pending.pop() {
        match kind.cast::<PyTuple>() {
            Ok(kinds) => pending.extend(kinds),
            Err(_) => found |= is_of_kind(dtype, &kind)?,
        }
        kind.py().check_signals()?;
    }
    Ok(found)
}

fn is_of_kind(dtype: Type, kind: &Bound<'_, PyAny>) -> Outcome<bool> {
    if let Ok(other) = kind.cast::<PyDtype>() {
        return Ok(dtype.0 == other.get().0);
    }
    Ok(dtype.0.is(match kind.cast::<PyString>().ok().and_then(|name| name.to_str().ok()) {
        Some("bool") => return Ok(dtype.0 == Dtype::Bool),
        Some("signed integer") => Category::SignedInteger,
        Some("unsigned integer") => Category::UnsignedInteger,
        Some("integral") => Category::Integer,
        Some("real floating") => Category::Floating,
        Some("complex floating") => Category::ComplexFloating,
        Some("numeric") => Category::Number,
        _ => raise!(PyValueError, "[isdtype] {} is not a dtype or the name of a kind.", kind.repr()?),
    }))
}

/// The dtype that the given arrays and dtypes are promoted to.
#[pyfunction(signature = (*arrays_and_dtypes))]
fn result_type(arrays_and_dtypes: Vec<TypeOf>) -> Outcome<Out<Dtype>> {
    match arrays_and_dtypes.into_iter().map(|each| each.0).reduce(Dtype::promote) {
        Some(dtype) => Ok(Out(dtype)),
        None => raise!(PyValueError, "[result_type] Needs at least one array or dtype."),
    }
}

/// Whether promoting `from_` with `to` gives `to`.
#[pyfunction]
fn can_cast(from_: TypeOf, to: Type) -> bool {
    from_.0.promote(to.0) == to.0
}

/// The limits of a floating-point dtype; of a complex one, those of its parts.
#[pyclass(name = "finfo", module = "unipool.core", frozen, get_all)]
struct FloatInfo {
    /// The dtype that is described.
    dtype: Py<PyDtype>,
    /// The bits in one element.
    bits: usize,
    /// The least finite value.
    min: f64,
    /// The greatest finite value.
    max: f64,
    /// The step from one to the next value.
    eps: f64,
    /// The least positive value of full precision.
    smallest_normal: f64,
}

#[pymethods]
impl FloatInfo {
    #[new]
    fn new(py: Python<'_>, dtype: TypeOf) -> PyResult<Self> {
        let dtype = if dtype.0 == Dtype::C64 { Dtype::F32 } else { dtype.0 };
        let Some((max, eps, smallest_normal)) = dtype.float_limits() else {
            raise!(PyValueError, "[finfo] {dtype} is not a floating-point dtype.");
        };
        let (bits, dtype) = (8 * dtype.size(), PyDtype::of(py, dtype)?.clone().unbind());
        Ok(Self { dtype, bits, min: -max, max, eps, smallest_normal })
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let max = PyString::new(py, "%g").rem(self.max)?;
        Ok(format!("finfo(min=-{max}, max={max}, dtype={})", self.dtype.get().0))
    }
}

/// The limits of an integer dtype.
#[pyclass(name = "iinfo", module = "unipool.core", frozen, get_all)]
struct IntegerInfo {
    /// The dtype that is described.
    dtype: Py<PyDtype>,
    /// The bits in one element.
    bits: usize,
    /// The least value.
    min: i128,
    /// The greatest value.
    max: i128,
}

#[pymethods]
impl IntegerInfo {
    #[new]
    fn new(py: Python<'_>, dtype: TypeOf) -> PyResult<Self> {
        let Some((min, max)) = dtype.0.integer_range().filter(|_| dtype.0.is_integer()) else {
            raise!(PyValueError, "[iinfo] {} is not an integer dtype.", dtype.0);
        };
        Ok(Self { dtype: PyDtype::of(py, dtype.0)?.clone().unbind(), bits: 8 * dtype.0.size(), min, max })
    }

    fn __repr__(&self) -> String {
        format!("iinfo(min={}, max={}, dtype={})", self.min, self.max, self.dtype.get().0)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, classes: PyDtype, FloatInfo, IntegerInfo);
    crate::add!(module, functions: issubdtype, isdtype, result_type, can_cast);
    for dtype in Dtype::ALL {
        module.add(python_name(dtype), PyDtype::of(module.py(), dtype)?)?;
    }
    CATEGORIES.register(module)
}
