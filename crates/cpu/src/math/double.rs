//! Functions of `f64`, from Taylor series and Chebyshev fits. The others come from `libm`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, LOG2_E};

use super::{polynomial, single};

/// Adding it to a small number leaves the nearest integer in the low bits of the sum.
const ROUNDER: f64 = 6_755_399_441_055_744.0;
/// `ln 2 - LN_2`.
const LN_2_REST: f64 = 2.319_046_813_846_299_6e-17;
/// `π / 2 - FRAC_PI_2`, in two parts.
const FRAC_PI_2_REST: [f64; 2] = [6.123_233_995_736_766e-17, -1.497_384_904_859_169_8e-33];

/// `1 / n!`.
const TAYLOR: [f64; 18] = {
    let (mut terms, mut factorial, mut n) = ([1.0; 18], 1.0, 1);
    while n < terms.len() {
        factorial *= n as f64;
        terms[n] = 1.0 / factorial;
        n += 1;
    }
    terms
};

/// `2^n` for the integer `n` in the low bits of `shifted`.
#[inline(always)]
fn power_of_two(shifted: f64) -> f64 {
    f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)
}

/// `n` and `p` such that `exp(x) = 2^n (1 + p)`.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    let n = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    let t = TAYLOR;
    let tail = polynomial!(r; t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9], t[10], t[11], t[12], t[13]);
    (n, (r * r).mul_add(tail, r))
}

#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let vanishes = x < -746.0;
    let (n, p) = split_exp(if vanishes {
        0.0
    } else if x > 710.0 {
        710.0
    } else {
        x
    });
    let half = n.mul_add(0.5, ROUNDER);
    let (first, second) = (power_of_two(half), power_of_two(n - (half - ROUNDER) + ROUNDER));
    if vanishes { 0.0 } else { p.mul_add(first, first) * second }
}

#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let (n, p) = split_exp(if x.abs() > 20.0 { 40.0 } else { 2.0 * x.abs() });
    let scale = power_of_two(n + ROUNDER);
    let grown = scale.mul_add(p, scale - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

/// `n` and `l` such that `ln x = n ln 2 + l`; `l` alone carries the infinite and undefined cases.
#[inline(always)]
fn split_log(x: f64) -> (f64, f64) {
    let subnormal = x < f64::MIN_POSITIVE;
    let bits = (if subnormal { x * (1u64 << 52) as f64 } else { x }).to_bits();
    let biased = bits.wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
    let n = f64::from_bits(ROUNDER.to_bits() + biased) - (ROUNDER + if subnormal { 1075.0 } else { 1023.0 });
    let f = f64::from_bits(bits.wrapping_sub(biased.wrapping_sub(1023) << 52)) - 1.0;
    // ln(1 + f) = 2 atanh(s) = 2s + s·tail, and 2s = f - s·f.
    let s = f / (2.0 + f);
    let z = s * s;
    let tail = z * polynomial!(z; 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0,
        2.0 / 15.0, 2.0 / 17.0, 2.0 / 19.0, 2.0 / 21.0);
    let special = if x == 0.0 {
        f64::NEG_INFINITY
    } else if x < 0.0 {
        f64::NAN
    } else {
        x
    };
    (n, if (x > 0.0) & (x < f64::INFINITY) { s.mul_add(tail - f, f) } else { special })
}

#[inline(always)]
pub fn log(x: f64) -> f64 {
    let (n, l) = split_log(x);
    n.mul_add(LN_2, n.mul_add(LN_2_REST, l))
}

#[inline(always)]
pub fn log2(x: f64) -> f64 {
    let (n, l) = split_log(x);
    l.mul_add(LOG2_E, n)
}

#[inline(always)]
pub fn log1p(x: f64) -> f64 {
    let sum = 1.0 + x;
    let lost = if (sum > 0.0) & (sum < 1e18) { (x - (sum - 1.0)) / sum } else { 0.0 };
    (log(sum) + lost).copysign(x)
}

#[inline(always)]
pub fn log_add_exp(a: f64, b: f64) -> f64 {
    let gap = if a == b { 0.0 } else { (a - b).abs() };
    (if a > b { a } else { b }) + log1p(exp(-gap))
}

/// Whether [`sin`] and [`cos`] can reduce this argument.
#[inline(always)]
pub fn is_moderate_angle(x: f64) -> bool {
    x.abs() < 1e9
}

/// The nearest number of right angles in `x`, in the low bits, and what is left over.
#[inline(always)]
pub fn reduce_angle(x: f64) -> (u64, f64) {
    let shifted = x.mul_add(FRAC_2_PI, ROUNDER);
    let n = shifted - ROUNDER;
    (shifted.to_bits(), n.mul_add(-FRAC_PI_2_REST[0], n.mul_add(-FRAC_PI_2, x)))
}

/// The sine of `x` plus some right angles.
#[inline(always)]
fn turned_sine(x: f64, turns: u64) -> f64 {
    let (quarters, r) = reduce_angle(x);
    let r = (ROUNDER - f64::from_bits(quarters)).mul_add(FRAC_PI_2_REST[1], r);
    let (quarters, z, t) = (quarters.wrapping_add(turns), -r * r, TAYLOR);
    let sine = r * polynomial!(z; t[1], t[3], t[5], t[7], t[9], t[11], t[13], t[15], t[17]);
    let cosine = polynomial!(z; t[0], t[2], t[4], t[6], t[8], t[10], t[12], t[14], t[16]);
    f64::from_bits((if quarters & 1 == 0 { sine } else { cosine }).to_bits() ^ (quarters & 2) << 62)
}

#[inline(always)]
pub fn sin(x: f64) -> f64 {
    turned_sine(x, 0)
}

#[inline(always)]
pub fn cos(x: f64) -> f64 {
    turned_sine(x, 1)
}

/// Has the sign of the divisor.
pub fn remainder(a: f64, b: f64) -> f64 {
    let rest = a % b;
    (if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }).copysign(b)
}

