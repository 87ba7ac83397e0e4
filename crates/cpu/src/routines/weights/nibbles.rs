//! The GEMV of 4-bit affine weights on AVX2, where decoding each weight costs more than reading it.
//!
//! A code is only masked and converted, where it lies in its half of a word; the row is divided by the codes'
//! place values beforehand. Scale and bias are applied once for 64 terms, as `scale * Σ code·x + bias * Σ x`.
#![allow(clippy::needless_range_loop, reason = "constant indices are what keeps arrays in registers")]

use std::arch::x86_64::*;

use super::kernels::Lines;
use crate::memory::{Address, Grid, copy_grid, prefetch};
use crate::simd::{Floats, NATIVE, Vector, for_level};

type V = __m256;

/// The codes in a vector of words.
pub(super) const RUN: usize = 64;
/// The floats of a row for one run: a vector for each code of a word, and one of their sums.
const FACTORS: usize = RUN + 8;

for_level!(
    Avx2,
    /// Writes the factors of a row after it.
    ///
    /// # Safety
    /// The row must have `depth` terms in whole runs, and room for twice as many more.
    pub(super) unsafe fn append_factors(row: Address, depth: usize) {
        for run in 0..depth / RUN {
            let (terms, factors) =
                (row.step(run as isize, 4 * RUN), row.step(1, 4 * (depth + run * FACTORS)));
            // SAFETY: the caller's promise.
            unsafe {
                copy_grid(Grid::rows(terms, 8).transposed(), Grid::rows(factors, 8), 8, 8, 4);
                let mut sums = V::zero();
                for code in 0..8 {
                    let plain = V::load::<NATIVE>(factors, 8 * code);
                    sums = sums.add(plain);
                    plain.mul(V::splat(1.0 / (1 << (code % 4 * 4)) as f32)).store(factors, 8 * code);
                }
                sums.store(factors, RUN);
            }
        }
    }
);

for_level!(
    Avx2,
    /// # Safety
    /// The lines must be in bounds, with groups of whole runs; `row` have its factors, and `out` a place for each line.
    pub(super) unsafe fn with_row(lines: &Lines, row: Address, out: Address) {
        let mut first = 0;
        while first < lines.count {
            // The last few lines are each taken four times over.
            let step = usize::from(first + 4 <= lines.count);
            // SAFETY: the caller's promise.
            unsafe {
                let sums = four_lines(&lines.part(first, 4), step as isize, row.step(4, lines.depth));
                out.ptr::<f32>().add(first).copy_from_nonoverlapping(sums.as_ptr(), 1 + 3 * step);
            }
            first += 1 + 3 * step;
        }
    }
);

/// # Safety
/// As for [`with_row`], into which it must be inlined.
#[inline(always)]
unsafe fn four_lines(lines: &Lines, step: isize, factors: Address) -> [f32; 4] {
    let (pitch, scales_pitch) = (step * lines.pitch, step * lines.scales.down);
    let shift = (lines.group_size / RUN).trailing_zeros();
    // One stream through all the lines, which mostly follow each other in memory.
    let ahead = lines.start.step(4 * lines.pitch + 2048, 1).ptr::<u8>();
    // SAFETY: the caller's promise.
    unsafe {
        let mut totals = [V::zero(); 4];
        for run in 0..lines.depth / RUN {
            prefetch(ahead.wrapping_add(128 * run));
            prefetch(ahead.wrapping_add(128 * run + 64));
            let factors = factors.step(run as isize, 4 * FACTORS);
            for line in 0..4 {
                let words =
                    _mm256_loadu_si256(lines.start.step(line as isize * pitch + 32 * run as isize, 1).ptr());
                let mut sum = V::zero();
                for code in 0..8 {
                    let half = if code < 4 { words } else { _mm256_srli_epi32::<16>(words) };
                    let values =
                        _mm256_cvtepi32_ps(_mm256_and_si256(half, _mm256_set1_epi32(15 << (code % 4 * 4))));
                    let factor = V::load::<NATIVE>(factors, 8 * code);
                    sum = if code == 0 { values.mul(factor) } else { values.mul_add(factor, sum) };
                }
                let group = line as isize * scales_pitch + (run >> shift) as isize;
                let scale = V::splat(*lines.scales.start.ptr::<f32>().offset(group));
                let bias = V::splat(*lines.biases.start.ptr::<f32>().offset(group));
                let shifted = V::load::<NATIVE>(factors, RUN).mul_add(bias, totals[line]);
                totals[line] = sum.mul_add(scale, shifted);
            }
        }
        V::sum_each(totals)
    }
}
