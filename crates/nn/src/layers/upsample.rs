//! Resampling of the spatial axes, one axis at a time.

use unipool::{Array, Dtype, Result, ops};

use crate::Module;
use crate::error::{ensure, tuple};

/// How [`Upsample`] fills the places between samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interpolation {
    /// With the nearest sample.
    Nearest,
    /// Along straight lines.
    Linear,
    /// By cubic convolution, with the coefficient -0.75, or -0.5 when antialiasing.
    Cubic,
}

/// Resizes the spatial axes of `[batch, ..spatial, channels]`.
#[derive(Clone, Debug, Module)]
pub struct Upsample {
    /// One for each spatial axis. Below one it shrinks the axis.
    pub factors: Vec<f64>,
    /// What lies between samples.
    #[module(skip)]
    pub interpolation: Interpolation,
    /// Whether interpolation maps the first and last samples onto each other.
    pub align_corners: bool,
    /// Whether the filter widens when shrinking.
    pub antialias: bool,
}

impl Upsample {
    /// Neither aligned nor antialiased.
    pub fn new(factors: &[f64], interpolation: Interpolation) -> Self {
        Self { factors: factors.to_vec(), interpolation, align_corners: false, antialias: false }
    }

    /// Each length becomes its product with the factor, rounded down.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        let (factors, shape) = (&self.factors, tuple(x.shape()));
        let is_nearest = self.interpolation == Interpolation::Nearest;
        let suits = !factors.is_empty() && factors.len() + 2 == x.ndim();
        ensure!(suits, "[Upsample] The scale_factor {factors:?} does not suit the shape {shape}.");
        ensure!(
            !(self.antialias && (is_nearest || self.align_corners)),
            "[Upsample] antialias goes with neither the nearest sample nor align_corners."
        );
        (1..).zip(factors).try_fold(x.clone(), |x, (axis, &factor)| {
            let count = (x.shape()[axis] as f64 * factor) as usize;
            ensure!(count > 0, "[Upsample] Scaling axis {axis} of {shape} by {factor} leaves nothing.");
            if is_nearest {
                nearest(&x, axis, factor, count)
            } else {
                self.interpolate(&x, axis, factor, count)
            }
        })
    }

    fn interpolate(&self, x: &Array, axis: usize, factor: f64, count: usize) -> Result<Array> {
        let last = x.shape()[axis] - 1;
        let steps = ops::arange(0, count, 1, Dtype::I32)?;
        let places = if self.align_corners {
            steps.multiply(last as f64 / (count - 1).max(1) as f64)?
        } else {
            steps.subtract((count - 1) as f64 / 2.0)?.divide(factor)?.add(last as f64 / 2.0)?
        };
        let stretch = if self.antialias { factor.recip().max(1.0) } else { 1.0 };
        let radius = if self.interpolation == Interpolation::Linear { 1.0 } else { 2.0 };
        let reach = (stretch * radius).ceil() as i64;
        let offsets = ops::arange(1 - reach, reach + 1, 1, Dtype::I32)?.expand_dims(1)?;
        let taps = places.floor()?.astype(Dtype::I32)?.add(offsets)?;
        let inside = taps.maximum(0)?.minimum(last)?;
        let mut weights = self.filter(&taps.subtract(&places)?.abs()?.divide(stretch)?)?;
        if self.antialias {
            weights = weights.multiply(taps.equal(&inside)?)?;
            weights = weights.divide(weights.sum(0, false)?)?;
        }
        let later = Vec::from_iter(2..=(x.ndim() - axis) as isize);
        x.take(&inside, Some(axis as isize))?.multiply(weights.expand_dims(later)?)?.sum(axis as isize, false)
    }

    fn filter(&self, distance: &Array) -> Result<Array> {
        if self.interpolation == Interpolation::Linear {
            return ops::subtract(1, distance)?.maximum(0);
        }
        let a = if self.antialias { -0.5 } else { -0.75 };
        let near =
            distance.multiply(a + 2.0)?.subtract(a + 3.0)?.multiply(distance)?.multiply(distance)?.add(1)?;
        let far =
            distance.subtract(5)?.multiply(distance)?.add(8)?.multiply(distance)?.subtract(4)?.multiply(a)?;
        distance.less_equal(1)?.select(near, distance.less(2)?.select(far, 0)?)
    }
}

fn nearest(x: &Array, axis: usize, factor: f64, count: usize) -> Result<Array> {
    if factor.fract() == 0.0 {
        return x.repeat(factor as usize, Some(axis as isize));
    }
    let steps = ops::arange(0, count, 1, Dtype::I32)?;
    let spacing = x.shape()[axis] as f64 / count as f64;
    let places = if spacing < 1.0 {
        steps.add(0.5)?.multiply(spacing)?.subtract(0.5)?.round()?
    } else {
        steps.multiply(spacing)?
    };
    x.take(&places.astype(Dtype::I32)?, Some(axis as isize))
}
