//! The types that arguments are converted to.

use std::ops::Deref;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt, PySequence, PyString, PyTuple};
use smallvec::SmallVec;
use unipool::{Arg, Array, Complex32, Dtype, Number, Operand, Shape};

use crate::array::PyArray;
use crate::callback::call;
use crate::dtype::PyDtype;
use crate::error::{Failure, Outcome, raise, type_name};
use crate::exchange;

/// The most items of a sequence, or nodes of a tree, in one argument.
pub const MAX_ITEMS: usize = 1 << 24;

/// Makes a type an argument type, from the body of a function of one object.
macro_rules! argument {
    ($type:ty, |$object:ident| $body:expr) => {
        impl<'py> ::pyo3::FromPyObject<'_, 'py> for $type {
            type Error = $crate::error::Failure;

            #[inline]
            fn extract(object: ::pyo3::Borrowed<'_, 'py, ::pyo3::PyAny>) -> $crate::error::Outcome<Self> {
                let $object: &::pyo3::Bound<'py, ::pyo3::PyAny> = &object;
                $body
            }
        }
    };
}
pub(crate) use argument;

macro_rules! deref {
    ($($type:ty => $target:ty),*) => {$(
        impl Deref for $type {
            type Target = $target;

            #[inline]
            fn deref(&self) -> &$target {
                &self.0
            }
        }
    )*};
}

deref!(Arr => Array, Arrays => [Array], Ints => [isize], Dims => [usize]);

/// The array that an object is, if it is one.
#[inline]
pub fn as_array(object: &Bound<'_, PyAny>) -> Option<Array> {
    object.cast::<PyArray>().ok().map(|array| array.get().array(object.py()))
}

/// The array that an object is, or that its `__mlx_array__` method returns.
#[inline]
pub fn array_like(object: &Bound<'_, PyAny>) -> Outcome<Option<Array>> {
    as_array(object).map_or_else(|| wrapped_array(object), |array| Ok(Some(array)))
}

fn wrapped_array(object: &Bound<'_, PyAny>) -> Outcome<Option<Array>> {
    let Some(method) = object.getattr_opt(intern!(object.py(), "__mlx_array__"))? else { return Ok(None) };
    match as_array(&call(&method, (), None)?) {
        None => raise!(PyTypeError, "__mlx_array__ of {} did not return an array", type_name(object)),
        array => Ok(array),
    }
}

/// An array.
pub struct Arr(pub Array);

argument!(Arr, |object| match array_like(object)? {
    Some(array) => Ok(Self(array)),
    None => raise!(PyTypeError, "expected an array, not {}", type_name(object)),
});

impl Operand for Arr {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::Array(&self.0)
    }
}

/// A sequence of arrays.
pub struct Arrays(pub Vec<Array>);

argument!(Arrays, |object| Ok(Self(items(object, |item| Ok(item.extract::<Arr>()?.0))?)));

impl Arrays {
    /// One array, or a sequence of them.
    pub fn one_or_many(object: &Bound<'_, PyAny>) -> Outcome<Vec<Array>> {
        as_array(object).map_or_else(|| Ok(object.extract::<Self>()?.0), |array| Ok(vec![array]))
    }
}

/// The keys and values of a dict as they are now. Iterating over the dict itself would panic if Python code
/// changed it meanwhile.
pub fn entries<'py>(dict: &Bound<'py, PyDict>) -> Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    dict.iter().collect()
}

/// Refuses a sequence of more than [`MAX_ITEMS`].
#[inline]
pub fn check_length(length: usize) -> PyResult<()> {
    if length > MAX_ITEMS {
        raise!(PyValueError, "a sequence has more than {MAX_ITEMS} items");
    }
    Ok(())
}

/// Converts each item of a sequence.
pub fn items<'py, T, C: FromIterator<T>>(
    object: &Bound<'py, PyAny>,
    convert: impl Fn(&Bound<'py, PyAny>) -> Outcome<T>,
) -> Outcome<C> {
    if let Ok(tuple) = object.cast::<PyTuple>() {
        check_length(tuple.len())?;
        return tuple.iter_borrowed().map(|item| convert(&item)).collect();
    }
    let is_sequence =
        object.is_instance_of::<PySequence>() || object.hasattr(intern!(object.py(), "shape"))?;
    if !is_sequence || object.is_instance_of::<PyString>() {
        raise!(PyTypeError, "expected a sequence, not {}", type_name(object));
    }
    // A range or an empty array can be longer than any memory.
    check_length(object.len().unwrap_or(0))?;
    let checked = |(before, item): (usize, PyResult<_>)| convert(&check_length(before + 1).and(item)?);
    object.try_iter()?.enumerate().map(checked).collect()
}

/// A sequence. PyO3's own `Vec` would ask for as much memory as the object's length claims.
pub struct Many<T>(pub Vec<T>);

impl<'py, T: FromPyObjectOwned<'py>> FromPyObject<'_, 'py> for Many<T> {
    type Error = Failure;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> Outcome<Self> {
        items(&object, |item| item.extract::<T>().map_err(|error| Failure::Python(error.into()))).map(Self)
    }
}

