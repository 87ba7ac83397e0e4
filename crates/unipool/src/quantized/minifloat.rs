//! Floats of four and eight bits.

use unipool_ir::{Dtype, Result, ensure};

use crate::Array;
use crate::ops::{
    self, add, astype, bitwise_and, bitwise_or, divide, left_shift, maximum, minimum, multiply, right_shift,
    select, subtract, view,
};

/// A sign, an exponent and a mantissa, with subnormals and without infinities.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    bits: i32,
    mantissa: i32,
    /// The least positive value.
    unit: f64,
    pub(super) greatest: f64,
}

pub(super) const E2M1: Minifloat = Minifloat { bits: 4, mantissa: 1, unit: 0.5, greatest: 6.0 };
pub(super) const E4M3: Minifloat = Minifloat { bits: 8, mantissa: 3, unit: 1.0 / 512.0, greatest: 448.0 };

/// The biased exponent of each `float32`, which must not be negative.
pub(super) fn exponent_field(x: &Array) -> Result<Array> {
    right_shift(view(x, Dtype::I32)?, 23)
}

impl Minifloat {
    /// The `uint32` code of the nearest value, ties to even; too large a number saturates.
    pub(super) fn encode(self, x: &Array) -> Result<Array> {
        let x = astype(x, Dtype::F32)?;
        let units = divide(minimum(ops::abs(&x)?, self.greatest)?, self.unit)?;
        let doublings = maximum(subtract(exponent_field(&units)?, 127 + self.mantissa)?, 0)?;
        // A mantissa that rounds up to the next power of two carries into the exponent by itself.
        let rounded = astype(ops::round(divide(units, left_shift(1, &doublings)?)?)?, Dtype::I32)?;
        let sign_bit = 1 << (self.bits - 1);
        // As in MLX, minus zero keeps its sign in eight bits but not in four.
        let signed = if self.bits == 8 { view(&x, Dtype::I32)? } else { x.clone() };
        let magnitude =
            select(ops::isnan(&x)?, sign_bit - 1, add(left_shift(doublings, self.mantissa)?, rounded)?)?;
        astype(bitwise_or(magnitude, select(ops::less(signed, 0)?, sign_bit, 0)?)?, Dtype::U32)
    }

    /// The `float32` value of each code.
    pub(super) fn decode(self, codes: &Array) -> Result<Array> {
        let (codes, sign_bit) = (astype(codes, Dtype::I32)?, 1 << (self.bits - 1));
        let magnitude = bitwise_and(&codes, sign_bit - 1)?;
        let doublings = maximum(subtract(right_shift(&magnitude, self.mantissa)?, 1)?, 0)?;
        let units = left_shift(subtract(magnitude, left_shift(&doublings, self.mantissa)?)?, doublings)?;
        let value = multiply(units, self.unit)?;
        // The one code beyond the greatest value, where there is one, is NaN.
        let value = select(ops::greater(&value, self.greatest)?, f64::NAN, &value)?;
        select(bitwise_and(codes, sign_bit)?, ops::negative(&value)?, &value)
    }
}

/// The bytes of `x` as 8-bit floats, E4M3. Magnitudes above 448 saturate.
pub fn to_fp8(x: &Array) -> Result<Array> {
    ensure!(x.dtype().is_float(), "[to_fp8] Arrays of {} are not supported.", x.dtype());
    astype(E4M3.encode(x)?, Dtype::U8)
}

/// The values of the bytes that [`to_fp8`] gives.
pub fn from_fp8(bytes: &Array, dtype: Dtype) -> Result<Array> {
    ensure!(
        bytes.dtype() == Dtype::U8 && dtype.is_float(),
        "[from_fp8] It makes floats of uint8, not {dtype} of {}.",
        bytes.dtype()
    );
    astype(E4M3.decode(bytes)?, dtype)
}
