//! One typed value, hashable by its bits.

use half::{bf16, f16};
use num_complex::Complex32;
use serde::{Deserialize, Serialize};

use crate::{Dtype, Element};

/// One element of some dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scalar {
    dtype: Dtype,
    bits: u64,
}

impl<T: Element> From<T> for Scalar {
    #[inline]
    fn from(value: T) -> Self {
        Self::from_bytes(T::DTYPE, bytemuck::bytes_of(&value))
    }
}

impl Scalar {
    /// The element stored in `bytes`.
    ///
    /// # Panics
    /// If their number is not the size of `dtype`.
    #[inline]
    pub fn from_bytes(dtype: Dtype, bytes: &[u8]) -> Self {
        let mut padded = [0; 8];
        padded[..dtype.size()].copy_from_slice(bytes);
        let bits = u64::from_le_bytes(padded);
        Self { dtype, bits: if dtype == Dtype::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// `value` as `dtype`: rounded to a float, truncated and saturated to an integer.
    pub fn from_f64(value: f64, dtype: Dtype) -> Self {
        match dtype {
            Dtype::Bool => (value != 0.0).into(),
            Dtype::F16 => f16::from_f32(value as f32).into(),
            Dtype::BF16 => bf16::from_f32(value as f32).into(),
            Dtype::F32 => (value as f32).into(),
            Dtype::F64 => value.into(),
            Dtype::C64 => Complex32::new(value as f32, 0.0).into(),
            _ => {
                let (least, greatest) = dtype.integer_range().unwrap_or_default();
                Self::from_i128((value as i128).clamp(least, greatest), dtype)
            }
        }
    }

    /// `value` as `dtype`: wrapped to an integer, rounded to a float.
    pub fn from_i128(value: i128, dtype: Dtype) -> Self {
        match dtype {
            _ if dtype.is_integer() => Self::from_bytes(dtype, &value.to_le_bytes()[..dtype.size()]),
            Dtype::F64 => (value as f64).into(),
            _ => Self::from_f64((value as f32).into(), dtype),
        }
    }

    /// The least value of `dtype`; minus infinity where there is one.
    pub fn lowest(dtype: Dtype) -> Self {
        match dtype.integer_range() {
            Some((least, _)) => Self::from_i128(least, dtype),
            None => Self::from(Complex32::new(f32::NEG_INFINITY, f32::NEG_INFINITY)).cast(dtype),
        }
    }

    /// The greatest value of `dtype`; infinity where there is one.
    pub fn highest(dtype: Dtype) -> Self {
        match dtype.integer_range() {
            Some((_, greatest)) => Self::from_i128(greatest, dtype),
            None => Self::from(Complex32::new(f32::INFINITY, f32::INFINITY)).cast(dtype),
        }
    }

    /// Its dtype.
    #[inline]
    pub fn dtype(self) -> Dtype {
        self.dtype
    }

    /// Its little-endian bytes, zero-extended.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// Its value if it is an integer or a `bool`.
    #[inline]
    pub fn to_i128(self) -> Option<i128> {
        let unused = 64 - 8 * self.dtype.size();
        match self.dtype {
            dtype if dtype.is_inexact() => None,
            dtype if dtype.is_signed() => Some((((self.bits << unused) as i64) >> unused).into()),
            _ => Some(self.bits.into()),
        }
    }

    /// Its value, or the real part of it.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self.dtype {
            Dtype::F16 => f16::from_bits(self.bits as u16).into(),
            Dtype::BF16 => bf16::from_bits(self.bits as u16).into(),
            Dtype::F32 | Dtype::C64 => f32::from_bits(self.bits as u32).into(),
            Dtype::F64 => f64::from_bits(self.bits),
            _ => self.to_i128().unwrap_or_default() as f64,
        }
    }

    /// Its imaginary part, which is zero unless it is complex.
    pub fn imaginary(self) -> f64 {
        if self.dtype == Dtype::C64 { f32::from_bits((self.bits >> 32) as u32).into() } else { 0.0 }
    }

    /// Converts it as [`Expr::Cast`](crate::Expr::Cast) does.
    pub fn cast(self, dtype: Dtype) -> Self {
        match self.to_i128() {
            _ if dtype == self.dtype => self,
            Some(integer) => Self::from_i128(integer, dtype),
            None if dtype == Dtype::Bool => (self.to_f64() != 0.0 || self.imaginary() != 0.0).into(),
            None => Self::from_f64(self.to_f64(), dtype),
        }
    }

    /// Converts it to a Rust value.
    pub fn get<T: Element>(self) -> T {
        T::from_bytes(&self.cast(T::DTYPE).bits.to_le_bytes()[..T::DTYPE.size()])
    }
}
