//! Arrays from numbers, nested lists and other libraries' arrays.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use unipool::{Array, Dtype, MAX_RANK, Number, Scalar, Shape, ops};

use crate::arguments::{MAX_ITEMS, Type, array_like, as_array, as_foreign_number, as_number, check_length};
use crate::error::{Outcome, guard, raise, type_name};
use crate::exchange;
use crate::results::{Out, Returned};

/// `object` as an array. `copy` is as for `asarray`.
pub fn convert(object: &Bound<'_, PyAny>, dtype: Option<Dtype>, copy: Option<bool>) -> Outcome<Array> {
    let (number, items) = (as_number(object)?, Items::of(object));
    if copy == Some(false) && (number.is_some() || items.is_some()) {
        raise!(PyValueError, "[asarray] A {} cannot become an array without a copy.", type_name(object));
    }
    if let Some(number) = number {
        return Ok(Array::constant(element(number, dtype.unwrap_or(number.dtype(None)))?)?);
    }
    if let Some(items) = items {
        return from_nested(items, dtype, 1, &mut 0);
    }
    if let Some(array) = array_like(object)? {
        let dtype = dtype.unwrap_or(array.dtype());
        if copy == Some(false) && dtype != array.dtype() {
            raise!(PyValueError, "[asarray] {} cannot become {dtype} without a copy.", array.dtype());
        }
        let array = if copy == Some(true) { exchange::snapshot(object.py(), array)? } else { array };
        return Ok(ops::astype(&array, dtype)?);
    }
    match exchange::import(object, dtype, copy)? {
        Some(array) => Ok(array),
        None if object.is_none() => raise!(PyTypeError, "[array] None cannot become an array."),
        None => raise!(PyValueError, "[array] A {} cannot become an array.", type_name(object)),
    }
}

/// An integer that a dtype was named for wraps, as in a cast, if it has at most 64 bits.
fn element(number: Number, dtype: Dtype) -> unipool::Result<Scalar> {
    match number {
        Number::Int(value) if i64::try_from(value).is_ok() => Ok(Scalar::from_i128(value, dtype)),
        _ => number.to_scalar(dtype),
    }
}

