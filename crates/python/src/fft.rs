//! `unipool.core.fft`.

use pyo3::prelude::*;
use unipool::fft::{self as fourier, Frames, Scaling};
use unipool::ops::PadMode;

use crate::arguments::{Arr, Count, Dims, Ints, argument};
use crate::declare::operations;
use crate::error::raise;

struct Norm(Scaling);

const BACKWARD: Norm = Norm(Scaling::Backward);

argument!(Norm, |object| Ok(Self(match object.extract::<&str>()? {
    "backward" => Scaling::Backward,
    "ortho" => Scaling::Ortho,
    "forward" => Scaling::Forward,
    other => raise!(PyValueError, "[fft] The norm is backward, ortho or forward, not {other:?}."),
})));

fn count(given: Option<Count>) -> Option<usize> {
    given.map(|count| count.0)
}

fn last_two() -> Option<Ints> {
    Some(Ints::of([-2, -1]))
}

operations! {
    /// The Fourier transform along `axis`, which is first cropped or padded with zeros to length `n`.
    fn fft(a: Arr, n: Option<Count> = None, axis: isize = -1, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::fft(&a, count(n), axis, norm.0);
    /// `fftn` over the last two axes by default.
    fn fft2(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = (last_two(), "(-2, -1)"), norm: Norm = (BACKWARD, "'backward'"))
        => fourier::fftn(&a, s.as_deref(), axes, norm.0);
    /// `fft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.
    fn fftn(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = None, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::fftn(&a, s.as_deref(), axes, norm.0);

    /// The inverse of `fft`.
    fn ifft(a: Arr, n: Option<Count> = None, axis: isize = -1, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::ifft(&a, count(n), axis, norm.0);
    /// `ifftn` over the last two axes by default.
    fn ifft2(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = (last_two(), "(-2, -1)"), norm: Norm = (BACKWARD, "'backward'"))
        => fourier::ifftn(&a, s.as_deref(), axes, norm.0);
    /// `ifft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.
    fn ifftn(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = None, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::ifftn(&a, s.as_deref(), axes, norm.0);

    /// The first `n // 2 + 1` terms of the transform of the real part.
    fn rfft(a: Arr, n: Option<Count> = None, axis: isize = -1, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::rfft(&a, count(n), axis, norm.0);
    /// `rfftn` over the last two axes by default.
    fn rfft2(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = (last_two(), "(-2, -1)"), norm: Norm = (BACKWARD, "'backward'"))
        => fourier::rfftn(&a, s.as_deref(), axes, norm.0);
    /// `rfft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.
    fn rfftn(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = None, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::rfftn(&a, s.as_deref(), axes, norm.0);

    /// The inverse of `rfft`; `n` is the length of the result, and even by default.
    fn irfft(a: Arr, n: Option<Count> = None, axis: isize = -1, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::irfft(&a, count(n), axis, norm.0);
    /// `irfftn` over the last two axes by default.
    fn irfft2(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = (last_two(), "(-2, -1)"), norm: Norm = (BACKWARD, "'backward'"))
        => fourier::irfftn(&a, s.as_deref(), axes, norm.0);
    /// `irfft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.
    fn irfftn(a: Arr, s: Option<Dims> = None, axes: Option<Ints> = None, norm: Norm = (BACKWARD, "'backward'"))
        => fourier::irfftn(&a, s.as_deref(), axes, norm.0);

    /// The frequency of each of the `n` terms of `fft`, for samples that are `d` apart.
    fn fftfreq(n: Count, d: f64 = 1.0) => fourier::fftfreq(n.0, d);
    /// The frequency of each term of `rfft`, for `n` samples that are `d` apart.
    fn rfftfreq(n: Count, d: f64 = 1.0) => fourier::rfftfreq(n.0, d);
    /// Moves frequency zero to the middle of `axes`.
    fn fftshift(a: Arr, axes: Option<Ints> = None) => fourier::fftshift(&a, axes);
    /// The inverse of `fftshift`.
    fn ifftshift(a: Arr, axes: Option<Ints> = None) => fourier::ifftshift(&a, axes);

    /// The transforms `(..., frequency, frame)` of windowed frames of `n_fft` samples of the last axis.
    ///
    /// Frames are `hop_length` apart, by default a quarter of one. `window` is centred among zeros, and by
    /// default `win_length` ones. `center` pads the signal by half a frame at each end, as `pad` does.
    fn stft(
        x: Arr, n_fft: Count = (Count(2048), "2048"), hop_length: Option<Count> = None, win_length: Option<Count> = None,
        window: Option<Arr> = None, center: bool = true, pad_mode: &str = "reflect",
        norm: Norm = (BACKWARD, "'backward'"), onesided: Option<bool> = None
    ) => {
        let padding = match pad_mode {
            "edge" => Some(PadMode::Edge),
            "reflect" => Some(PadMode::Reflect),
            "symmetric" => Some(PadMode::Symmetric),
            _ if pad_mode == "constant" || !center => None,
            _ => raise!(PyValueError, "[stft] The mode is constant, edge, reflect or symmetric, not {pad_mode:?}."),
        };
        let (hop, window, window_length) = (count(hop_length), window.as_deref(), count(win_length));
        fourier::stft(&x, n_fft.0, Frames { hop, window, window_length, center, scaling: norm.0, onesided }, padding)
    };
    /// The real signal whose `stft` is nearest to `stft_matrix`, cropped or padded to `length`.
    fn istft(
        stft_matrix: Arr, n_fft: Option<Count> = None, hop_length: Option<Count> = None, win_length: Option<Count> = None,
        window: Option<Arr> = None, center: bool = true, norm: Norm = (BACKWARD, "'backward'"),
        onesided: Option<bool> = None, length: Option<Count> = None
    ) => {
        let (hop, window, window_length) = (count(hop_length), window.as_deref(), count(win_length));
        let frames = Frames { hop, window, window_length, center, scaling: norm.0, onesided };
        fourier::istft(&stft_matrix, count(n_fft), frames, count(length))
    };
}
