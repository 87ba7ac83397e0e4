//! Losses. Each is the mean over all examples, in `float32` or wider.

use unipool::bridge::{Tuple, ensure};
use unipool::ops::{self, mean, subtract};
use unipool::{Array, Result, fast};

/// Refuses to broadcast, which would compare every prediction with every target.
fn widened(op: &str, predictions: &Array, targets: &Array) -> Result<Array> {
    let (left, right) = (Tuple(predictions.shape()), Tuple(targets.shape()));
    ensure!(left.0 == right.0, "[{op}] Predictions of shape {left} do not match targets of shape {right}.");
    ops::astype(predictions, predictions.dtype().inexact().widened())
}

/// `-log(softmax(logits)[target])`, for `logits [.., classes]` and integer `targets [..]`.
pub fn cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    mean(&fast::cross_entropy(logits, targets)?, .., false)
}

/// The cross entropy of `sigmoid(logits)` and `targets` between zero and one.
pub fn binary_cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    let logits = widened("binary_cross_entropy", logits, targets)?;
    mean(&subtract(ops::logaddexp(&logits, 0)?, ops::multiply(&logits, targets)?)?, .., false)
}

/// `(prediction - target)²`.
pub fn mean_squared_error(predictions: &Array, targets: &Array) -> Result<Array> {
    mean(&ops::square(subtract(widened("mean_squared_error", predictions, targets)?, targets)?)?, .., false)
}

/// `|prediction - target|`.
pub fn mean_absolute_error(predictions: &Array, targets: &Array) -> Result<Array> {
    mean(&ops::abs(subtract(widened("mean_absolute_error", predictions, targets)?, targets)?)?, .., false)
}
