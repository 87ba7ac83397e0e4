//! How the array's operators treat their other operand.

use pyo3::basic::CompareOp;
use pyo3::intern;
use pyo3::prelude::*;
use unipool::{Arg, Array, Operand, ops};

use super::{Object, PyArray};
use crate::arguments::{Returned, Value};
use crate::error::{Outcome, guard};

/// An array, or `NotImplemented`.
pub type Answer = Outcome<Py<PyAny>>;

/// An operation on two operands, as a plain function.
macro_rules! op {
    ($name:ident) => {
        |a, b| ops::$name(a, b)
    };
}
pub(super) use op;

pub fn matmul(a: Arg<'_>, b: Arg<'_>) -> unipool::Result<Array> {
    ops::matmul(&*a.cast(a.dtype())?, &*b.cast(b.dtype())?)
}

/// The other operand of an operator; `None` if its type has arithmetic of its own to try.
fn operand(other: &Object<'_>) -> Outcome<Option<Value>> {
    match Value::of(other)? {
        None if !other.hasattr(intern!(other.py(), "__radd__"))? => other.extract().map(Some),
        value => Ok(value),
    }
}

type Binary = fn(Arg<'_>, Arg<'_>) -> unipool::Result<Array>;

impl PyArray {
    fn answer(
        &self,
        py: Python<'_>,
        other: Option<Value>,
        operation: impl FnOnce(Arg, Arg) -> unipool::Result<Array>,
    ) -> Answer {
        let Some(other) = other else { return Ok(py.NotImplemented()) };
        guard(|| Ok(operation(self.array().arg(), other.arg())?.into_python(py)?.unbind()))
    }

    pub(super) fn operator(&self, other: &Object<'_>, operation: Binary) -> Answer {
        self.answer(other.py(), operand(other)?, operation)
    }

    pub(super) fn reflected(&self, other: &Object<'_>, operation: Binary) -> Answer {
        self.answer(other.py(), operand(other)?, |own, other| operation(other, own))
    }

    pub(super) fn in_place(&self, other: &Object<'_>, operation: Binary) -> Outcome<()> {
        let other = other.extract::<Value>()?;
        self.rebind(self.map(|own| operation(own.arg(), other.arg()))?.0);
        Ok(())
    }

    pub(super) fn compare(&self, other: &Object<'_>, comparison: CompareOp) -> Answer {
        match comparison {
            // Anything can be tested for equality, and is unequal if it holds no numbers.
            CompareOp::Eq => self.answer(other.py(), Value::of(other)?, op!(equal)),
            CompareOp::Ne => self.answer(other.py(), Value::of(other)?, op!(not_equal)),
            CompareOp::Lt => self.operator(other, op!(less)),
            CompareOp::Le => self.operator(other, op!(less_equal)),
            CompareOp::Gt => self.operator(other, op!(greater)),
            CompareOp::Ge => self.operator(other, op!(greater_equal)),
        }
    }
}
