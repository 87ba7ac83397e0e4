//! The Walsh-Hadamard transform, as products with a few small Kronecker factors of its matrix.

use unipool_ir::{Result, Routine, ensure};

use super::{astype, multiply, product, reshape_to};
use crate::Array;

/// The largest factor is 2 to this power: a product that small is still bound by memory.
const FACTOR_BITS: u32 = 6;

/// The last axis times a Hadamard matrix, and by `scale`, which by default makes that orthonormal. The
/// length must be a power of two, or 12, 20 or 28 times one.
pub fn hadamard_transform(a: &Array, scale: Option<f64>) -> Result<Array> {
    let length = a.shape().last().copied().unwrap_or(1);
    let odd = length.checked_shr(length.trailing_zeros()).unwrap_or(0);
    let base = if odd == 1 { 1 } else { 4 * odd };
    ensure!(
        matches!(base, 1 | 12 | 20 | 28) && length.is_multiple_of(base),
        "[hadamard_transform] The length {length} is not a power of two, or 12, 20 or 28 times one."
    );
    let bits = (length / base).ilog2();
    let count = bits.div_ceil(FACTOR_BITS);
    let powers = (0..count).map(|factor| 1 << ((bits + factor) / count));
    let dtype = a.dtype().inexact();
    let (mut x, mut inner) = (astype(a, dtype.widened())?, 1);
    for size in powers.chain((base > 1).then_some(base)) {
        let entries: Vec<f32> = (0..size * size).map(|at| entry(size, at / size, at % size) as f32).collect();
        let matrix = Array::from_slice(&entries, &[size, size])?;
        // Rounding the data to TF32 would cost accuracy and gain nothing here.
        let exact = Routine::Matmul { tf32: false };
        x = match inner {
            1 => product(
                exact,
                &reshape_to(&x, &[a.size() / size, size])?,
                &super::matrix_transpose(&matrix)?,
                &[],
            )?,
            _ => product(exact, &matrix, &reshape_to(&x, &[a.size() / size / inner, size, inner])?, &[])?,
        };
        inner *= size;
    }
    astype(multiply(reshape_to(&x, a.shape())?, scale.unwrap_or((length as f64).sqrt().recip()))?, dtype)
}

/// An entry of Sylvester's matrix for a power of two, and else of Paley's.
fn entry(size: usize, row: usize, column: usize) -> i32 {
    match size {
        12 | 20 => conference(size - 1, row, column, -1) + i32::from(row == column),
        28 => {
            let sign = if row % 2 == 1 && column % 2 == 1 { -1 } else { 1 };
            match conference(13, row / 2, column / 2, 1) {
                0 => {
                    if row % 2 == 0 && column % 2 == 0 {
                        1
                    } else {
                        -1
                    }
                }
                outer => outer * sign,
            }
        }
        _ => 1 - 2 * ((row & column).count_ones() % 2) as i32,
    }
}

/// An entry of the conference matrix of a prime, whose first column is `border` times its first row.
fn conference(prime: usize, row: usize, column: usize, border: i32) -> i32 {
    let difference = (prime + column - row) % prime;
    match (row, column) {
        _ if row == column => 0,
        (0, _) => 1,
        (_, 0) => border,
        _ if (1..prime).any(|root| root * root % prime == difference) => 1,
        _ => -1,
    }
}
