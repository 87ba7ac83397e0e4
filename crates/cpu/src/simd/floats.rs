//! What only vectors of `f32` can do.

use std::f32::consts::{LN_2, LOG2_E};

use super::vector::{Lanes, Vector};
use crate::math::single::{EXP_TAIL, LN_2_REST, ROUNDER};

/// The methods are unsafe for the reasons that those of [`Vector`] are.
pub(crate) trait Floats: Vector<Lane = f32> {
    unsafe fn mul(self, other: Self) -> Self;
    /// `other` where either is NaN.
    unsafe fn max(self, other: Self) -> Self;
    /// `less` where `self < limit`, else `otherwise`.
    unsafe fn if_below(self, limit: Self, less: Self, otherwise: Self) -> Self;
    /// The float whose exponent field is the low bits of this one.
    unsafe fn low_bits_as_exponent(self) -> Self;

    /// The weight that a softmax gives a score `self` relative to the greatest. Tiny weights are zero, since
    /// x86 is slow on products that underflow.
    #[inline(always)]
    unsafe fn softmax_weight(self) -> Self {
        const BIASED: f32 = ROUNDER + 127.0;
        // SAFETY: the caller has the level.
        unsafe {
            let least = Self::splat(-75.0);
            let x = least.max(self);
            let shifted = x.mul_add(Self::splat(LOG2_E), Self::splat(BIASED));
            let n = shifted.add(Self::splat(-BIASED));
            let r = n.mul_add(Self::splat(-LN_2_REST), n.mul_add(Self::splat(-LN_2), x));
            let mut series = Self::splat(EXP_TAIL[4]);
            for coefficient in [EXP_TAIL[3], EXP_TAIL[2], EXP_TAIL[1], EXP_TAIL[0], 1.0, 1.0] {
                series = series.mul_add(r, Self::splat(coefficient));
            }
            self.if_below(least, Self::zero(), series.mul(shifted.low_bits_as_exponent()))
        }
    }
}

impl<const N: usize> Floats for Lanes<f32, N> {
    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] * other.0[i]))
    }

    #[inline(always)]
    unsafe fn max(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] }))
    }

    #[inline(always)]
    unsafe fn if_below(self, limit: Self, less: Self, otherwise: Self) -> Self {
        Self(std::array::from_fn(|i| if self.0[i] < limit.0[i] { less.0[i] } else { otherwise.0[i] }))
    }

    #[inline(always)]
    unsafe fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    macro_rules! floats {
        ($type:ty, $($name:ident($this:ident $(, $other:ident)*) = $body:expr;)*) => {
            impl super::Floats for $type {$(
                #[inline(always)]
                unsafe fn $name(self $(, $other: Self)*) -> Self {
                    let $this = self;
                    // SAFETY: the caller has the level.
                    unsafe { $body }
                }
            )*}
        };
    }

    floats! {
        __m256,
        mul(a, b) = _mm256_mul_ps(a, b);
        max(a, b) = _mm256_max_ps(a, b);
        if_below(a, b, less, rest) = _mm256_blendv_ps(rest, less, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        low_bits_as_exponent(a) = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
    }

    floats! {
        __m512,
        mul(a, b) = _mm512_mul_ps(a, b);
        max(a, b) = _mm512_max_ps(a, b);
        if_below(a, b, less, rest) = _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), rest, less);
        low_bits_as_exponent(a) = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
    }
}
