"""`fft` against real MLX, against NumPy in float64, and under the transforms."""

import numpy as np
import pytest

import unipool.core as mx
from support import same
from support.calculus import check_derivatives, check_vmap
from support.versus import agrees, evaluate, lines, refuses_alike
from unipool.core import fft

KINDS = ["fft", "ifft", "rfft", "irfft"]

CALLS = [
    f"fft.{kind}{call}"
    for kind in KINDS
    for call in lines("""
        (r(3, 8))
        (r(7, dtype="complex64"), norm="ortho")
        (r(5, 6, dtype="float16"), n=9, axis=0, norm="forward")
        (r(4, 9, dtype="int32")[::-1, ::2], 3)
        (r(0, 4, dtype="float64"))
        (r(0), n=2)
        2(r(2, 4, 5, dtype="complex64"))
        2(r(4, 5, 3), s=(6, 3), axes=(1, 0), norm="ortho")
        n(r(3, 4, 5, dtype="complex64"))
        n(r(3, 4, 5), [4, 7], [-1, 0], "forward")
        n(r(3, 4), axes=[])
    """)
] + lines("""
    fft.fftfreq(1), fft.fftfreq(6), fft.fftfreq(7, d=0.3), fft.rfftfreq(1), fft.rfftfreq(6)
    fft.rfftfreq(7, -2.0)
    fft.fftshift(r(4, 5)), fft.fftshift(r(4, 5), axes=1), fft.fftshift(r(3), [0, 0]), fft.fftshift(r())
    fft.fftshift(r(0))
    fft.ifftshift(r(4, 5, dtype="int32")), fft.ifftshift(r(3, 5), axes=[-2]), fft.ifftshift(r(3), [])
    fft.stft(r(5000)), fft.stft(r(2, 3, 40), 8), fft.stft(r(40), n_fft=9, hop_length=5, center=False)
    fft.stft(r(40), 8, win_length=5), fft.stft(r(40), 8, window=r(5)), fft.stft(r(40), 8, 2, 4, r(6))
    tuple(fft.stft(r(20), 8, pad_mode=mode) for mode in ("constant", "edge", "reflect", "symmetric"))
    fft.stft(r(20), 8, norm="ortho", onesided=False), fft.stft(r(20, dtype="complex64"), 8), fft.stft(r(3), 8)
    fft.stft(r(20, dtype="int32"), 8), fft.stft(r(20, dtype="complex64"), 8, onesided=True)
    fft.stft(r(20), 8, window=r(8, dtype="complex64"))
    fft.istft(r(5, 11, dtype="complex64"))
    fft.istft(r(2, 3, 5, 4, dtype="complex64"), hop_length=3, center=False)
    fft.istft(r(5, 11, dtype="complex64"), n_fft=9), fft.istft(r(5, 11), 12), fft.istft(r(5, 1))
    fft.istft(r(5, 11, dtype="complex64"), win_length=5), fft.istft(r(5, 11), window=r(7), norm="forward")
    fft.istft(r(8, 11, dtype="complex64"), onesided=False), fft.istft(r(2, 3), hop_length=4, center=False)
    tuple(fft.istft(r(5, 11, dtype="complex64"), length=length) for length in (0, 7, 22, 40))
""")

INVALID = lines("""
    fft.fft(r())
    fft.fftn(r())
    fft.fft(r(0))
    fft.fft(r(3), n=0)
    fft.rfft(r(3), n=-1)
    fft.irfft(r(1))
    fft.fft(r(3), axis=1)
    fft.fft(r(3), norm="other")
    fft.fft(r(3), norm=None)
    fft.fft2(r(3))
    fft.fft2(r(2, 3), s=[4])
    fft.fftn(r(2, 3), axes=[0, 0])
    fft.fftn(r(2, 3), s=[4, 4])
    fft.fftfreq(0)
    fft.rfftfreq(-1)
    fft.fftfreq(3, 0.0)
    fft.fftshift(r(3), axes=1)
    fft.stft(r(), 8)
    fft.stft(r(20), 0)
    fft.stft(r(20), 3)
    fft.stft(r(4), 8, center=False)
    fft.stft(r(20), 8, win_length=9)
    fft.stft(r(20), 8, window=r(2, 4))
    fft.stft(r(20), 8, pad_mode="other")
    fft.istft(r(5))
    fft.istft(r(5, 0))
    fft.istft(r(5, 4), hop_length=0)
""")


@pytest.mark.parametrize("code", CALLS)
def test_agrees_with_mlx(mlx, device, code):
    agrees(mlx, code)


@pytest.mark.parametrize("code", INVALID)
def test_invalid_arguments(mlx, code):
    refuses_alike(mlx, code)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2,), (1009,), (1 << 19,), (3 * 5**7,), (300, 70), (33, 20, 19)], ids=str)
def test_large_transforms(device, kind, shape):
    x = evaluate(f"r(*{shape}, dtype='{'float32' if kind == 'rfft' else 'complex64'}')", mx)
    wanted = getattr(np.fft, kind + "n")(np.array(x).astype(float if kind == "rfft" else complex))
    same(getattr(fft, kind + "n")(x), wanted, atol=2e-6 * np.abs(wanted).max())


def test_istft_inverts_stft(device):
    x, window = mx.random.normal((2, 1000), key=mx.random.key(0)), mx.hanning(64)
    same(fft.istft(fft.stft(x, 64, window=window), window=window, length=1000), x, atol=1e-5)


@pytest.mark.parametrize("length", [1, 6, 7])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("kind", KINDS)
def test_transforms(kind, dtype, length):
    x = evaluate(f"r(3, 5, 2, dtype={dtype!r})", mx)
    for function in (
        lambda x: getattr(fft, kind)(x, length, 1),
        lambda x: getattr(fft, kind + "n")(x, (4, length), (0, 1), "ortho"),
    ):
        check_derivatives(function, x, step=1, tolerance=1e-5)
        check_vmap(function, x, tolerance=1e-5)


def test_transforms_of_short_time_transforms():
    for function, x in [(lambda x: fft.stft(x, 8), "r(2, 20)"), (fft.istft, "r(2, 5, 6, dtype='complex64')")]:
        check_derivatives(function, evaluate(x, mx), step=1, tolerance=1e-5)
        check_vmap(function, evaluate(x, mx), tolerance=1e-5)
