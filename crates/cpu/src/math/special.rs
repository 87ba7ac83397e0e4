//! Special functions that `libm` lacks. Their loops depend on the argument, so they take one element at a time.

use std::f64::consts::{PI, TAU};

use super::polynomial;

const DIGAMMA_ROOT: f64 = 1.461_632_144_968_362_2;

/// The derivative of the logarithm of the gamma function.
pub(crate) fn digamma(mut x: f64) -> f64 {
    if x == 0.0 {
        return -1.0 / x;
    }
    let mut total = 0.0;
    if x < 0.0 {
        let fraction = x - x.round();
        if fraction == 0.0 || x.is_infinite() {
            return f64::NAN;
        }
        (total, x) = (-PI / libm::tan(PI * fraction), 1.0 - x);
    }
    if x >= 10.0 {
        return total + (libm::log(x) - digamma_tail(x));
    }
    // Ten steps of the recurrence from `x`, less those from the root, so that nothing cancels there.
    let distance = (x - DIGAMMA_ROOT) - 9.549_995_429_965_697e-17;
    let steps: f64 = (0..10).rev().map(f64::from).map(|k| distance / ((x + k) * (DIGAMMA_ROOT + k))).sum();
    let far = DIGAMMA_ROOT + 10.0;
    total + (steps + (libm::log1p(distance / far) + (digamma_tail(far) - digamma_tail(x + 10.0))))
}

/// `log(x) - digamma(x)`, from ten on.
fn digamma_tail(x: f64) -> f64 {
    let z = 1.0 / (x * x);
    0.5 / x
        + z * polynomial!(z; 1.0 / 12.0, -1.0 / 120.0, 1.0 / 252.0, -1.0 / 240.0, 1.0 / 132.0, -691.0 / 32760.0, 1.0 / 12.0)
}

/// The modified Bessel function of the first kind, of order zero or one.
pub(crate) fn bessel_i<const ORDER: u8>(x: f64) -> f64 {
    let (size, order) = (x.abs(), f64::from(ORDER));
    // The sum of a series from one on, given the ratio of each term to the one before.
    let sum = |ratio: &dyn Fn(f64) -> f64| {
        let (mut total, mut term, mut k) = (1.0, 1.0f64, 1.0);
        while term.abs() > total * f64::EPSILON / 4.0 {
            (term, k) = (term * ratio(k), k + 1.0);
            total += term;
        }
        total
    };
    let value = if size < 20.0 {
        sum(&|k| size * size / (4.0 * k * (k + order))) * if ORDER == 0 { 1.0 } else { size / 2.0 }
    } else if size.is_finite() {
        // In halves, since the exponential overflows before the result does.
        let (half, odd) = (libm::exp(size / 2.0), |k: f64| 2.0 * k - 1.0);
        sum(&|k| (odd(k) * odd(k) - 4.0 * order) / (8.0 * k * size)) / TAU.sqrt() / size.sqrt() * half * half
    } else {
        size
    };
    if ORDER == 0 { value } else { value.copysign(x) }
}
