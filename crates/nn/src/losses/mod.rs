//! Losses. Those here are the mean over all examples, in `float32` or wider; [`each`] has more.

pub mod each;

use unipool::{Array, Result, fast};

use crate::error::{ensure, tuple};

/// Refuses to broadcast, which would compare every prediction with every target.
fn widened(op: &str, predictions: &Array, targets: &Array) -> Result<Array> {
    ensure!(
        predictions.shape() == targets.shape(),
        "[{op}] Predictions of shape {} do not match targets of shape {}.",
        tuple(predictions.shape()),
        tuple(targets.shape())
    );
    predictions.astype(predictions.dtype().inexact().widened())
}

/// `-log(softmax(logits)[target])`, for `logits [.., classes]` and integer `targets [..]`.
pub fn cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    fast::cross_entropy(logits, targets)?.mean(.., false)
}

/// The cross entropy of `sigmoid(logits)` and `targets` between zero and one.
pub fn binary_cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    each::binary_cross_entropy(&widened("binary_cross_entropy", logits, targets)?, targets)?.mean(.., false)
}

/// `(prediction - target)²`.
pub fn mean_squared_error(predictions: &Array, targets: &Array) -> Result<Array> {
    widened("mean_squared_error", predictions, targets)?.subtract(targets)?.square()?.mean(.., false)
}

/// `|prediction - target|`.
pub fn mean_absolute_error(predictions: &Array, targets: &Array) -> Result<Array> {
    widened("mean_absolute_error", predictions, targets)?.subtract(targets)?.abs()?.mean(.., false)
}
