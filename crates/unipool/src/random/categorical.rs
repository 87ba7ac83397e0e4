//! Draws of classes from their logits.

use unipool_ir::{Dtype, Result, Routine, Shape, Tuple, ensure};

use super::{gumbel, unit};
use crate::Array;
use crate::ops::{self, ScanOrder, add, astype, narrow, reshape_to, resolve_axis, select};

/// `uint32` indices along `axis`, drawn with the probabilities `softmax(logits)`. The other axes of
/// `logits` broadcast to `shape`, which by default is theirs.
pub fn categorical(
    logits: &Array,
    axis: isize,
    shape: Option<&[usize]>,
    key: Option<&Array>,
) -> Result<Array> {
    let axis = resolve_axis("categorical", axis, logits.ndim())?;
    let mut batch = Shape::from_slice(logits.shape());
    let classes = batch.remove(axis);
    let mut shape = shape.map_or_else(|| batch.clone(), Shape::from_slice);
    let fits = ops::broadcast_shapes([&batch[..], &shape]).is_ok_and(|joint| joint == shape);
    ensure!(
        fits,
        "[categorical] Logits for shape {} cannot be broadcast to {}.",
        Tuple(&batch),
        Tuple(&shape)
    );
    // Which method serves which case is MLX's choice, so that a seed gives the same draws.
    if logits.size() == classes && classes > 0 && !shape.is_empty() {
        return by_inverse_cdf(
            &reshape_to(logits, &[classes])?,
            &unit("categorical", &shape, Dtype::F32, key)?,
        );
    }
    let axis = axis + shape.len() - batch.len();
    shape.insert(axis, classes);
    ops::argmax(&add(gumbel(&shape, Dtype::F32, key)?, logits)?, Some(axis as isize), false)
}

/// `count` draws from each distribution of [`categorical`], along a new last axis.
pub fn categorical_samples(logits: &Array, axis: isize, count: usize, key: Option<&Array>) -> Result<Array> {
    let axis = resolve_axis("categorical", axis, logits.ndim())?;
    let mut shape = Shape::from_slice(logits.shape());
    shape.remove(axis);
    shape.push(count);
    categorical(&ops::expand_dims(logits, -1)?, axis as isize, Some(&shape), key)
}

/// The class of one distribution that each of the `uniform` numbers falls on.
fn by_inverse_cdf(logits: &Array, uniform: &Array) -> Result<Array> {
    let (logits, last) = (astype(logits, Dtype::F32)?, logits.size() - 1);
    let peak = ops::max(&logits, .., false)?;
    // Infinite logits share the probability.
    let weights = select(&ops::equal(&logits, &peak)?, 1, ops::exp(ops::subtract(&logits, &peak)?)?)?;
    let cdf = running_total(&weights)?;
    let targets = ops::multiply(uniform, ops::squeeze(&narrow(&cdf, 0, last, 1)?, 0)?)?;
    ops::minimum(ops::searchsorted(&cdf, &targets, true)?, last)
}

/// On the CPU it is rounded as MLX's is, since in a vocabulary that rounding decides the draw of many seeds.
fn running_total(weights: &Array) -> Result<Array> {
    /// Enough for any vocabulary. Over many more, a `float32` total stalls.
    const MOST_SEQUENTIAL: usize = 1 << 19;
    if weights.size() <= MOST_SEQUENTIAL
        && let Some(sums) = Array::try_kernel(Routine::SequentialSum, &[weights])?
    {
        return Ok(sums);
    }
    // A parallel sum can step up where a weight is zero, and such a class must never be drawn.
    let sums = select(&ops::equal(weights, 0)?, 0, ops::cumsum(weights, Some(0), ScanOrder::default())?)?;
    ops::cummax(&sums, Some(0), ScanOrder::default())
}