/// Polishes a first guess by Halley's method.
pub fn erf_inv(x: f64) -> f64 {
    let (a, rest) = (x.abs(), 1.0 - x.abs());
    if a < 1e-9 || rest <= 0.0 {
        return if rest < 0.0 {
            f64::NAN
        } else if rest == 0.0 {
            x * f64::INFINITY
        } else {
            x / FRAC_2_SQRT_PI
        };
    }
    let asymptote = |w: f64| (w - 0.5 * log(std::f64::consts::PI * w)).sqrt();
    let mut y = if rest > 1e-5 { single::erf_inv(a as f32).into() } else { asymptote(-log(rest)) };
    for _ in 0..3 {
        let excess = if a < 0.5 { libm::erf(y) - a } else { rest - libm::erfc(y) };
        let step = excess / (FRAC_2_SQRT_PI * exp(-y * y));
        y -= step / y.mul_add(step, 1.0);
    }
    y.copysign(x)
}

#[inline(always)]
pub fn expm1(x: f64) -> f64 {
    let (n, p) = split_exp(x.clamp(-40.0, 710.0));
    let half = power_of_two(n + (ROUNDER - 1.0));
    if x.abs() < 1e-17 { x } else { 2.0 * half.mul_add(p, half - 0.5) }
}

/// `exp(x) / 2` for `x >= 0`, finite as long as that is.
#[inline(always)]
fn half_exp(x: f64) -> f64 {
    let (n, p) = split_exp(if x > 711.0 { 711.0 } else { x });
    let scale = power_of_two(n + (ROUNDER - 3.0));
    4.0 * scale.mul_add(p, scale)
}

#[inline(always)]
pub fn sinh(x: f64) -> f64 {
    let grown = expm1(x.abs());
    (if x.abs() > 40.0 { half_exp(x.abs()) } else { 0.5 * (grown + grown / (grown + 1.0)) }).copysign(x)
}

