//! Convolution and pooling of images `[batch, height, width, channels]`.

use unipool::bridge::{Tuple, ensure};
use unipool::ops::{self, ConvOptions};
use unipool::{Array, Dtype, Result};

use super::{add_bias, initial};
use crate::Module;

/// A convolution over two axes. Pairs of settings are for the height and the width.
#[derive(Clone, Debug, Module)]
pub struct Conv2d {
    /// `[outputs, height, width, inputs / groups]`.
    pub weight: Array,
    /// `[outputs]`.
    pub bias: Option<Array>,
    /// The step between windows.
    pub stride: [isize; 2],
    /// The zeros on each side of the input.
    pub padding: [isize; 2],
    /// The step within a window.
    pub dilation: [isize; 2],
    /// The number of groups of channels that do not mix.
    pub groups: usize,
}

impl Conv2d {
    /// With random weights, a bias, steps of one and no padding. For others, write
    /// `Conv2d { padding: [1, 1], ..Conv2d::new(3, 16, [3, 3])? }`.
    pub fn new(inputs: usize, outputs: usize, window: [usize; 2]) -> Result<Self> {
        let terms = inputs.saturating_mul(window[0]).saturating_mul(window[1]);
        let weight = initial(&[outputs, window[0], window[1], inputs], terms)?;
        let bias = Some(ops::zeros(&[outputs], Dtype::F32)?);
        Ok(Self { weight, bias, stride: [1, 1], padding: [0, 0], dilation: [1, 1], groups: 1 })
    }

    /// Convolves `images [batch, height, width, inputs]`.
    pub fn forward(&self, images: &Array) -> Result<Array> {
        let Self { stride, padding, dilation, groups, .. } = self;
        let options = ConvOptions { stride, padding, dilation, groups: *groups, ..Default::default() };
        add_bias(ops::conv(images, &self.weight, options)?, self.bias.as_ref())
    }
}

/// The greatest value in each window of `images [batch, height, width, channels]`. Windows lie side by side, and
/// an edge that fills none is left out.
pub fn max_pool2d(images: &Array, window: [usize; 2]) -> Result<Array> {
    ops::max(&windows("max_pool2d", images, window)?, [2, 4], false)
}

/// The mean of each window, as in [`max_pool2d`].
pub fn avg_pool2d(images: &Array, window: [usize; 2]) -> Result<Array> {
    ops::mean(&windows("avg_pool2d", images, window)?, [2, 4], false)
}

fn windows(op: &str, images: &Array, window: [usize; 2]) -> Result<Array> {
    let shape = images.shape();
    let fits = shape.len() == 4 && (1..=shape[1]).contains(&window[0]) && (1..=shape[2]).contains(&window[1]);
    ensure!(fits, "[{op}] A window of {} does not fit images of shape {}.", Tuple(&window), Tuple(shape));
    let cut = [shape[0], shape[1] / window[0], window[0], shape[2] / window[1], window[1], shape[3]];
    let cut = cut.map(|length| length as isize);
    ops::reshape(
        &ops::index(images, &[(..).into(), (..cut[1] * cut[2]).into(), (..cut[3] * cut[4]).into()])?,
        &cut,
    )
}
