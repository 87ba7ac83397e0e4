//! Loops for the functions of one element.

use unipool_ir::{Complex32, Dtype, UnaryOp};

use super::{Loop, elementwise, inlined, map};
use crate::math::number::{Number, with_float, with_integer, with_size};
use crate::math::{double, single, special};
use crate::memory::Address;

/// The loop for `op` on a dtype that is no 16-bit float.
pub(crate) fn unary(op: UnaryOp, dtype: Dtype) -> Loop {
    use UnaryOp::*;
    match op {
        Negative if dtype == Dtype::C64 => elementwise!(|x: Complex32| -x),
        Negative if dtype.is_float() => with_float!(dtype, T => elementwise!(|x: T| -x)),
        Negative => with_size!(dtype.size(), T => elementwise!(T::wrapping_neg)),
        Abs if dtype.is_float() => with_float!(dtype, T => elementwise!(T::abs)),
        Abs => with_integer!(dtype, T => elementwise!(|x: T| if x.less(0) { x.wrapping_neg() } else { x })),
        Sign if dtype.is_float() => with_float!(dtype, T => elementwise!(|x: T| {
            if x.is_nan() { x } else if x == 0.0 { 0.0 } else { T::copysign(1.0, x) }
        })),
        Sign => with_integer!(dtype, T => elementwise!(|x: T| if x.less(0) { !0 } else { T::from(x != 0) })),
        Not if dtype == Dtype::Bool => elementwise!(|x: u8| x ^ 1),
        Not => with_size!(dtype.size(), T => elementwise!(|x: T| !x)),
        Real => elementwise!(|x: Complex32| x.re),
        Imag => elementwise!(|x: Complex32| x.im),
        Floor => with_float!(dtype, T => elementwise!(T::floor)),
        Ceil => with_float!(dtype, T => elementwise!(T::ceil)),
        Round => with_float!(dtype, T => elementwise!(T::round_ties_even)),
        Trunc => with_float!(dtype, T => elementwise!(T::trunc)),
        Sqrt => with_float!(dtype, T => elementwise!(T::sqrt)),
        Rsqrt => with_float!(dtype, T => elementwise!(|x: T| 1.0 / x.sqrt())),
        _ if dtype == Dtype::F32 => transcendental_f32(op),
        _ => transcendental_f64(op),
    }
}

macro_rules! vector {
    ($function:path $(, $($fallback:tt)+)?) => {
        elementwise!(inlined!($function, x) $(, $($fallback)+)?)
    };
}

macro_rules! scalar {
    ($function:expr) => {
        // SAFETY: the contract of a loop.
        |out, a, _, _, n| unsafe { map(out.slice_mut(0, n), a.slice(0, n), $function) }
    };
}

fn transcendental_f32(op: UnaryOp) -> Loop {
    use UnaryOp::*;
    match op {
        Exp => vector!(single::exp),
        Expm1 => vector!(single::expm1),
        Log => vector!(single::log),
        Log2 => vector!(single::log2),
        Log10 => vector!(single::log10),
        Log1p => vector!(single::log1p),
        Sin => vector!(single::sin, where single::is_moderate_angle, else libm::sinf),
        Cos => vector!(single::cos, where single::is_moderate_angle, else libm::cosf),
        Tan => vector!(single::tan, where single::is_moderate_angle, else libm::tanf),
        Asin => vector!(single::asin),
        Acos => vector!(single::acos),
        Atan => vector!(single::atan),
        Sinh => vector!(single::sinh),
        Cosh => vector!(single::cosh),
        Tanh => vector!(single::tanh),
        Asinh => vector!(single::asinh),
        Acosh => vector!(single::acosh),
        Atanh => vector!(single::atanh),
        Erf => vector!(single::erf),
        ErfInv => vector!(single::erf_inv),
        Sigmoid => vector!(single::sigmoid),
        Erfc => scalar!(libm::erfcf),
        Lgamma => scalar!(|x: f32| libm::lgamma(x.into()) as f32),
        Digamma => scalar!(|x: f32| special::digamma(x.into()) as f32),
        I0 => scalar!(|x: f32| special::bessel_i::<0>(x.into()) as f32),
        I1 => scalar!(|x: f32| special::bessel_i::<1>(x.into()) as f32),
        _ => unreachable!("{op:?} is not transcendental"),
    }
}

fn transcendental_f64(op: UnaryOp) -> Loop {
    use UnaryOp::*;
    match op {
        Exp => vector!(double::exp),
        Log => vector!(double::log),
        Log1p => vector!(double::log1p),
        Sin => vector!(double::sin, where double::is_moderate_angle, else libm::sin),
        Cos => vector!(double::cos, where double::is_moderate_angle, else libm::cos),
        Tanh => vector!(double::tanh),
        Sigmoid => vector!(double::sigmoid),
        Expm1 => vector!(double::expm1),
        Log2 => vector!(double::log2),
        Log10 => scalar!(libm::log10),
        Tan => vector!(double::tan, where double::is_moderate_angle, else libm::tan),
        Asin => vector!(double::asin),
        Acos => vector!(double::acos),
        Atan => vector!(double::atan),
        Sinh => vector!(double::sinh),
        Cosh => vector!(double::cosh),
        Asinh => scalar!(libm::asinh),
        Acosh => scalar!(|x: f64| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        Atanh => vector!(double::atanh),
        Erf => vector!(double::erf),
        ErfInv => scalar!(double::erf_inv),
        Erfc => scalar!(libm::erfc),
        Lgamma => scalar!(libm::lgamma),
        Digamma => scalar!(special::digamma),
        I0 => scalar!(special::bessel_i::<0>),
        I1 => scalar!(special::bessel_i::<1>),
        _ => unreachable!("{op:?} is not transcendental"),
    }
}
