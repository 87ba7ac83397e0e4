//! The scalar operations, with the meaning that every back end gives them.
//!
//! On the 16-bit floats an operation is done in `float32` and its result rounded. Integer
//! arithmetic wraps. Complex numbers compare by real part, then by imaginary part.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use crate::{Dtype, Scalar};

/// The name of an enum's variant in messages and in the GPUs' libraries: `LogAddExp` is `log_add_exp`.
pub fn variant_name(variant: impl Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars().take_while(char::is_ascii_alphanumeric) {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// Declares an enum with a list of its variants, by which tests cover each without being told of it.
macro_rules! listed {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        $(#[$meta])*
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            /// Every operation.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    };
}

listed! {
    /// An operation on one element.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
    #[allow(missing_docs, reason = "the undocumented ones are the functions of that name in C")]
    pub enum UnaryOp {
        Abs,
        Negative,
        /// -1, 0 or 1; NaN stays NaN.
        Sign,
        /// Logical on `bool`, bitwise on integers.
        Not,
        /// The real part of a complex number.
        Real,
        /// The imaginary part of a complex number.
        Imag,
        Floor,
        Ceil,
        /// To the nearest integer, ties to even.
        Round,
        Trunc,
        Sqrt,
        /// `1 / sqrt(x)`.
        Rsqrt,
        Exp,
        Expm1,
        Log,
        Log2,
        Log10,
        Log1p,
        Sin,
        Cos,
        Tan,
        Asin,
        Acos,
        Atan,
        Sinh,
        Cosh,
        Tanh,
        Asinh,
        Acosh,
        Atanh,
        Erf,
        /// The inverse of `erf`: infinite at ±1 and NaN beyond.
        ErfInv,
        /// `1 / (1 + exp(-x))`, accurate in both tails.
        Sigmoid,
        Erfc,
        Lgamma,
        /// The derivative of `Lgamma`: infinite at zero, and NaN at the other poles.
        Digamma,
        /// The modified Bessel function of the first kind, of order zero.
        I0,
        /// The same of order one.
        I1,
    }
}

impl UnaryOp {
    /// The dtype of the result, or `None` if back ends need not know this op on `input`.
    #[inline]
    pub fn dtype(self, input: Dtype) -> Option<Dtype> {
        match self {
            Self::Abs | Self::Sign => (input.is_float() || input.is_integer()).then_some(input),
            Self::Negative => (input != Dtype::Bool).then_some(input),
            Self::Not => (!input.is_inexact()).then_some(input),
            Self::Real | Self::Imag => (input == Dtype::C64).then_some(Dtype::F32),
            _ => input.is_float().then_some(input),
        }
    }
}

listed! {
    /// An operation on two elements of one dtype.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
    #[allow(missing_docs, reason = "the undocumented ones are the operators of that name")]
    pub enum BinaryOp {
        Add,
        Subtract,
        Multiply,
        /// True division of real floats.
        Divide,
        /// Integer division rounded down. `x / 0` is 0 and `MIN / -1` wraps.
        FloorDivide,
        /// Has the sign of the divisor, as in Python. For integers `x % 0` is 0.
        Remainder,
        /// C's `pow`. An integer to a negative power is 0, unless the base is 1 or -1.
        Power,
        /// NaN if either is.
        Maximum,
        /// NaN if either is.
        Minimum,
        Atan2,
        /// `log(exp(a) + exp(b))` without overflow.
        LogAddExp,
        Equal,
        NotEqual,
        Less,
        LessEqual,
        And,
        Or,
        Xor,
        /// A count that is negative, or the width or more, shifts every bit out.
        ShiftLeft,
        /// Keeps the sign. A count that is negative, or the width or more, shifts every bit out.
        ShiftRight,
        /// Joins a real and an imaginary `float32`.
        Complex,
        CopySign,
        /// Not for 16-bit floats.
        NextAfter,
    }
}

impl BinaryOp {
    /// The dtype of the result, or `None` if back ends need not know this op on `input`.
    #[inline]
    pub fn dtype(self, input: Dtype) -> Option<Dtype> {
        use BinaryOp::*;
        match self {
            Add | Subtract | Multiply => (input != Dtype::Bool).then_some(input),
            Divide | Atan2 | LogAddExp | CopySign => input.is_float().then_some(input),
            NextAfter => (input.is_float() && !input.is_half()).then_some(input),
            FloorDivide | ShiftLeft | ShiftRight => input.is_integer().then_some(input),
            Remainder | Power => (input.is_float() || input.is_integer()).then_some(input),
            Maximum | Minimum => Some(input),
            Equal | NotEqual | Less | LessEqual => Some(Dtype::Bool),
            And | Or | Xor => (!input.is_inexact()).then_some(input),
            Complex => (input == Dtype::F32).then_some(Dtype::C64),
        }
    }

    /// The element that leaves any other unchanged, for the ops that reductions and scans use.
    pub fn identity(self, dtype: Dtype) -> Option<Scalar> {
        match self {
            Self::Add => Some(Scalar::from_i128(0, dtype)),
            Self::Multiply => Some(Scalar::from_i128(1, dtype)),
            Self::Maximum | Self::LogAddExp => Some(Scalar::lowest(dtype)),
            Self::Minimum => Some(Scalar::highest(dtype)),
            _ => None,
        }
    }
}

/// A way to fold many elements into one. Float sums are blocked or pairwise, never one running total.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "see `ReduceOp::combine`")]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
}

impl ReduceOp {
    /// The operation that joins two partial results.
    pub fn combine(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Prod => BinaryOp::Multiply,
            Self::Max => BinaryOp::Maximum,
            Self::Min => BinaryOp::Minimum,
        }
    }

    /// The result of folding no elements.
    pub fn identity(self, dtype: Dtype) -> Scalar {
        self.combine().identity(dtype).expect("every fold has an identity")
    }
}
