//! Schedules: factors of the learning rate, as functions of the number of steps taken. Each is one at its peak.
//!
//! ```
//! use unipool_nn::{AdamW, schedules};
//!
//! let schedule = schedules::warm_up(100, schedules::cosine(900, 0.1));
//! assert_eq!([schedule(49), schedule(100), schedule(1000)], [0.5, 1.0, 0.1]);
//! let mut optimizer = AdamW::new(3e-4);
//! optimizer.set_rate_factor(schedule(0))?;
//! # Ok::<(), unipool::Error>(())
//! ```

use std::f64::consts::PI;

/// The share of `steps` that is done.
fn progress(step: usize, steps: usize) -> f64 {
    if step < steps { step as f64 / steps as f64 } else { 1.0 }
}

/// Goes evenly to `end`, and stays there after `steps`.
pub fn linear(steps: usize, end: f64) -> impl Fn(usize) -> f64 {
    move |step| end + (1.0 - end) * (1.0 - progress(step, steps))
}

/// Falls to `end` along half a cosine, and stays there after `steps`.
pub fn cosine(steps: usize, end: f64) -> impl Fn(usize) -> f64 {
    move |step| end + (1.0 - end) * 0.5 * (1.0 + (PI * progress(step, steps)).cos())
}

/// Is multiplied by `decay` after every `period` steps, or never if that is zero.
pub fn exponential(period: usize, decay: f64) -> impl Fn(usize) -> f64 {
    move |step| decay.powf(step.checked_div(period).unwrap_or(0) as f64)
}

/// Follows `first` for `steps`, and then `second`, which counts from there.
pub fn join(
    first: impl Fn(usize) -> f64,
    steps: usize,
    second: impl Fn(usize) -> f64,
) -> impl Fn(usize) -> f64 {
    move |step| if step < steps { first(step) } else { second(step - steps) }
}

/// Rises evenly to one in `steps`, and follows `then`.
pub fn warm_up(steps: usize, then: impl Fn(usize) -> f64) -> impl Fn(usize) -> f64 {
    join(move |step| progress(step + 1, steps), steps, then)
}
