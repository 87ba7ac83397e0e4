//! The Walsh-Hadamard transform, as products with a few small Kronecker factors of its matrix.

use unipool_ir::{Result, Routine, ensure};

use super::{astype, multiply, product, reshape_to};
use crate::Array;
use crate::deferred::Call;
use crate::graph::Trace;

/// The largest factor is 2 to this power: a product that small is still bound by memory.
const FACTOR_BITS: u32 = 6;

/// The last axis times a Hadamard matrix, and by `scale`, which by default makes that orthonormal. The
/// length must be a power of two, or 12, 20 or 28 times one.
pub fn hadamard_transform(a: &Array, scale: Option<f64>) -> Result<Array> {
    if Trace::defers() {
        return Call::HadamardTransform { scale: scale.map(Into::into) }.defer(&[Some(a)]);
    }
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
        let entries: Vec<f32> = (0..size * size).map(|at| entry(size, at / size, at % size)).collect();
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

// Hadamard matrices of these orders are not unique; weights rotated by MLX need these ones. A row is a
// number whose set bits are its negative entries.
const ORDER_12: [u32; 12] =
    [0x2, 0xaab, 0x3c8, 0x96e, 0xf20, 0x5ba, 0xc8c, 0x6e6, 0x23c, 0xb96, 0x8f0, 0xe5a];
const ORDER_20: [u32; 20] = [
    0x933de, 0x2e3bd, 0x5477b, 0xa0ef7, 0x499ef, 0x637c1, 0xc6ba2, 0x8d764, 0x1aee8, 0x359f0, 0xfa53,
    0x174a7, 0x26d4e, 0x45e9c, 0x83d39, 0xf7a6d, 0xef4fa, 0xdedd5, 0xbdf8b, 0x7bf36,
];
const ORDER_28: [u32; 28] = [
    0xcd69e7e, 0x9ad7c7d, 0x37ab8fb, 0x6d571f7, 0xd8ae3ef, 0xb3587df, 0x66b4f3f, 0xb467f43, 0x6acbe87,
    0xd593d8e, 0xab27b9c, 0x564f7b8, 0xac9aff0, 0x5b31fe1, 0x87fb325, 0xff66ca, 0x1decd95, 0x39ddb2a,
    0x71bf654, 0xe17eca9, 0xc2fd9d2, 0xfcf1299, 0xfbe2532, 0xf7c4ae4, 0xef8d549, 0xdf1ea13, 0xbe3d4a6,
    0x7e7a94c,
];

fn entry(size: usize, row: usize, column: usize) -> f32 {
    let negative = match size {
        12 => ORDER_12[row] >> column,
        20 => ORDER_20[row] >> column,
        28 => ORDER_28[row] >> column,
        _ => (row & column).count_ones(),
    };
    if negative % 2 == 1 { -1.0 } else { 1.0 }
}
