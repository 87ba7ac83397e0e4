"""Evaluates one expression with unipool and with real MLX, and compares what comes of it."""

import numpy as np

import unipool.core as mx
from support import to_numpy


def evaluate(code, library):
    """In `code`, `r(*shape, dtype=)` is a seeded random array; `linalg` and `fft` are the modules."""
    rng = np.random.default_rng(0)

    def r(*shape, dtype="float32"):
        values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype == "complex64" else 0)
        return library.array(np.asarray(values * (3 if "int" in dtype else 1))).astype(
            getattr(library, dtype)
        )

    def positive(*shape):
        a = r(*shape)
        return a @ a.swapaxes(-1, -2) + library.eye(shape[-1])

    names = {"mx": library, "linalg": library.linalg, "fft": library.fft, "r": r, "positive": positive}
    return eval(f"({code})", {**names, "inf": np.inf})


def agrees(mlx, code, values=True):
    ours, theirs = evaluate(code, mx), evaluate(code, mlx.core)
    assert isinstance(ours, tuple) == isinstance(theirs, tuple)
    for got, want in zip(*(r if isinstance(r, tuple) else (r,) for r in (ours, theirs)), strict=True):
        assert (got.shape, str(got.dtype).rpartition(".")[2]) == (
            want.shape,
            str(want.dtype).rpartition(".")[2],
        )
        if values:
            tolerance, want = (3e-2 if got.itemsize == 2 else 1e-4), to_numpy(want)
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(to_numpy(got), want, rtol=0, atol=tolerance * scale)


def refuses_alike(mlx, code):
    """Both raise the same type of exception, at the call."""
    kinds = []
    for library in (mx, mlx.core):
        try:
            evaluate(code, library)
        except Exception as error:
            kinds.append(type(error))
    assert len(kinds) == 2 and issubclass(*kinds), kinds


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]