/// The number that a Python `bool`, `int`, `float` or `complex` is.
pub fn as_number(object: &Bound<'_, PyAny>) -> Outcome<Option<Number>> {
    Ok(Some(if let Ok(float) = object.cast_exact::<PyFloat>() {
        Number::Float(float.value())
    } else if let Some(integer) = object.cast_exact::<PyInt>().ok().and_then(|int| int.extract::<i64>().ok())
    {
        Number::Int(integer.into())
    } else if let Ok(truth) = object.cast::<PyBool>() {
        Number::Bool(truth.is_true())
    } else if object.is_instance_of::<PyInt>() {
        match object.extract() {
            Ok(integer) => Number::Int(integer),
            Err(_) => raise!(PyValueError, "an integer of more than 128 bits would overflow: pass a float"),
        }
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Number::Float(float.value())
    } else if let Ok(complex) = object.cast::<PyComplex>() {
        Number::Complex(Complex32::new(complex.real() as f32, complex.imag() as f32))
    } else {
        return Ok(None);
    }))
}

/// The number that one of NumPy's scalars holds.
pub fn as_foreign_number(object: &Bound<'_, PyAny>) -> Outcome<Option<Number>> {
    let py = object.py();
    if object.hasattr(intern!(py, "__len__"))? || !object.hasattr(intern!(py, "__array_interface__"))? {
        return Ok(None);
    }
    object.getattr_opt(intern!(py, "item"))?.map_or(Ok(None), |item| as_number(&call(&item, (), None)?))
}

/// An array, a weak number, or an array of another library.
#[derive(Clone)]
pub enum Value {
    Array(Array),
    Number(Number),
}

argument!(Value, |object| match Self::of(object)? {
    Some(value) => Ok(value),
    None if object.is_none() => raise!(PyTypeError, "expected an array or a number, not None"),
    None => raise!(PyValueError, "expected an array or a number, not {}", type_name(object)),
});

impl Value {
    /// `None` for an object of any other kind.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> Outcome<Option<Self>> {
        if let Ok(float) = object.cast_exact::<PyFloat>() {
            return Ok(Some(Self::float(float.value())));
        }
        if let Some(integer) = object.cast_exact::<PyInt>().ok().and_then(|int| int.extract::<i64>().ok()) {
            return Ok(Some(Self::int(integer.into())));
        }
        as_array(object).map_or_else(|| Self::of_other(object), |array| Ok(Some(Self::Array(array))))
    }

    fn of_other(object: &Bound<'_, PyAny>) -> Outcome<Option<Self>> {
        if let Some(number) = as_number(object)?.map_or_else(|| as_foreign_number(object), |n| Ok(Some(n)))? {
            return Ok(Some(Self::Number(number)));
        }
        let array =
            wrapped_array(object)?.map_or_else(|| exchange::import(object, None, None), |a| Ok(Some(a)))?;
        Ok(array.map(Self::Array))
    }

    #[inline]
    pub fn int(value: i128) -> Self {
        Self::Number(Number::Int(value))
    }

    #[inline]
    pub fn float(value: f64) -> Self {
        Self::Number(Number::Float(value))
    }

    /// It as an array, of a number's natural dtype.
    pub fn array(&self) -> unipool::Result<Array> {
        self.beside(self)
    }

    /// It as an array. A number takes the dtype of an operation on it and `other`.
    pub fn beside(&self, other: &Self) -> unipool::Result<Array> {
        match self {
            Self::Array(array) => Ok(array.clone()),
            Self::Number(_) => unipool::ops::astype(self, self.arg().promote(other.arg())),
        }
    }
}

impl Operand for Value {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        match self {
            Self::Array(array) => Arg::Array(array),
            Self::Number(number) => Arg::Number(*number),
        }
    }
}

/// An integer, or a sequence of them.
pub struct Ints(SmallVec<[isize; 5]>);

argument!(Ints, |object| {
    if let Ok(tuple) = object.cast::<PyTuple>() {
        Self::of_tuple(tuple)
    } else if !object.is_instance_of::<PyInt>() && object.len().is_ok() {
        items(object, |item| Ok(item.extract()?)).map(Self)
    } else {
        Ok(Self::of([object.extract()?]))
    }
});

impl Ints {
    #[inline]
    pub fn of<const COUNT: usize>(ints: [isize; COUNT]) -> Self {
        Self(SmallVec::from_slice(&ints))
    }

    #[inline]
    pub fn of_tuple(tuple: &Bound<'_, PyTuple>) -> Outcome<Self> {
        check_length(tuple.len())?;
        let mut ints = SmallVec::new();
        for item in tuple.iter_borrowed() {
            ints.push(item.extract()?);
        }
        Ok(Self(ints))
    }
}

impl unipool::ops::Axes for Ints {
    fn listed(&self) -> Option<&[isize]> {
        Some(self)
    }
}

/// A shape: a length, or a sequence of them.
#[derive(Default)]
pub struct Dims(pub Shape);

argument!(Dims, |object| {
    let lengths = object.extract::<Ints>()?;
    match lengths.iter().map(|&length| usize::try_from(length)).collect() {
        Ok(shape) => Ok(Self(shape)),
        Err(_) => raise!(PyValueError, "a length cannot be negative: {object}"),
    }
});

/// An integer that is not negative.
#[derive(Clone, Copy)]
pub struct Count(pub usize);

argument!(Count, |object| match usize::try_from(object.extract::<isize>()?) {
    Ok(count) => Ok(Self(count)),
    Err(_) => raise!(PyValueError, "a count cannot be negative: {object}"),
});

/// A dtype.
#[derive(Clone, Copy)]
pub struct Type(pub Dtype);

argument!(Type, |object| match object.cast::<PyDtype>() {
    Ok(dtype) => Ok(Self(dtype.get().0)),
    Err(_) => raise!(PyTypeError, "expected a dtype of unipool, such as float32, not {}", object.repr()?),
});

/// The dtype, or `float32` if none was given.
pub fn or_float32(dtype: Option<Type>) -> Dtype {
    dtype.map_or(Dtype::F32, |dtype| dtype.0)
}
