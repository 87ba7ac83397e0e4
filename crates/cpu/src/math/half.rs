//! Conversions between `f32` and the bits of the 16-bit floats, rounding to nearest, ties to even.

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn round_to_bf16(x: f32) -> f32 {
    let bits = x.to_bits();
    let rounded = if x.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    f32::from_bits(rounded & 0xffff_0000)
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    (round_to_bf16(x).to_bits() >> 16) as u16
}

/// The difference of the two exponent biases, in the exponent field of an `f32`.
const REBIAS: u32 = (127 - 15) << 23;
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let magnitude = u32::from(bits & 0x7fff);
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    let subnormal = magnitude as i32 as f32 * (LEAST_NORMAL / 1024.0);
    let sign = u32::from(bits & 0x8000) << 16;
    f32::from_bits(sign | if magnitude < 0x400 { subnormal.to_bits() } else { normal })
}

#[inline(always)]
pub fn to_f16(x: f32) -> u16 {
    let bits = x.abs().to_bits();
    let normal = (bits.wrapping_sub(REBIAS).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13).min(0x7c00);
    // Floats near one half are as far apart as subnormal `f16`, so the addition does the rounding.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let finite = if x.abs() < LEAST_NORMAL { subnormal } else { normal };
    (x.to_bits() >> 16 & 0x8000 | if x.is_nan() { 0x7e00 } else { finite }) as u16
}
