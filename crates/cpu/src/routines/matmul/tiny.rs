//! Batches of matrices so small that packing and blocking would be most of the work.

use std::ops::Range;

use super::Products;
use crate::math::number::Number;
use crate::simd::{Vector, VectorKernel};

/// The most multiplications in a product that counts as tiny.
pub(super) const MOST_TERMS: usize = 512;

/// Some products of `float32` or `float64`, whose results have contiguous rows.
pub(super) struct Tiny<'a> {
    pub product: &'a Products<'a>,
    pub indices: Range<usize>,
}

impl VectorKernel for Tiny<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let size = size_of::<V::Lane>();
        for p in self.indices.map(self.product) {
            for row in 0..p.height {
                // SAFETY: the caller's promise that the product is in bounds.
                unsafe {
                    let factor = |term: usize| *p.a.at::<V::Lane>(row, term);
                    if p.b.across != 1 {
                        for column in 0..p.width {
                            let terms = (0..p.depth).map(|term| factor(term).times(*p.b.at(term, column)));
                            *p.out.at(row, column) = terms.fold(bytemuck::Zeroable::zeroed(), V::Lane::plus);
                        }
                        continue;
                    }
                    for left in (0..p.width).step_by(V::LANES) {
                        let (mut sum, lanes) = (V::zero(), V::LANES.min(p.width - left));
                        for term in 0..p.depth {
                            let line = V::load_some(p.b.from(term, 0, size).start, left, lanes);
                            sum = V::splat(factor(term)).mul_add(line, sum);
                        }
                        sum.store_some(p.out.from(row, 0, size).start, left, lanes);
                    }
                }
            }
        }
    }
}
