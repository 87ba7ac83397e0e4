//! The vector loops that kernels are assembled from: one for each operation and compute type.
//!
//! They take untyped addresses, so that their callers need not be generic. A `bool` must be 0 or 1.

mod binary;
mod cast;
mod fold;
mod random;
mod unary;

pub(crate) use binary::{Repeat, binary, binary_as_stored, select};
pub(crate) use cast::cast;
pub(crate) use fold::{Fold, accumulate, fold};
pub(crate) use random::{join_key, random};
pub(crate) use unary::unary;

use crate::memory::Address;

/// `(out, a, b, c, count)`: computes `count` elements from as many of each operand that it uses.
/// All must be in bounds and aligned, and `out` must overlap no operand.
pub(crate) type Loop = unsafe fn(Address, Address, Address, Address, usize);

/// A [`Loop`] that applies a function of one or two elements. With `where test, else slow`, the
/// elements that fail the test are done again, one at a time.
macro_rules! elementwise {
    ($function:expr) => {
        $crate::simd::multiversion!(|out: Address, a: Address, _b: Address, _c: Address, n: usize| {
            $crate::loops::map(out.slice_mut(0, n), a.slice(0, n), $function)
        })
    };
    ($function:expr, where $test:expr, else $slow:expr) => {
        $crate::simd::multiversion!(|out: Address, a: Address, _b: Address, _c: Address, n: usize| {
            $crate::loops::map(out.slice_mut(0, n), a.slice(0, n), $function);
            let (out, a) = (out.slice_mut(0, n), a.slice(0, n));
            $crate::loops::mend(out, a, a, |a, _| $test(a), |a, _| $slow(a))
        })
    };
}

/// As [`elementwise`], for two operands.
macro_rules! pairwise {
    ($function:expr $(, where $test:expr, else $slow:expr)?) => {
        $crate::simd::multiversion!(|out: Address, a: Address, b: Address, _c: Address, n: usize| {
            $crate::loops::zip(out.slice_mut(0, n), a.slice(0, n), b.slice(0, n), $function);
            $($crate::loops::mend(out.slice_mut(0, n), a.slice(0, n), b.slice(0, n), $test, $slow);)?
        })
    };
}

use {elementwise, pairwise};

/// Calls a function without the shim of `Fn`, which is not always inlined.
macro_rules! inlined {
    ($function:path, $($argument:ident),+) => {
        #[inline(always)]
        |$($argument),+| $function($($argument),+)
    };
}

use inlined;

#[inline(always)]
fn map<A: Copy, R>(out: &mut [R], a: &[A], function: impl Fn(A) -> R) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = function(a);
    }
}

#[inline(always)]
fn zip<A: Copy, R>(out: &mut [R], a: &[A], b: &[A], function: impl Fn(A, A) -> R) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = function(a, b);
    }
}

#[inline(always)]
fn mend<T: Copy>(out: &mut [T], a: &[T], b: &[T], sound: impl Fn(T, T) -> bool, slow: impl Fn(T, T) -> T) {
    let mut faults = 0u32;
    for (&a, &b) in a.iter().zip(b) {
        faults |= u32::from(!sound(a, b));
    }
    if faults != 0 {
        for ((out, &a), &b) in out.iter_mut().zip(a).zip(b).filter(|&((_, &a), &b)| !sound(a, b)) {
            *out = slow(a, b);
        }
    }
}
