//! Signed integers that order as the elements do: NaN last, and the two zeros equal.

use bytemuck::Pod;

use super::quick::Key;

/// The bits of an element.
pub(super) trait Sortable: Pod + Eq + Send + Sync {
    type Key: Key;
    fn key(self, order: Order) -> Self::Key;
    /// An element with that key; it has the same bits unless they were those of -0 or an odd NaN.
    fn from_key(key: Self::Key, order: Order) -> Self;
}

/// How bits are to be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Bool,
    Unsigned,
    Signed,
    /// With the bits of infinity.
    Float(u64),
    Complex,
}

impl Order {
    pub fn of(dtype: unipool_ir::Dtype) -> Self {
        match dtype {
            unipool_ir::Dtype::Bool => Self::Bool,
            unipool_ir::Dtype::C64 => Self::Complex,
            _ if dtype.is_float() => Self::Float(unipool_ir::Scalar::highest(dtype).bits()),
            _ if dtype.is_signed() => Self::Signed,
            _ => Self::Unsigned,
        }
    }
}

const SINGLE: Order = Order::Float(f32::INFINITY.to_bits() as u64);

/// The bits of the usual NaN: those of infinity and the one below them.
#[inline(always)]
fn quiet_nan(infinity: u64) -> u64 {
    infinity | infinity >> 1
}

#[inline(always)]
fn complex_key(bits: u64) -> i64 {
    let (re, im) = ((bits as u32).key(SINGLE), ((bits >> 32) as u32).key(SINGLE));
    // As in NumPy, a NaN imaginary part comes after all numbers but before a NaN real part.
    let (re, im) = if im > f32::INFINITY.to_bits() as i32 && re < im { (im - 1, re) } else { (re, im) };
    (i64::from(re) << 32) + i64::from(im.cast_unsigned() ^ 1 << 31)
}

macro_rules! sortable {
    ($($bits:ty, $signed:ty => $key:ty);*) => {$(
        impl Sortable for $bits {
            type Key = $key;

            #[inline(always)]
            fn key(self, order: Order) -> $key {
                let sign = <$signed>::MIN as $bits;
                match order {
                    Order::Bool => <$key>::from(self != 0),
                    Order::Unsigned => (self ^ sign) as $signed as $key,
                    Order::Complex if <$bits>::BITS == 64 => complex_key(self as u64) as $key,
                    Order::Signed | Order::Complex => self as $signed as $key,
                    Order::Float(infinity) => {
                        let magnitude = (self & !sign) as $key;
                        let signed = if self & sign == 0 { magnitude } else { -magnitude };
                        if magnitude > infinity as $key { quiet_nan(infinity) as $key } else { signed }
                    }
                }
            }

            #[inline(always)]
            fn from_key(key: $key, order: Order) -> Self {
                let sign = <$signed>::MIN as $bits;
                match order {
                    Order::Unsigned => key as $bits ^ sign,
                    Order::Float(_) if key < 0 => key.wrapping_neg() as $bits | sign,
                    _ => key as $bits,
                }
            }
        }
    )*};
}

sortable!(u8, i8 => i32; u16, i16 => i32; u32, i32 => i32; u64, i64 => i64);
