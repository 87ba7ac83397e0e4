"""Resampling of the spatial axes."""

from collections.abc import Sequence

import unipool.core as mx
from unipool._unipool import _nn
from unipool.nn.layers.base import Module


class Upsample(Module):
    """Resizes the axes between the batch and the channels by `scale_factor`: one number, or one an axis.

    `mode` is "nearest", "linear" or "cubic". `align_corners` maps the first and last samples onto each
    other. `antialias` widens the filter when shrinking, and gives "cubic" the coefficient -0.5 for -0.75.
    """

    def __init__(
        self,
        scale_factor: float | Sequence[float],
        mode: str = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        if mode not in ("nearest", "linear", "cubic"):
            raise ValueError(f"[Upsample] mode must be 'nearest', 'linear' or 'cubic', not {mode!r}")
        if antialias and (mode == "nearest" or align_corners):
            raise ValueError("[Upsample] antialias goes with neither mode 'nearest' nor align_corners")
        self.scale_factor = (
            tuple(map(float, scale_factor)) if isinstance(scale_factor, Sequence) else float(scale_factor)
        )
        self.mode = mode
        self.align_corners = align_corners
        self.antialias = antialias

    def _extra_repr(self) -> str:
        options = f"mode={self.mode!r}, align_corners={self.align_corners}"
        return f"scale_factor={self.scale_factor}, {options}" + ", antialias=True" * self.antialias

    def __call__(self, x: mx.array) -> mx.array:
        axes = x.ndim - 2
        factors = self.scale_factor if isinstance(self.scale_factor, tuple) else (self.scale_factor,) * axes
        return _nn.upsample(x, factors, self.mode, bool(self.align_corners), bool(self.antialias))


def upsample_nearest(x: mx.array, scale_factor: Sequence[float]) -> mx.array:
    """`Upsample` in the mode "nearest", as a function."""
    return Upsample(scale_factor, "nearest")(x)


def upsample_linear(
    x: mx.array, scale_factor: Sequence[float], align_corners: bool = False, antialias: bool = False
) -> mx.array:
    """`Upsample` in the mode "linear", as a function."""
    return Upsample(scale_factor, "linear", align_corners, antialias)(x)


def upsample_cubic(
    x: mx.array, scale_factor: Sequence[float], align_corners: bool = False, antialias: bool = False
) -> mx.array:
    """`Upsample` in the mode "cubic", as a function."""
    return Upsample(scale_factor, "cubic", align_corners, antialias)(x)
