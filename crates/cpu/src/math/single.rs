//! Functions of `f32`, good to a few units in the last place. The polynomials are minimax fits.

use std::f32::consts::{FRAC_PI_2, LN_2, LOG2_E, PI};

use super::{double, polynomial};

/// Adding it to a small number leaves the nearest integer in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;
/// `ln 2 - LN_2`.
pub const LN_2_REST: f32 = -1.904_654_2e-9;
/// The coefficients of `(exp(r) - 1 - r) / r²`, for `|r|` up to `ln 2 / 2`.
pub const EXP_TAIL: [f32; 5] = [0.499_999_97, 0.166_665_46, 0.041_667_435, 0.008_366_259, 0.001_387_064_6];

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// Unlike `f32::min`, keeps a NaN `x`.
#[inline(always)]
fn cap(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

/// `n` and `p` such that `exp(x) = 2^n (1 + p)`, for `|x|` below a few hundred.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    let tail = polynomial!(r; EXP_TAIL[0], EXP_TAIL[1], EXP_TAIL[2], EXP_TAIL[3], EXP_TAIL[4]);
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, (r * r).mul_add(tail, r))
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Underflow is slow on x86 and masked scores are common, so they are scaled by an exact zero.
    let vanishes = x < -104.0;
    let (n, p) = split_exp(cap(x, 89.0));
    let first = power_of_two(n >> 1);
    let scaled = if vanishes { 0.0 } else { p.mul_add(first, first) };
    scaled * power_of_two(if vanishes { 0 } else { n.wrapping_sub(n >> 1) })
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let (n, p) = split_exp(cap(if x < -18.0 { -18.0 } else { x }, 89.0));
    let half = power_of_two(n.wrapping_sub(1));
    if x.abs() < 1e-8 { x } else { 2.0 * half.mul_add(p, half - 0.5) }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (n, p) = split_exp(2.0 * cap(x.abs(), 10.0));
    let scale = power_of_two(n);
    let grown = scale.mul_add(p, scale - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

/// `exp(x) / 2` for `x >= 0`, finite as long as that is.
#[inline(always)]
fn half_exp(x: f32) -> f32 {
    let (n, p) = split_exp(cap(x, 90.0));
    let scale = power_of_two(n.wrapping_sub(3));
    4.0 * scale.mul_add(p, scale)
}

#[inline(always)]
pub fn sinh(x: f32) -> f32 {
    let grown = expm1(x.abs());
    (if x.abs() > 16.0 { half_exp(x.abs()) } else { 0.5 * (grown + grown / (grown + 1.0)) }).copysign(x)
}

#[inline(always)]
pub fn cosh(x: f32) -> f32 {
    let half = half_exp(x.abs());
    half + 0.25 / half
}

/// `n` and `l` such that `ln x = n ln 2 + l`; `l` alone carries the infinite and undefined cases.
#[inline(always)]
fn split_log(x: f32) -> (f32, f32) {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = (if subnormal { x * 8_388_608.0 } else { x }).to_bits();
    let n = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let f = f32::from_bits(bits.wrapping_sub((n as u32) << 23)) - 1.0;
    let tail = polynomial!(f; -0.499_999_88, 0.333_333_25, -0.250_016, 0.200_019_99, -0.166_087_57,
        0.141_812_65, -0.132_448_39, 0.129_081_73, -0.076_219_074);
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    let ordinary = (x > 0.0) & (x < f32::INFINITY);
    ((if subnormal { n - 23 } else { n }) as f32, if ordinary { (f * f).mul_add(tail, f) } else { special })
}

#[inline(always)]
pub fn log(x: f32) -> f32 {
    let (n, l) = split_log(x);
    n.mul_add(LN_2, n.mul_add(LN_2_REST, l))
}

#[inline(always)]
pub fn log2(x: f32) -> f32 {
    let (n, l) = split_log(x);
    l.mul_add(LOG2_E, n)
}

#[inline(always)]
pub fn log10(x: f32) -> f32 {
    use std::f64::consts::{LOG10_2, LOG10_E};
    let (n, l) = split_log(x);
    f64::from(n).mul_add(LOG10_2, f64::from(l) * LOG10_E) as f32
}

#[inline(always)]
pub fn log1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    let lost = if (sum > 0.0) & (sum < 1e9) { (x - (sum - 1.0)) / sum } else { 0.0 };
    (log(sum) + lost).copysign(x)
}

#[inline(always)]
pub fn log_add_exp(a: f32, b: f32) -> f32 {
    let gap = if a == b { 0.0 } else { (a - b).abs() };
    (if a > b { a } else { b }) + log1p(exp(-gap))
}

#[inline(always)]
pub fn asinh(x: f32) -> f32 {
    let (a, huge) = (x.abs(), x.abs() > 1e9);
    let less_one = if huge { a } else { a + a * a / (1.0 + a.mul_add(a, 1.0).sqrt()) };
    (log1p(less_one) + if huge { LN_2 } else { 0.0 }).copysign(x)
}

#[inline(always)]
pub fn acosh(x: f32) -> f32 {
    let (t, huge) = (x - 1.0, x > 1e9);
    let less_one = if huge { x } else { t + t.mul_add(t, 2.0 * t).sqrt() };
    if x < 1.0 { f32::NAN } else { log1p(less_one) + if huge { LN_2 } else { 0.0 } }
}

#[inline(always)]
pub fn atanh(x: f32) -> f32 {
    (0.5 * log1p(2.0 * x.abs() / (1.0 - x.abs()))).copysign(x)
}

