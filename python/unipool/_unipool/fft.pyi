# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import _Stream, array

def fft(a: array, n: int | None = None, axis: int = -1, norm: Any = 'backward', stream: _Stream | None = None) -> array: 'The Fourier transform along `axis`, which is first cropped or padded with zeros to length `n`.'
def fft2(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = (-2, -1), norm: Any = 'backward', stream: _Stream | None = None) -> array: '`fftn` over the last two axes by default.'
def fftfreq(n: int, d: float = 1.0, stream: _Stream | None = None) -> array: 'The frequency of each of the `n` terms of `fft`, for samples that are `d` apart.'
def fftn(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = None, norm: Any = 'backward', stream: _Stream | None = None) -> array: '`fft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.'
def fftshift(a: array, axes: int | Sequence[int] | None = None, stream: _Stream | None = None) -> array: 'Moves frequency zero to the middle of `axes`.'
def ifft(a: array, n: int | None = None, axis: int = -1, norm: Any = 'backward', stream: _Stream | None = None) -> array: 'The inverse of `fft`.'
def ifft2(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = (-2, -1), norm: Any = 'backward', stream: _Stream | None = None) -> array: '`ifftn` over the last two axes by default.'
def ifftn(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = None, norm: Any = 'backward', stream: _Stream | None = None) -> array: '`ifft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.'
def ifftshift(a: array, axes: int | Sequence[int] | None = None, stream: _Stream | None = None) -> array: 'The inverse of `fftshift`.'
def irfft(a: array, n: int | None = None, axis: int = -1, norm: Any = 'backward', stream: _Stream | None = None) -> array: 'The inverse of `rfft`; `n` is the length of the result, and even by default.'
def irfft2(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = (-2, -1), norm: Any = 'backward', stream: _Stream | None = None) -> array: '`irfftn` over the last two axes by default.'
def irfftn(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = None, norm: Any = 'backward', stream: _Stream | None = None) -> array: '`irfft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.'
def istft(stft_matrix: array, n_fft: int | None = None, hop_length: int | None = None, win_length: int | None = None, window: array | None = None, center: bool = True, norm: Any = 'backward', onesided: bool | None = None, length: int | None = None, stream: _Stream | None = None) -> array: 'The real signal whose `stft` is nearest to `stft_matrix`, cropped or padded to `length`.'
def rfft(a: array, n: int | None = None, axis: int = -1, norm: Any = 'backward', stream: _Stream | None = None) -> array: 'The first `n // 2 + 1` terms of the transform of the real part.'
def rfft2(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = (-2, -1), norm: Any = 'backward', stream: _Stream | None = None) -> array: '`rfftn` over the last two axes by default.'
def rfftfreq(n: int, d: float = 1.0, stream: _Stream | None = None) -> array: 'The frequency of each term of `rfft`, for `n` samples that are `d` apart.'
def rfftn(a: array, s: int | Sequence[int] | None = None, axes: int | Sequence[int] | None = None, norm: Any = 'backward', stream: _Stream | None = None) -> array: '`rfft` along the last of `axes`, and complex transforms along the others. `s` has their lengths.'
def stft(x: array, n_fft: int = 2048, hop_length: int | None = None, win_length: int | None = None, window: array | None = None, center: bool = True, pad_mode: str = 'reflect', norm: Any = 'backward', onesided: bool | None = None, stream: _Stream | None = None) -> array: 'The transforms `(..., frequency, frame)` of windowed frames of `n_fft` samples of the last axis. Frames are `hop_length` apart, by default a quarter of one. `window` is centred among zeros, and by default `win_length` ones. `center` pads the signal by half a frame at each end, as `pad` does.'
