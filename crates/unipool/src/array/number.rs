//! Plain numbers as operands. They are *weak*: a number takes the dtype of the array beside it.

use std::borrow::Cow;

use unipool_ir::{Complex32, Dtype, Primitive, Result, Scalar, Shape, Spec, ensure};

use crate::Array;

/// A number that has a kind but no size yet, like Python's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// True or false.
    Bool(bool),
    /// An integer.
    Int(i128),
    /// A real number.
    Float(f64),
    /// A complex number.
    Complex(Complex32),
}

impl Number {
    /// The dtype that it takes beside an array of `other`: that one, unless it is of a lower kind.
    #[inline]
    pub fn dtype(self, other: Option<Dtype>) -> Dtype {
        match (self, other) {
            (Self::Bool(_), other) => other.unwrap_or(Dtype::Bool),
            (Self::Int(_), Some(other)) if other != Dtype::Bool => other,
            (Self::Int(value), _) if i32::try_from(value).is_ok() => Dtype::I32,
            (Self::Int(value), _) if value > i64::MAX.into() => Dtype::U64,
            (Self::Int(_), _) => Dtype::I64,
            (Self::Float(_), other) => other.map_or(Dtype::F32, Dtype::inexact),
            (Self::Complex(_), _) => Dtype::C64,
        }
    }

    /// It as an element of `dtype`. An integer that does not fit an integer dtype is an error.
    pub fn to_scalar(self, dtype: Dtype) -> Result<Scalar> {
        Ok(match self {
            Self::Bool(value) => Scalar::from(value).cast(dtype),
            Self::Int(value) => {
                let range = dtype.integer_range().filter(|_| dtype != Dtype::Bool);
                let fits = range.is_none_or(|(least, greatest)| (least..=greatest).contains(&value));
                ensure!(fits, "[array] The integer {value} would overflow {dtype}.");
                Scalar::from_i128(value, dtype)
            }
            Self::Float(value) => Scalar::from_f64(value, dtype),
            Self::Complex(value) => Scalar::from(value).cast(dtype),
        })
    }
}

impl From<Scalar> for Number {
    fn from(scalar: Scalar) -> Self {
        match scalar.dtype() {
            Dtype::Bool => Self::Bool(scalar.get()),
            Dtype::C64 => Self::Complex(scalar.get()),
            _ => scalar.to_i128().map_or_else(|| Self::Float(scalar.to_f64()), Self::Int),
        }
    }
}

/// An array or a weak number.
#[derive(Clone, Copy, Debug)]
pub enum Arg<'a> {
    /// An array.
    Array(&'a Array),
    /// A number.
    Number(Number),
}

impl<'a> Arg<'a> {
    /// The dtype of an operation on it and `other`.
    #[inline]
    pub fn promote(self, other: Arg<'_>) -> Dtype {
        match (self, other) {
            (Arg::Array(a), Arg::Array(b)) => a.dtype().promote(b.dtype()),
            (Arg::Array(a), Arg::Number(n)) | (Arg::Number(n), Arg::Array(a)) => n.dtype(Some(a.dtype())),
            (Arg::Number(a), Arg::Number(b)) => a.dtype(None).promote(b.dtype(None)),
        }
    }

    /// Its dtype when it stands alone.
    #[inline]
    pub fn dtype(self) -> Dtype {
        self.promote(self)
    }

    /// It as an array of `dtype`.
    #[inline]
    pub fn cast(self, dtype: Dtype) -> Result<Cow<'a, Array>> {
        Ok(match self {
            Self::Array(array) if array.dtype() == dtype => Cow::Borrowed(array),
            Self::Array(array) => Cow::Owned(array.converted(dtype)?),
            Self::Number(number) => Cow::Owned(Array::constant(number.to_scalar(dtype)?)?),
        })
    }
}

impl Array {
    /// An array without axes that needs no memory: kernels take its value as an argument.
    pub fn constant(value: impl Into<Scalar>) -> Result<Self> {
        Self::of_scalar(value.into())
    }

    fn of_scalar(value: Scalar) -> Result<Self> {
        Self::inferred(Primitive::Fill(value, Shape::new()), Spec::new(&[], value.dtype()), &[])
    }

    fn converted(&self, dtype: Dtype) -> Result<Self> {
        Self::inferred(Primitive::Cast(dtype), Spec::new(self.shape(), dtype), &[self])
    }
}

/// What elementwise operations take: an [`Array`], a reference to one, or a Rust number, which is weak.
pub trait Operand {
    /// It as one or the other.
    fn arg(&self) -> Arg<'_>;
}

impl Operand for Array {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::Array(self)
    }
}

impl Operand for Cow<'_, Array> {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::Array(self)
    }
}

impl Operand for Arg<'_> {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        *self
    }
}

impl<T: Operand> Operand for &T {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        (**self).arg()
    }
}

impl Operand for Number {
    #[inline]
    fn arg(&self) -> Arg<'_> {
        Arg::Number(*self)
    }
}

macro_rules! numbers {
    ($($kind:ident($($type:ty),*) as $wide:ty;)*) => {$($(
        impl From<$type> for Number {
            fn from(value: $type) -> Self {
                Self::$kind(value as $wide)
            }
        }

        impl Operand for $type {
            #[inline]
            fn arg(&self) -> Arg<'_> {
                Arg::Number((*self).into())
            }
        }
    )*)*};
}

numbers! {
    Bool(bool) as bool;
    Int(i32, i64, isize, u32, u64, usize) as i128;
    Float(f32, f64) as f64;
    Complex(Complex32) as Complex32;
}
