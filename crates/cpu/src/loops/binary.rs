//! Loops for the functions of two elements, and for selection.

use unipool_ir::{BinaryOp, Complex32, Dtype};

use super::{Loop, inlined, map, pairwise, zip};
use crate::math::number::{Number, with_float, with_integer, with_number, with_ring, with_size};
use crate::math::{double, half, single};
use crate::memory::Address;
use crate::simd::multiversion;

/// The operand that is one element, used again and again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Repeat {
    Neither,
    Left,
    Right,
}

/// The loop for `op` on a dtype that is no 16-bit float. Only the cheapest and commonest ops have
/// loops that repeat an operand.
pub(crate) fn binary(op: BinaryOp, dtype: Dtype, repeat: Repeat) -> Option<Loop> {
    match repeat {
        Repeat::Neither => Some(general(op, dtype)),
        _ if dtype == Dtype::F32 => repeating(op, repeat),
        _ => None,
    }
}

/// A loop for `op` on operands as they are stored, where one saves passes over the tile: `bfloat16`
/// that is widened and rounded on the way, or `bool` with any byte for true.
pub(crate) fn binary_as_stored(op: BinaryOp, dtype: Dtype) -> Option<Loop> {
    macro_rules! rounded {
        ($function:path) => {
            pairwise!(|a, b| half::to_bf16($function(half::from_bf16(a), half::from_bf16(b))))
        };
    }
    Some(match (op, dtype) {
        (BinaryOp::Add, Dtype::BF16) => rounded!(f32::plus),
        (BinaryOp::Subtract, Dtype::BF16) => rounded!(f32::minus),
        (BinaryOp::Multiply, Dtype::BF16) => rounded!(f32::times),
        #[cfg(target_arch = "x86_64")]
        (BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply, Dtype::F16)
            if crate::simd::level() >= crate::simd::Level::Avx2 =>
        {
            super::cast::f16c::arithmetic(op)
        }
        (BinaryOp::And, Dtype::Bool) => pairwise!(|a: u8, b: u8| a.min(b).min(1)),
        (BinaryOp::Or, Dtype::Bool) => pairwise!(|a: u8, b: u8| (a | b).min(1)),
        _ => return None,
    })
}

fn repeating(op: BinaryOp, repeat: Repeat) -> Option<Loop> {
    macro_rules! either {
        ($function:expr) => {
            if repeat == Repeat::Left {
                multiversion!(|out: Address, a: Address, b: Address, _c: Address, n: usize| {
                    let a = *a.ptr::<f32>();
                    map(out.slice_mut(0, n), b.slice(0, n), |b: f32| $function(a, b))
                })
            } else {
                multiversion!(|out: Address, a: Address, b: Address, _c: Address, n: usize| {
                    let b = *b.ptr::<f32>();
                    map(out.slice_mut(0, n), a.slice(0, n), |a: f32| $function(a, b))
                })
            }
        };
    }
    Some(match op {
        BinaryOp::Add => either!(f32::plus),
        BinaryOp::Subtract => either!(f32::minus),
        BinaryOp::Multiply => either!(f32::times),
        BinaryOp::Divide => either!(std::ops::Div::div),
        BinaryOp::Maximum => either!(f32::greater_of),
        BinaryOp::Minimum => either!(f32::lesser_of),
        BinaryOp::Less => either!(f32::less),
        _ => return None,
    })
}

/// A loop that no vector instruction would speed up.
macro_rules! scalar {
    ($function:expr) => {
        // SAFETY: the contract of a loop.
        |out, a, b, _, n| unsafe { zip(out.slice_mut(0, n), a.slice(0, n), b.slice(0, n), $function) }
    };
}