/// Whether [`sin`], [`cos`] and [`tan`] can reduce this argument.
#[inline(always)]
pub fn is_moderate_angle(x: f32) -> bool {
    x.abs() < 1e9
}

/// The number of right angles in `x`, and the sine and cosine of the rest.
#[inline(always)]
fn split_angle(x: f32) -> (u32, f32, f32) {
    let (quarters, rest) = double::reduce_angle(x.into());
    let r = rest as f32;
    let z = r * r;
    let sine = r * polynomial!(z; 1.0, -0.166_666_55, 0.008_332_191, -0.000_195_186_19);
    (quarters as u32, sine, polynomial!(z; 1.0, -0.5, 0.041_666_646, -0.001_388_730_1, 2.443_066e-5))
}

#[inline(always)]
fn turned(quarters: u32, sine: f32, cosine: f32) -> f32 {
    f32::from_bits((if quarters & 1 == 0 { sine } else { cosine }).to_bits() ^ (quarters & 2) << 30)
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    let (quarters, sine, cosine) = split_angle(x);
    turned(quarters, sine, cosine)
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    let (quarters, sine, cosine) = split_angle(x);
    turned(quarters.wrapping_add(1), sine, cosine)
}

#[inline(always)]
pub fn tan(x: f32) -> f32 {
    let (quarters, sine, cosine) = split_angle(x);
    turned(quarters, sine, cosine) / turned(quarters.wrapping_add(1), sine, cosine)
}

#[inline(always)]
pub fn atan2(y: f32, x: f32) -> f32 {
    let (rise, run) = (y.abs(), x.abs());
    let steep = rise > run;
    let ratio = (if steep { run } else { rise }) / if steep { rise } else { run };
    let t = if rise == run { f32::from(rise != 0.0) } else { ratio };
    let z = t * t;
    let tail = polynomial!(z; -0.333_331_67, 0.199_941_47, -0.142_142_85, 0.106_792_23, -0.075_811_54,
        0.043_560_09, -0.016_585_084, 0.002_975_537);
    let flat = (t * z).mul_add(tail, t);
    let acute = if steep { FRAC_PI_2 - flat } else { flat };
    (if x.is_sign_negative() { PI - acute } else { acute }).copysign(y)
}

#[inline(always)]
pub fn atan(x: f32) -> f32 {
    atan2(x, 1.0)
}

#[inline(always)]
pub fn asin(x: f32) -> f32 {
    atan2(x, x.mul_add(-x, 1.0).sqrt())
}

#[inline(always)]
pub fn acos(x: f32) -> f32 {
    atan2(x.mul_add(-x, 1.0).sqrt(), x)
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let (z, t) = (x * x, cap(x.abs(), 4.0) - 1.0);
    let near = polynomial!(z; 0.128_379_17, -0.376_126_3, 0.112_836_18, -0.026_855_126, 0.005_190_734,
        -0.000_803_076_14, 7.920_368e-5);
    let log_of_rest = polynomial!(t; -1.849_605_6, -2.638_963, -0.843_168_7, -0.041_279_294, 0.009_484_529_5,
        -0.001_506_127_5, 9.696_987_4e-5);
    let (n, p) = split_exp(log_of_rest);
    let far = (1.0 + p).mul_add(-power_of_two(n), 1.0);
    if z < 1.0 { x.mul_add(near, x) } else { far.copysign(x) }
}

#[inline(always)]
pub fn erf_inv(x: f32) -> f32 {
    let w = -log(x.mul_add(-x, 1.0));
    let (c, t) = (w - 2.5, w.sqrt() - 3.0);
    let centre = polynomial!(c; 1.501_409_4, 0.246_640_28, -0.004_177_666, -0.001_252_755_2, 0.000_218_574_96,
        -4.943_930_4e-6, -3.523_047_3e-6, 4.600_733_5e-7, 2.813_860_8e-8, -8.246_957e-9);
    let tail = polynomial!(t; 2.832_976_8, 1.001_674_2, 0.009_440_655, -0.007_622_589, 0.005_731_652_5,
        -0.003_674_052, 0.001_361_810_8, 0.000_101_859_38, -0.000_206_774_54);
    x * if w < 5.0 { centre } else { tail.abs() }
}

/// Whether [`pow`] can take these.
#[inline(always)]
pub fn is_ordinary_power(base: f32, exponent: f32) -> bool {
    base.is_finite() & exponent.is_finite()
}

#[inline(always)]
pub fn pow(base: f32, exponent: f32) -> f32 {
    let logarithm = if exponent == 0.0 { 0.0 } else { double::log(base.abs().into()) };
    let magnitude = double::exp(f64::from(exponent) * logarithm) as f32;
    let whole = exponent.trunc() == exponent;
    let odd = whole & ((0.5 * exponent).trunc() != 0.5 * exponent);
    let signed = if odd { magnitude.copysign(base) } else { magnitude };
    if (base < 0.0) & !whole { f32::NAN } else { signed }
}

/// Whether the quotient is small enough for [`remainder`] to be exact.
#[inline(always)]
pub fn is_moderate_quotient(a: f32, b: f32) -> bool {
    (a.abs() < b.abs() * 1e8) & b.is_finite()
}

#[inline(always)]
pub fn remainder(a: f32, b: f32) -> f32 {
    let (wide_a, wide_b) = (f64::from(a), f64::from(b));
    ((wide_a / wide_b).floor().mul_add(-wide_b, wide_a) as f32).copysign(b)
}
