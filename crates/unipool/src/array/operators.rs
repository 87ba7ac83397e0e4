//! Rust's operators. They panic, at the caller's line, where the named operation returns an error.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Shl, Shr, Sub};

use crate::{Array, Operand, Result, ops};

#[track_caller]
fn or_panic(result: Result<Array>) -> Array {
    match result {
        Ok(array) => array,
        Err(error) => panic!("{error}"),
    }
}

macro_rules! binary {
    ($($trait:ident::$method:ident => $op:ident),*) => {$(
        binary!(@one [T: Operand] $trait, $method, $op, Array, T);
        binary!(@one [T: Operand] $trait, $method, $op, &Array, T);
        binary!(@one [] $trait, $method, $op, f64, Array);
        binary!(@one [] $trait, $method, $op, f64, &Array);
        binary!(@one [] $trait, $method, $op, i32, Array);
        binary!(@one [] $trait, $method, $op, i32, &Array);
    )*};
    (@one [$($generics:tt)*] $trait:ident, $method:ident, $op:ident, $left:ty, $right:ty) => {
        impl<$($generics)*> $trait<$right> for $left {
            type Output = Array;

            #[track_caller]
            fn $method(self, other: $right) -> Array {
                or_panic(ops::$op(self, other))
            }
        }
    };
}

binary!(Add::add => add, Sub::sub => subtract, Mul::mul => multiply, Div::div => divide, Rem::rem => remainder);
binary!(BitAnd::bitand => bitwise_and, BitOr::bitor => bitwise_or, BitXor::bitxor => bitwise_xor);
binary!(Shl::shl => left_shift, Shr::shr => right_shift);

macro_rules! unary {
    ($($trait:ident::$method:ident => $op:ident for $type:ty),*) => {$(
        impl $trait for $type {
            type Output = Array;

            #[track_caller]
            fn $method(self) -> Array {
                or_panic(ops::$op(self))
            }
        }
    )*};
}

unary!(Neg::neg => negative for Array, Neg::neg => negative for &Array);
unary!(Not::not => bitwise_invert for Array, Not::not => bitwise_invert for &Array);