#[inline(always)]
pub fn cosh(x: f64) -> f64 {
    let half = half_exp(x.abs());
    half + 0.25 / half
}

#[inline(always)]
pub fn atanh(x: f64) -> f64 {
    (0.5 * log1p(2.0 * x.abs() / (1.0 - x.abs()))).copysign(x)
}

#[inline(always)]
pub fn tan(x: f64) -> f64 {
    sin(x) / cos(x)
}

#[inline(always)]
pub fn atan2(y: f64, x: f64) -> f64 {
    let (rise, run) = (y.abs(), x.abs());
    let steep = rise > run;
    let ratio = (if steep { run } else { rise }) / if steep { rise } else { run };
    let ratio = if rise == run { f64::from(u8::from(rise != 0.0)) } else { ratio };
    // Beyond tan(π / 8), the angle is measured from the diagonal.
    let wide = ratio > std::f64::consts::SQRT_2 - 1.0;
    let t = if wide { (ratio - 1.0) / (ratio + 1.0) } else { ratio };
    let z = t * t;
    let tail = polynomial!(z; -0.333_333_333_333_333_3, 0.199_999_999_999_955_13, -0.142_857_142_846_651_8,
        0.111_111_110_151_467_14, -0.090_909_045_736_690_6, 0.076_921_830_873_420_26, -0.066_645_099_898_180_45,
        0.058_581_362_519_061_46, -0.050_853_834_888_428_28, 0.039_229_744_536_612_15, -0.019_174_543_572_021_238);
    let small = (t * z).mul_add(tail, t);
    let flat = if wide { FRAC_PI_2 / 2.0 + (small + FRAC_PI_2_REST[0] / 2.0) } else { small };
    let acute = if steep { FRAC_PI_2 - flat } else { flat };
    (if x.is_sign_negative() { 2.0 * FRAC_PI_2 - acute } else { acute }).copysign(y)
}

#[inline(always)]
pub fn atan(x: f64) -> f64 {
    atan2(x, 1.0)
}

#[inline(always)]
pub fn asin(x: f64) -> f64 {
    atan2(x, x.mul_add(-x, 1.0).sqrt())
}

#[inline(always)]
pub fn acos(x: f64) -> f64 {
    atan2(x.mul_add(-x, 1.0).sqrt(), x)
}

#[inline(always)]
pub fn erf(x: f64) -> f64 {
    let a = if x.abs() > 6.0 { 6.0 } else { x.abs() };
    let (z, t) = (a * a, (a - 3.0) / (a + 3.0));
    let near = polynomial!(z; 0.128_379_167_095_512_56, -0.376_126_389_031_835_43, 0.112_837_916_709_450_06,
        -0.026_866_170_643_237_77, 0.005_223_977_607_116_422_5, -0.000_854_832_597_538_969_2, 0.000_120_552_949_048_397_07,
        -1.492_473_690_741_966e-5, 1.644_742_470_331_736_2e-6, -1.620_848_380_187_170_5e-7, 1.372_006_454_677_768_6e-8,
        -7.795_898_827_002_142e-10);
    let scaled_rest = polynomial!(t; 0.179_001_151_181_389_96, -0.326_233_560_043_037_2, 0.245_603_801_712_334_87,
        -0.150_115_936_500_778_98, 0.071_665_837_197_473_08, -0.024_392_499_318_915_004, 0.004_269_136_356_961_225,
        0.000_707_746_466_694_142_5, -0.000_597_062_496_492_454_4, 4.525_434_558_991_009e-5, 6.406_279_226_046_039e-5,
        -1.284_578_003_077_590_7e-5, -8.009_780_939_076_08e-6, 2.013_511_142_644_742_7e-6, 1.275_581_894_962_447_8e-6,
        3.381_355_142_042_904e-9);
    if z < 1.0 { x.mul_add(near, x) } else { exp(-z).mul_add(-scaled_rest, 1.0).copysign(x) }
}
