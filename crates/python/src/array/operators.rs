//! The array's operators.
#![allow(unsafe_op_in_unsafe_fn, reason = "PyO3's generated code trips it when it comes from a macro")]

use pyo3::basic::CompareOp;
use pyo3::intern;
use pyo3::prelude::*;
use unipool::{Arg, Array, Operand, ops};

use super::{Object, PyArray};
use crate::arguments::{Value, argument};
use crate::error::{Outcome, raise};
use crate::results::{Out, Returned};

/// An array, or `NotImplemented`.
type Answer = Outcome<Py<PyAny>>;

fn matmul(a: Arg<'_>, b: Arg<'_>) -> unipool::Result<Array> {
    ops::matmul(&*a.cast(a.dtype())?, &*b.cast(b.dtype())?)
}

/// The other operand of an operator; `None` if its type has arithmetic of its own to try.
#[inline]
fn operand(other: &Object<'_>) -> Outcome<Option<Value>> {
    match Value::of(other)? {
        None if !has_arithmetic(other)? => other.extract().map(Some),
        value => Ok(value),
    }
}

#[cold]
fn has_arithmetic(other: &Object<'_>) -> PyResult<bool> {
    if other.hasattr(intern!(other.py(), "__radd__"))? {
        return Ok(true);
    }
    // A container's `*`, `%` and `|` are no arithmetic.
    let mut names = "sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split(' ');
    Ok(!other.hasattr("__len__")? && names.any(|name| other.hasattr(format!("__r{name}__")).unwrap_or(false)))
}

/// The right side of an in-place operator. PyO3 answers `NotImplemented` if it cannot be extracted, so that
/// happens only where the other operand should get its turn.
struct Update(Outcome<Value>);

argument!(Update, |object| match operand(object).transpose() {
    Some(value) => Ok(Self(value)),
    None => raise!(PyTypeError, "its type has arithmetic of its own"),
});

type Binary = fn(Arg<'_>, Arg<'_>) -> unipool::Result<Array>;

impl PyArray {
    fn answer(
        &self,
        py: Python<'_>,
        other: Option<Value>,
        operation: impl FnOnce(Arg, Arg) -> unipool::Result<Array>,
    ) -> Answer {
        let Some(other) = other else { return Ok(py.NotImplemented()) };
        Ok(self.map(py, |own| operation(own.arg(), other.arg()))?.0.into_python(py)?.unbind())
    }

    #[inline]
    fn operator(&self, other: &Object<'_>, operation: Binary) -> Answer {
        let py = other.py();
        match other.cast_exact::<Self>() {
            Ok(other) => {
                let result = self.map(py, |own| operation(own.arg(), other.get().0.borrow(py).arg()))?;
                Ok(result.0.into_python(py)?.unbind())
            }
            Err(_) => self.answer(py, operand(other)?, operation),
        }
    }

    fn reflected(&self, other: &Object<'_>, operation: Binary) -> Answer {
        self.answer(other.py(), operand(other)?, |own, other| operation(other, own))
    }

    fn in_place(&self, py: Python<'_>, other: Update, operation: Binary) -> Outcome<()> {
        let other = other.0?;
        self.rebind(py, self.map(py, |own| operation(own.arg(), other.arg()))?.0);
        Ok(())
    }
}

/// Declares binary operators, each in its plain, reflected and in-place form.
macro_rules! operators {
    ($($plain:ident $reflected:ident $($in_place:ident)? => $operation:path;)*) => {$(
        #[pymethods]
        impl PyArray {
            fn $plain(&self, other: &Object<'_>) -> Answer {
                self.operator(other, |a, b| $operation(a, b))
            }

            fn $reflected(&self, other: &Object<'_>) -> Answer {
                self.reflected(other, |a, b| $operation(a, b))
            }

            $(fn $in_place(&self, py: Python<'_>, other: Update) -> Outcome<()> {
                self.in_place(py, other, |a, b| $operation(a, b))
            })?
        }
    )*};
}

operators! {
    __add__ __radd__ __iadd__ => ops::add;
    __sub__ __rsub__ __isub__ => ops::subtract;
    __mul__ __rmul__ __imul__ => ops::multiply;
    __truediv__ __rtruediv__ => ops::divide;
    __div__ __rdiv__ => ops::divide;
    __floordiv__ __rfloordiv__ __ifloordiv__ => ops::floor_divide;
    __mod__ __rmod__ __imod__ => ops::remainder;
    __matmul__ __rmatmul__ __imatmul__ => matmul;
    __and__ __rand__ __iand__ => ops::bitwise_and;
    __or__ __ror__ __ior__ => ops::bitwise_or;
    __xor__ __rxor__ __ixor__ => ops::bitwise_xor;
    __lshift__ __rlshift__ __ilshift__ => ops::left_shift;
    __rshift__ __rrshift__ __irshift__ => ops::right_shift;
}

#[pymethods]
impl PyArray {
    fn __itruediv__(&self, py: Python<'_>, other: Update) -> Outcome<()> {
        let dtype = self.0.borrow(py).dtype();
        if !dtype.is_inexact() {
            raise!(PyValueError, "[divide] An array of {dtype} cannot hold the result of /=.");
        }
        self.in_place(py, other, |a, b| ops::divide(a, b))
    }

    fn __pow__(&self, other: &Object<'_>, modulus: &Object<'_>) -> Answer {
        if !modulus.is_none() {
            raise!(PyTypeError, "[power] A modulus is not supported.");
        }
        self.operator(other, |a, b| ops::power(a, b))
    }

    fn __rpow__(&self, other: &Object<'_>, _modulus: &Object<'_>) -> Answer {
        self.reflected(other, |a, b| ops::power(a, b))
    }

    fn __ipow__(&self, py: Python<'_>, other: Update, _modulus: &Object<'_>) -> Outcome<()> {
        self.in_place(py, other, |a, b| ops::power(a, b))
    }

    fn __richcmp__(&self, other: &Object<'_>, comparison: CompareOp) -> Answer {
        match comparison {
            // Anything can be tested for equality, and is unequal if it holds no numbers.
            CompareOp::Eq => self.answer(other.py(), Value::of(other)?, |a, b| ops::equal(a, b)),
            CompareOp::Ne => self.answer(other.py(), Value::of(other)?, |a, b| ops::not_equal(a, b)),
            CompareOp::Lt => self.operator(other, |a, b| ops::less(a, b)),
            CompareOp::Le => self.operator(other, |a, b| ops::less_equal(a, b)),
            CompareOp::Gt => self.operator(other, |a, b| ops::greater(a, b)),
            CompareOp::Ge => self.operator(other, |a, b| ops::greater_equal(a, b)),
        }
    }

    fn __neg__(&self, py: Python<'_>) -> Outcome<Out> {
        self.map(py, |a| ops::negative(a))
    }

    fn __pos__(&self, py: Python<'_>) -> Out {
        Out(self.array(py).unaliased())
    }

    fn __abs__(&self, py: Python<'_>) -> Outcome<Out> {
        self.map(py, |a| ops::abs(a))
    }

    fn __invert__(&self, py: Python<'_>) -> Outcome<Out> {
        self.map(py, |a| ops::bitwise_invert(a))
    }
}
