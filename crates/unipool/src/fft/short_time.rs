//! The short-time Fourier transform and its inverse.

use unipool_ir::{AxisSet, Dtype, Layout, ReduceOp, Result, Tuple, bail, ensure};

use super::{Scaling, fft, ifft, irfft, resized, rfft};
use crate::Array;
use crate::ops::{
    PadMode, add, as_strided, astype, divide, index_dtype, iota, matrix_transpose, maximum, multiply, narrow,
    ones, pad, pad_from, permute, real, scatter, zeros,
};

/// How a signal is cut into frames, and how those are transformed.
#[derive(Clone, Copy, Debug)]
pub struct Frames<'a> {
    /// The samples from one frame to the next; a quarter of a frame by default.
    pub hop: Option<usize>,
    /// What each frame is multiplied by. A shorter one is centred among zeros.
    pub window: Option<&'a Array>,
    /// The length of the window of ones that stands in if none is given; a whole frame by default.
    pub window_length: Option<usize>,
    /// Whether the signal is padded by half a frame at each end.
    pub center: bool,
    /// The scaling of each transform.
    pub scaling: Scaling,
    /// Whether negative frequencies are left out; by default they are, unless the signal is complex.
    pub onesided: Option<bool>,
}

impl Default for Frames<'_> {
    fn default() -> Self {
        Self {
            hop: None,
            window: None,
            window_length: None,
            center: true,
            scaling: Scaling::Backward,
            onesided: None,
        }
    }
}

impl Frames<'_> {
    /// The hop, and the window at the length of a frame.
    fn resolve(&self, op: &str, size: usize) -> Result<(usize, Array)> {
        let hop = self.hop.unwrap_or(size / 4);
        ensure!(size > 0 && hop > 0, "[{op}] The frame length {size} and the hop {hop} must be positive.");
        let window = self
            .window
            .cloned()
            .map_or_else(|| ones(&[self.window_length.unwrap_or(size)], Dtype::F32), Ok)?;
        ensure!(
            window.ndim() == 1 && window.size() <= size,
            "[{op}] The window must be a vector of at most {size} elements, not of shape {}.",
            Tuple(window.shape())
        );
        let missing = size - window.size();
        Ok((hop, pad(&window, &[(missing / 2, missing - missing / 2)], 0)?))
    }
}

/// The transforms `[.., frequency, frame]` of frames of `size` along the last axis. Centring pads as
/// `padding` says, or else with zeros.
pub fn stft(signal: &Array, size: usize, frames: Frames<'_>, padding: Option<PadMode>) -> Result<Array> {
    ensure!(signal.ndim() > 0, "[stft] The signal needs at least one axis.");
    let ((hop, window), last) = (frames.resolve("stft", size)?, signal.ndim() - 1);
    let mut widths = vec![(0, 0); signal.ndim()];
    widths[last] = if frames.center { (size / 2, size / 2) } else { (0, 0) };
    let padded = padding.map_or_else(|| pad(signal, &widths, 0), |mode| pad_from(signal, &widths, mode))?;
    let length = padded.shape()[last];
    ensure!(length >= size, "[stft] A signal of {length} samples is shorter than a frame of {size}.");
    let shape = [&signal.shape()[..last], &[(length - size) / hop + 1, size]].concat();
    let mut strides = Layout::contiguous(padded.shape()).strides;
    strides.insert(last, hop.min(length) as isize);
    let windowed = multiply(as_strided(&padded, &shape, Some(&strides), 0)?, window)?;
    let transform = if frames.onesided.unwrap_or(signal.dtype() != Dtype::C64) { rfft } else { fft };
    matrix_transpose(&transform(&windowed, None, -1, frames.scaling)?)
}

/// The real signal whose [`stft`] is nearest to `spectra`, cropped or padded to `length`. The frame
/// `size` is by default the one that the number of frequencies implies, and even if that is one-sided.
pub fn istft(
    spectra: &Array,
    size: Option<usize>,
    frames: Frames<'_>,
    length: Option<usize>,
) -> Result<Array> {
    let Some((batch, &[terms, count @ 1..=usize::MAX])) = spectra.shape().split_last_chunk() else {
        bail!("[istft] Shape {} has no frequencies and frames.", Tuple(spectra.shape()));
    };
    let onesided = frames.onesided.unwrap_or(true);
    let size = size.unwrap_or(if onesided { 2 * terms.saturating_sub(1) } else { terms });
    let (hop, window) = frames.resolve("istft", size)?;
    let transform = if onesided { irfft } else { ifft };
    let pieces =
        multiply(real(transform(&matrix_transpose(spectra)?, Some(size), -1, frames.scaling)?)?, &window)?;

    let (total, last) = ((count - 1).saturating_mul(hop).saturating_add(size), batch.len());
    let places = [add(
        multiply(iota(count, 1, index_dtype(total))?, hop.min(total))?,
        iota(size, 0, index_dtype(total))?,
    )?];
    let overlap = |pieces: &Array, batch: &[usize]| {
        let target = zeros(&[batch, &[total]].concat(), pieces.dtype())?;
        scatter(&target, AxisSet::EMPTY.with(batch.len()), &places, pieces, Some(ReduceOp::Sum))
    };
    let sums = overlap(&permute(&pieces, [last, last + 1].into_iter().chain(0..last))?, batch)?;
    let weights = overlap(&multiply(astype(&window, pieces.dtype())?, &window)?, &[])?;
    let signal = divide(sums, maximum(weights, 1e-8)?)?;
    let margin = if frames.center { size / 2 } else { 0 };
    resized(&narrow(&signal, last, margin, total - margin)?, last, length.unwrap_or(total - 2 * margin))
}