#[allow(clippy::unnecessary_cast, reason = "the types vary")]
fn general(op: BinaryOp, dtype: Dtype) -> Loop {
    use BinaryOp::*;
    match (op, dtype) {
        (Add, _) => with_ring!(dtype, T => pairwise!(T::plus)),
        (Subtract, _) => with_ring!(dtype, T => pairwise!(T::minus)),
        (Multiply, _) => with_ring!(dtype, T => pairwise!(T::times)),
        (Divide, _) => with_float!(dtype, T => pairwise!(|a: T, b: T| a / b)),
        (Maximum, _) => with_number!(dtype, T => pairwise!(T::greater_of)),
        (Minimum, _) => with_number!(dtype, T => pairwise!(T::lesser_of)),
        (Equal, _) => with_ring!(dtype, T => pairwise!(|a: T, b: T| a == b)),
        (NotEqual, _) => with_ring!(dtype, T => pairwise!(|a: T, b: T| a != b)),
        (Less, _) => with_number!(dtype, T => pairwise!(T::less)),
        (LessEqual, _) => with_number!(dtype, T => pairwise!(T::at_most)),
        (And, _) => with_size!(dtype.size(), T => pairwise!(|a: T, b: T| a & b)),
        (Or, _) => with_size!(dtype.size(), T => pairwise!(|a: T, b: T| a | b)),
        (Xor, _) => with_size!(dtype.size(), T => pairwise!(|a: T, b: T| a ^ b)),
        (ShiftLeft, _) => with_size!(dtype.size(), T => pairwise!(|a: T, count: T| {
            if count < T::BITS as T { a << count } else { 0 }
        })),
        (ShiftRight, _) => with_integer!(dtype, T => pairwise!(|a: T, count: T| {
            if count & !(T::BITS as T - 1) == 0 { a >> count } else { a >> (T::BITS - 1) >> 1 }
        })),
        (Complex, _) => pairwise!(Complex32::new),
        (CopySign, _) => with_float!(dtype, T => pairwise!(T::copysign)),
        (NextAfter, Dtype::F32) => scalar!(libm::nextafterf),
        (NextAfter, _) => scalar!(libm::nextafter),
        (Atan2, Dtype::F32) => pairwise!(inlined!(single::atan2, y, x)),
        (Atan2, _) => pairwise!(inlined!(double::atan2, y, x)),
        (LogAddExp, Dtype::F32) => pairwise!(inlined!(single::log_add_exp, a, b)),
        (LogAddExp, _) => pairwise!(inlined!(double::log_add_exp, a, b)),
        (Power, Dtype::F32) => {
            pairwise!(inlined!(single::pow, a, b), where single::is_ordinary_power, else libm::powf)
        }
        (Power, Dtype::F64) => scalar!(f64::powf),
        (Power, _) => with_integer!(dtype, T => scalar!(|base: T, exponent: T| {
            let invertible = base == 1 || base == !0;
            if exponent.less(0) && !invertible { 0 } else { power(base as u64, exponent as u64) as T }
        })),
        (Remainder, Dtype::F32) => pairwise!(
            inlined!(single::remainder, a, b),
            where single::is_moderate_quotient,
            else |a, b| double::remainder(a.into(), b.into()) as f32
        ),
        (Remainder, Dtype::F64) => scalar!(double::remainder),
        (FloorDivide | Remainder, _) => integer_division(op == Remainder, dtype),
    }
}

/// Wraps, so the low bits are right for any width and sign.
fn power(mut base: u64, mut exponent: u64) -> u64 {
    let mut result = 1u64;
    while exponent != 0 {
        result = result.wrapping_mul(if exponent & 1 == 1 { base } else { 1 });
        base = base.wrapping_mul(base);
        exponent >>= 1;
    }
    result
}

fn integer_division(remainder: bool, dtype: Dtype) -> Loop {
    /// The quotient rounded down and the remainder. Vectors have no integer division, but the floor
    /// of the `f64` quotient of two 32-bit integers is exact.
    #[inline(always)]
    fn by_floats(a: i32, b: i32) -> (i32, i32) {
        let quotient = (f64::from(a) / f64::from(b)).floor();
        let quotient = (quotient + 6_755_399_441_055_744.0).to_bits() as i32;
        if b == 0 { (0, 0) } else { (quotient, a.wrapping_sub(quotient.wrapping_mul(b))) }
    }
    match (dtype, remainder) {
        (Dtype::I32, false) => pairwise!(|a, b| by_floats(a, b).0),
        (Dtype::I32, true) => pairwise!(|a, b| by_floats(a, b).1),
        _ => with_integer!(dtype, T => {
            fn divide(a: T, b: T) -> (T, T) {
                if b == 0 {
                    return (0, 0);
                }
                let (quotient, rest) = (a.wrapping_div(b), a.wrapping_rem(b));
                let overshot = rest != 0 && rest.less(0) != b.less(0);
                if overshot { (quotient.minus(1), rest.plus(b)) } else { (quotient, rest) }
            }
            if remainder { scalar!(|a, b| divide(a, b).1) } else { scalar!(|a, b| divide(a, b).0) }
        }),
    }
}

/// The loop that chooses, by its first operand, between elements of `size` bytes.
pub(crate) fn select(size: usize) -> Loop {
    #[inline(always)]
    fn choose<T: Copy>(out: &mut [T], conditions: &[u8], a: &[T], b: &[T]) {
        for (((out, &condition), &a), &b) in out.iter_mut().zip(conditions).zip(a).zip(b) {
            *out = std::hint::select_unpredictable(condition != 0, a, b);
        }
    }
    with_size!(size, T => multiversion!(|out: Address, mask: Address, a: Address, b: Address, n: usize| {
        choose::<T>(out.slice_mut(0, n), mask.slice(0, n), a.slice(0, n), b.slice(0, n))
    }))
}
