//! Element types and their promotion.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex32;
use serde::{Deserialize, Serialize};

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dtype {
    /// One byte. Zero is false; kernels write 1 for true and read any other byte as true.
    Bool,
    /// Unsigned 8-bit integer.
    U8,
    /// Unsigned 16-bit integer.
    U16,
    /// Unsigned 32-bit integer.
    U32,
    /// Unsigned 64-bit integer.
    U64,
    /// Signed 8-bit integer.
    I8,
    /// Signed 16-bit integer.
    I16,
    /// Signed 32-bit integer.
    I32,
    /// Signed 64-bit integer.
    I64,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// The upper half of an `f32`.
    BF16,
    /// Two `f32`: the real part, then the imaginary.
    C64,
}

/// A family of dtypes, as in NumPy's hierarchy of scalar types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Category {
    /// `complex64`.
    ComplexFloating,
    /// Real floating-point types.
    Floating,
    /// Real and complex floating-point types.
    Inexact,
    /// Signed integers.
    SignedInteger,
    /// Unsigned integers.
    UnsignedInteger,
    /// All integers.
    Integer,
    /// Everything but `bool`.
    Number,
    /// Everything.
    Generic,
}

impl Category {
    /// Whether every dtype of this category is also in `other`.
    pub fn is_within(self, other: Category) -> bool {
        Dtype::ALL.iter().all(|dtype| !dtype.is(self) || dtype.is(other))
    }
}

impl Dtype {
    /// Every dtype, in the order of the variants.
    pub const ALL: [Dtype; 14] = {
        use Dtype::*;
        [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, F32, F64, BF16, C64]
    };

    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        use Dtype::*;
        match self {
            Bool | U8 | I8 => 1,
            U16 | I16 | F16 | BF16 => 2,
            U32 | I32 | F32 => 4,
            U64 | I64 | F64 | C64 => 8,
        }
    }

    /// NumPy's name for it, such as `float32`.
    pub const fn name(self) -> &'static str {
        use Dtype::*;
        match self {
            Bool => "bool",
            U8 => "uint8",
            U16 => "uint16",
            U32 => "uint32",
            U64 => "uint64",
            I8 => "int8",
            I16 => "int16",
            I32 => "int32",
            I64 => "int64",
            F16 => "float16",
            F32 => "float32",
            F64 => "float64",
            BF16 => "bfloat16",
            C64 => "complex64",
        }
    }

    /// Whether it is a signed integer.
    #[inline]
    pub const fn is_signed(self) -> bool {
        matches!(self, Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64)
    }

    /// Whether it is an unsigned integer.
    #[inline]
    pub const fn is_unsigned(self) -> bool {
        matches!(self, Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64)
    }

    /// Whether it is an integer; `bool` is not.
    #[inline]
    pub const fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    /// Whether it is a real floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64)
    }

    /// Whether it is one of the two 16-bit floats.
    #[inline]
    pub const fn is_half(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::BF16)
    }

    /// Whether it is a real or complex floating-point type.
    #[inline]
    pub const fn is_inexact(self) -> bool {
        self.is_float() || matches!(self, Dtype::C64)
    }

    /// Whether it belongs to `category`.
    pub fn is(self, category: Category) -> bool {
        match category {
            Category::ComplexFloating => self == Dtype::C64,
            Category::Floating => self.is_float(),
            Category::Inexact => self.is_inexact(),
            Category::SignedInteger => self.is_signed(),
            Category::UnsignedInteger => self.is_unsigned(),
            Category::Integer => self.is_integer(),
            Category::Number => self != Dtype::Bool,
            Category::Generic => true,
        }
    }

    /// The dtype of a binary operation on the two.
    #[inline]
    pub fn promote(self, other: Dtype) -> Dtype {
        if self == other { self } else { self.promote_unlike(other) }
    }

    fn promote_unlike(self, other: Dtype) -> Dtype {
        use Dtype::*;
        let wider = if self.size() >= other.size() { self } else { other };
        match (self, other) {
            (Bool, dtype) | (dtype, Bool) => dtype,
            (C64, _) | (_, C64) => C64,
            (F16, BF16) | (BF16, F16) => F32,
            (a, b) if a.is_float() != b.is_float() => [b, a][usize::from(a.is_float())],
            (a, b) if a.is_unsigned() == b.is_unsigned() => wider,
            (U64, _) | (_, U64) => F32,
            (U32, signed) | (signed, U32) => signed.promote(I64),
            (U16, signed) | (signed, U16) => signed.promote(I32),
            (U8, signed) | (signed, _) => signed.promote(I16),
        }
    }

    /// Itself if inexact, else `float32`: the dtype of `sqrt`, `exp` and the like.
    #[inline]
    pub fn inexact(self) -> Dtype {
        if self.is_inexact() { self } else { Dtype::F32 }
    }

    /// The dtype that arithmetic on it is carried out in: `float32` for the 16-bit floats.
    #[inline]
    pub fn widened(self) -> Dtype {
        if self.is_half() { Dtype::F32 } else { self }
    }

    /// The least and greatest value of an integer type or `bool`.
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let bits = 8 * self.size();
        match self {
            Dtype::Bool => Some((0, 1)),
            _ if self.is_unsigned() => Some((0, (1 << bits) - 1)),
            _ if self.is_signed() => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            _ => None,
        }
    }

    /// The greatest finite value, the step above one and the least normal value of an inexact type.
    pub fn float_limits(self) -> Option<(f64, f64, f64)> {
        Some(match self {
            Dtype::F16 => (f16::MAX.into(), f16::EPSILON.into(), f16::MIN_POSITIVE.into()),
            Dtype::BF16 => (bf16::MAX.into(), bf16::EPSILON.into(), bf16::MIN_POSITIVE.into()),
            Dtype::F32 | Dtype::C64 => (f32::MAX.into(), f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            Dtype::F64 => (f64::MAX, f64::EPSILON, f64::MIN_POSITIVE),
            _ => return None,
        })
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that arrays can hold.
pub trait Element: bytemuck::NoUninit + Send + Sync + sealed::Sealed {
    /// The matching dtype.
    const DTYPE: Dtype;

    /// Reads one element from exactly `DTYPE.size()` bytes.
    #[doc(hidden)]
    fn from_bytes(bytes: &[u8]) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;

            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(f16 => F16, f32 => F32, f64 => F64, bf16 => BF16, Complex32 => C64);

impl sealed::Sealed for bool {}
impl Element for bool {
    const DTYPE: Dtype = Dtype::Bool;

    #[inline]
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}
