//! The loss of each example, to weigh, mask or average. Operands broadcast, and keep their dtype: widen 16-bit
//! floats first.

use std::f64::consts::LN_2;

use unipool::{Array, Operand, Result, ops};

use crate::error::{ensure, tuple};

fn pick(values: &Array, classes: &Array, axis: isize) -> Result<Array> {
    values.take_along_axis(&classes.expand_dims(axis)?, Some(axis))?.squeeze(axis)
}

/// The cross entropy of `softmax(logits)` along `axis` with `targets`: class indices, or probabilities.
/// `smoothing` moves that share of the targets to the uniform distribution.
pub fn cross_entropy(logits: &Array, targets: &Array, axis: isize, smoothing: f64) -> Result<Array> {
    ensure!(
        (0.0..1.0).contains(&smoothing),
        "[cross_entropy] label_smoothing must be in [0, 1), not {smoothing}."
    );
    // Shifting keeps the small differences between large logits.
    let peak = logits.max(axis, true)?.stop_gradient()?;
    let shifted = logits.subtract(&peak)?;
    let normalizer = shifted.logsumexp(axis, false)?;
    let mut score = if targets.shape() == logits.shape() {
        // A class that is masked out, and has no probability, adds nothing.
        let absent = shifted.isneginf()?.logical_and(targets.equal(0)?)?;
        absent.select(0, &shifted)?.multiply(targets)?.sum(axis, false)?
    } else {
        ensure!(
            targets.shape() == normalizer.shape(),
            "[cross_entropy] The targets {} do not suit logits {}.",
            tuple(targets.shape()),
            tuple(logits.shape())
        );
        // Picking from `shifted` would make it take memory.
        pick(logits, targets, axis)?.subtract(peak.squeeze(axis)?)?
    };
    if smoothing > 0.0 {
        score = score.multiply(1.0 - smoothing)?.add(shifted.mean(axis, false)?.multiply(smoothing)?)?;
    }
    normalizer.subtract(score)
}

/// The cross entropy of `sigmoid(logits)` and `targets` between zero and one.
pub fn binary_cross_entropy(logits: &Array, targets: impl Operand) -> Result<Array> {
    logits.logaddexp(0.0)?.subtract(logits.multiply(targets)?)
}

/// The same from probabilities, whose logarithms stop at -100.
pub fn binary_cross_entropy_of_probabilities(probabilities: &Array, targets: &Array) -> Result<Array> {
    let log = |p: &Array| {
        // The logarithm must not see zero, or its gradient would be NaN.
        let never = p.equal(0)?;
        never.select(-100.0, never.select(1.0, p)?.log()?.maximum(-100.0)?)
    };
    let if_true = targets.multiply(log(probabilities)?)?;
    if_true.add(ops::subtract(1, targets)?.multiply(log(&ops::subtract(1, probabilities)?)?)?)?.negative()
}

/// Minus the log-probability, along `axis`, of the class in `targets`.
pub fn negative_log_likelihood(log_probabilities: &Array, targets: &Array, axis: isize) -> Result<Array> {
    pick(log_probabilities, targets, axis)?.negative()
}

/// Minus the log-density of `targets` under normal distributions whose variances are at least `eps`, without the
/// constant term.
pub fn gaussian(means: &Array, targets: &Array, variances: &Array, eps: impl Operand) -> Result<Array> {
    let variances = variances.maximum(eps)?;
    variances.log()?.add(means.subtract(targets)?.square()?.divide(&variances)?)?.multiply(0.5)
}

/// The Kullback-Leibler divergence of `targets` from `predictions`, both log-probabilities along `axis`.
pub fn kl_divergence(predictions: &Array, targets: &Array, axis: impl ops::Axes) -> Result<Array> {
    // An outcome of probability zero adds nothing.
    let gap = targets.isneginf()?.select(0, targets.subtract(predictions)?)?;
    targets.exp()?.multiply(gap)?.sum(axis, false)
}

/// `error² / (2 * beta)` up to `beta`, and `|error| - beta / 2` beyond.
pub fn smooth_l1(predictions: &Array, targets: impl Operand, beta: f64) -> Result<Array> {
    let error = predictions.subtract(targets)?.abs()?;
    let near = error.square()?.multiply(0.5)?.divide(if beta == 0.0 { 1.0 } else { beta })?;
    error.less(beta)?.select(near, error.subtract(0.5 * beta)?)
}

/// `error² / 2` up to `delta`, and linear beyond.
pub fn huber(predictions: impl Operand, targets: impl Operand, delta: impl Operand) -> Result<Array> {
    let error = ops::subtract(predictions, targets)?.abs()?;
    let within = error.minimum(&delta)?;
    within.square()?.multiply(0.5)?.add(error.subtract(&within)?.multiply(&delta)?)
}

/// `log(cosh(error))`.
pub fn log_cosh(predictions: impl Operand, targets: impl Operand) -> Result<Array> {
    let error = ops::subtract(predictions, targets)?;
    error.logaddexp(error.negative()?)?.subtract(LN_2)
}

/// `max(margin - predictions * targets, 0)`, for targets of 1 and -1.
pub fn hinge(predictions: impl Operand, targets: impl Operand, margin: impl Operand) -> Result<Array> {
    ops::subtract(margin, ops::multiply(predictions, targets)?)?.maximum(0)
}

/// `max(0, margin - targets * (first - second))`: a target of 1 wants `first` to rank higher, and -1 `second`.
pub fn margin_ranking(first: &Array, second: &Array, targets: &Array, margin: impl Operand) -> Result<Array> {
    ops::maximum(0, ops::subtract(margin, targets.multiply(first.subtract(second)?)?)?)
}

/// How far each negative is from being `margin` farther from its anchor than the positive, in the `p`-norm along
/// `axis`. `eps` is added under the root, which keeps its gradient finite.
pub fn triplet(
    [anchors, positives, negatives]: [&Array; 3],
    axis: impl ops::Axes,
    p: f64,
    margin: impl Operand,
    eps: impl Operand,
) -> Result<Array> {
    ensure!(p != 0.0, "[triplet] There is no norm of order zero.");
    let distance = |other: &Array| {
        let sum = anchors.subtract(other)?.abs()?.power(p)?.sum(&axis, false)?.add(&eps)?;
        sum.power(p.recip())
    };
    distance(positives)?.subtract(distance(negatives)?)?.add(margin)?.maximum(0)
}

/// The cosine of the angle between vectors along `axis`. The product of their norms is at least `eps`.
pub fn cosine_similarity(a: &Array, b: &Array, axis: impl ops::Axes, eps: impl Operand) -> Result<Array> {
    let norm = |x: &Array| {
        // The root must not see zero, or its gradient would be NaN.
        let squares = x.abs()?.square()?.sum(&axis, false)?;
        let is_zero = squares.equal(0)?;
        is_zero.select(0, is_zero.select(1, &squares)?.sqrt()?)
    };
    a.multiply(b)?.sum(&axis, false)?.divide(norm(a)?.multiply(norm(b)?)?.maximum(eps)?)
}
