//! Arithmetic as the IR defines it, and macros that turn a dtype into a Rust type.

use num_complex::{Complex32, Complex64};

/// A type that arithmetic is done in. `bool` is a `u8`; the 16-bit floats are widened first.
pub(crate) trait Number: bytemuck::Pod + PartialEq + Send + Sync {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn less(self, other: Self) -> bool;
    fn has_nan(self) -> bool;

    #[inline(always)]
    fn at_most(self, other: Self) -> bool {
        self.less(other) | (self == other)
    }

    #[inline(always)]
    fn greater_of(self, other: Self) -> Self {
        if (other.less(self) & !other.has_nan()) | self.has_nan() { self } else { other }
    }

    #[inline(always)]
    fn lesser_of(self, other: Self) -> Self {
        if (self.less(other) & !other.has_nan()) | self.has_nan() { self } else { other }
    }
}

macro_rules! number {
    ($($type:ty),*: |$a:ident, $b:ident| $plus:expr, $minus:expr, $times:expr, $less:expr, $nan:expr) => {$(
        #[allow(unused_variables, reason = "integers have no NaN to test for")]
        impl Number for $type {
            #[inline(always)]
            fn plus(self, $b: Self) -> Self { let $a = self; $plus }
            #[inline(always)]
            fn minus(self, $b: Self) -> Self { let $a = self; $minus }
            #[inline(always)]
            fn times(self, $b: Self) -> Self { let $a = self; $times }
            #[inline(always)]
            fn less(self, $b: Self) -> bool { let $a = self; $less }
            #[inline(always)]
            fn has_nan(self) -> bool { let $a = self; $nan }
        }
    )*};
}

number!(u8, u16, u32, u64, i8, i16, i32, i64:
    |a, b| a.wrapping_add(b), a.wrapping_sub(b), a.wrapping_mul(b), a < b, false);
number!(f32, f64: |a, b| a + b, a - b, a * b, a < b, a.is_nan());
number!(Complex32, Complex64:
    |a, b| a + b, a - b, a * b, (a.re < b.re) | ((a.re == b.re) & (a.im < b.im)), a.re.is_nan() | a.im.is_nan());

/// Evaluates an expression with `$T` naming the type that a table gives for a value.
macro_rules! with_type {
    ($value:expr, { $($pattern:pat => $type:ty),* $(,)? }, $T:ident => $body:expr) => {
        match $value {
            $($pattern => {
                type $T = $type;
                $body
            })*
            #[allow(unreachable_patterns, reason = "some tables are complete")]
            other => unreachable!("shape inference admits no {other:?} here"),
        }
    };
}

/// `$T` is the unsigned integer of `$size` bytes.
macro_rules! with_size {
    ($size:expr, $T:ident => $body:expr) => {
        $crate::math::number::with_type!($size, { 1 => u8, 2 => u16, 4 => u32, 8 => u64 }, $T => $body)
    };
}

/// `$T` is the type of an integer dtype, or `u8` for `bool`.
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {{
        use unipool_ir::Dtype as D;
        $crate::math::number::with_type!($dtype, {
            D::Bool | D::U8 => u8, D::U16 => u16, D::U32 => u32, D::U64 => u64,
            D::I8 => i8, D::I16 => i16, D::I32 => i32, D::I64 => i64,
        }, $T => $body)
    }};
}

/// `$T` is `f32` or `f64`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {{
        use unipool_ir::Dtype as D;
        $crate::math::number::with_type!($dtype, { D::F32 => f32, D::F64 => f64 }, $T => $body)
    }};
}

/// `$T` is the [`Number`] of a dtype that is no 16-bit float.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {{
        use unipool_ir::Dtype as D;
        $crate::math::number::with_type!($dtype, {
            D::Bool | D::U8 => u8, D::U16 => u16, D::U32 => u32, D::U64 => u64,
            D::I8 => i8, D::I16 => i16, D::I32 => i32, D::I64 => i64,
            D::F32 => f32, D::F64 => f64, D::C64 => unipool_ir::Complex32,
        }, $T => $body)
    }};
}

/// As [`with_number`], for sums, products and equality, where an integer's sign makes no difference.
macro_rules! with_ring {
    ($dtype:expr, $T:ident => $body:expr) => {{
        use unipool_ir::Dtype as D;
        $crate::math::number::with_type!($dtype, {
            D::Bool | D::U8 | D::I8 => u8, D::U16 | D::I16 => u16,
            D::U32 | D::I32 => u32, D::U64 | D::I64 => u64,
            D::F32 => f32, D::F64 => f64, D::C64 => unipool_ir::Complex32,
        }, $T => $body)
    }};
}

pub(crate) use {with_float, with_integer, with_number, with_ring, with_size, with_type};