/// A list or a tuple.
#[derive(Clone)]
enum Items<'py> {
    List(Bound<'py, PyList>),
    Tuple(Bound<'py, PyTuple>),
}

impl<'py> Items<'py> {
    fn of(object: &Bound<'py, PyAny>) -> Option<Self> {
        let list = object.cast().ok().cloned().map(Self::List);
        list.or_else(|| object.cast().ok().cloned().map(Self::Tuple))
    }

    fn len(&self) -> usize {
        match self {
            Self::List(list) => list.len(),
            Self::Tuple(tuple) => tuple.len(),
        }
    }

    fn get(&self, index: usize) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::List(list) => list.get_item(index),
            Self::Tuple(tuple) => tuple.get_item(index),
        }
    }

    /// Visits the numbers in row-major order. False means that an item is an array, or no number at all.
    fn visit(&self, shape: &[usize], each: &mut dyn FnMut(Number) -> Outcome<()>) -> Outcome<bool> {
        let ragged = || raise!(PyValueError, "[array] The nested lists differ in length or depth.");
        if self.len() != shape[0] {
            return ragged();
        }
        for index in 0..shape[0] {
            let item = self.get(index)?;
            if let Some(number) = as_number(&item)? {
                if shape.len() > 1 { return ragged() } else { each(number)? }
            } else if let Some(inner) = Self::of(&item) {
                if shape.len() == 1 {
                    return ragged();
                }
                item.py().check_signals()?;
                if !inner.visit(&shape[1..], each)? {
                    return Ok(false);
                }
            } else if let Some(number) = as_foreign_number(&item)?.filter(|_| shape.len() == 1) {
                each(number)?;
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Refuses nested lists of `shape` whose items, at `item_bytes` each, could never fit in memory. Lists that are
/// shared, or an empty array, can have any shape at no cost, and going through them would take days.
pub fn check_list_size(operation: &str, shape: &[usize], item_bytes: usize) -> PyResult<()> {
    let items =
        shape.iter().take_while(|&&length| length > 0).fold(1, |count, &length| length.saturating_mul(count));
    if items > MAX_ITEMS && items.saturating_mul(item_bytes) > unipool::bridge::host_memory_size() {
        raise!(PyMemoryError, "[{operation}] Lists of the shape {shape:?} need more memory than there is.");
    }
    Ok(())
}

/// `stacked` counts the items so far that have become arrays of their own.
fn from_nested(items: Items<'_>, dtype: Option<Dtype>, depth: usize, stacked: &mut usize) -> Outcome<Array> {
    let mut shape = Shape::new();
    let mut level = Some(items.clone());
    while let Some(first) = level {
        if depth + shape.len() > MAX_RANK {
            raise!(
                PyValueError,
                "[array] The lists are nested more than {MAX_RANK} deep, or contain themselves."
            );
        }
        shape.push(first.len());
        level = first.get(0).ok().and_then(|item| Items::of(&item));
    }

    check_list_size("array", &shape, dtype.map_or(1, Dtype::size))?;

    let mut widest: Option<Dtype> = None;
    let only_numbers = items.visit(&shape, &mut |number| {
        let natural = number.dtype(None);
        widest = Some(match (widest.unwrap_or(natural), natural) {
            // Integers stay integers; a negative one beside one that needs `uint64` is refused below.
            (Dtype::U64, other) | (other, Dtype::U64) if other.is_integer() => Dtype::U64,
            (so_far, _) => so_far.promote(natural),
        });
        Ok(())
    })?;
    if !only_numbers {
        *stacked += items.len();
        check_length(shape.iter().copied().fold(1, usize::saturating_mul).max(*stacked))?;
        let part = |index| {
            let item = items.get(index)?;
            match Items::of(&item) {
                Some(inner) => from_nested(inner, dtype, depth + 1, stacked),
                None => convert(&item, dtype, None),
            }
        };
        return Ok(ops::stack(&(0..items.len()).map(part).collect::<Outcome<Vec<_>>>()?, 0)?.unaliased());
    }

    let (wraps, dtype) = (dtype.is_some(), dtype.or(widest).unwrap_or(Dtype::F32));
    Ok(Array::build(&shape, dtype, |bytes| {
        let mut slots = bytes.chunks_exact_mut(dtype.size());
        items.visit(&shape, &mut |number| {
            let bits = if wraps { element(number, dtype) } else { number.to_scalar(dtype) }?.bits();
            slots.next().expect("the shape was checked").copy_from_slice(&bits.to_le_bytes()[..dtype.size()]);
            Ok(())
        })?;
        unipool::bridge::ensure!(slots.len() == 0, "[array] The list changed while it was read.");
        Ok(())
    })?)
}

/// Converts `a` to an array; an array of the right dtype is returned as it is.
///
/// With `copy=False` the result uses the memory of `a`, or that is an error. Each evaluation then sees
/// the memory as it is at that moment. Otherwise host memory is copied, and CUDA memory only with
/// `copy=True`. Without a `dtype`, float64 of another library becomes float32.
#[pyfunction(signature = (a, dtype = None, *, copy = None))]
pub fn asarray<'py>(
    a: &Bound<'py, PyAny>,
    dtype: Option<Type>,
    copy: Option<bool>,
) -> Outcome<Bound<'py, PyAny>> {
    guard(|| {
        let array = convert(a, dtype.map(|dtype| dtype.0), copy)?;
        let is_same = as_array(a).is_some_and(|given| given.id() == array.id());
        Ok(if is_same { a.clone() } else { array.into_python(a.py())? })
    })
}

/// An array from a DLPack capsule, or an object that can make one. `copy` is as for `asarray`.
#[pyfunction(signature = (x, /, *, copy = None))]
pub fn from_dlpack(x: &Bound<'_, PyAny>, copy: Option<bool>) -> Outcome<Out> {
    guard(|| match as_array(x) {
        Some(array) if copy == Some(true) => exchange::snapshot(x.py(), array).map(Out),
        Some(array) => Ok(Out(array)),
        None => match exchange::import(x, None, copy)? {
            Some(array) => Ok(Out(array)),
            None => raise!(PyTypeError, "[from_dlpack] A {} has no __dlpack__ method.", type_name(x)),
        },
    })
}
