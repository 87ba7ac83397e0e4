//! Arithmetic on one element, without branches or tables, so that the compiler can vectorise it.
//!
//! Each function outside `special` is a fixed sequence of correctly rounded operations, so its result is the same in any
//! lane of any vector, on any processor.

pub(crate) mod double;
pub(crate) mod half;
pub(crate) mod number;
pub(crate) mod single;
pub(crate) mod special;

/// The polynomial with these coefficients, lowest power first.
macro_rules! polynomial {
    ($x:expr; $last:expr) => { $last };
    ($x:expr; $first:expr, $($rest:expr),+) => { $x.mul_add(polynomial!($x; $($rest),+), $first) };
}

use polynomial;
