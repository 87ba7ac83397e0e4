"""Resampling of the spatial axes, one axis at a time."""

import math
from collections.abc import Sequence

import unipool.core as mx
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
        if axes < 1 or len(factors) != axes:
            raise ValueError(f"[Upsample] scale_factor {self.scale_factor} does not suit the shape {x.shape}")
        for axis, factor in enumerate(factors, 1):
            count = int(x.shape[axis] * factor)
            if count < 1:
                raise ValueError(f"[Upsample] scaling axis {axis} of {x.shape} by {factor} leaves nothing")
            x = (self._nearest if self.mode == "nearest" else self._interpolate)(x, axis, factor, count)
        return x

    def _nearest(self, x: mx.array, axis: int, factor: float, count: int) -> mx.array:
        if factor.is_integer():
            return mx.repeat(x, int(factor), axis)
        steps, spacing = mx.arange(count), x.shape[axis] / count
        places = mx.round((steps + 0.5) * spacing - 0.5) if spacing < 1 else steps * spacing
        return mx.take(x, places.astype(mx.int32), axis)

    def _interpolate(self, x: mx.array, axis: int, factor: float, count: int) -> mx.array:
        last = x.shape[axis] - 1
        if self.align_corners:
            places = mx.arange(count) * (last / max(count - 1, 1))
        else:
            places = (mx.arange(count) - (count - 1) / 2) / factor + last / 2
        stretch = max(1 / factor, 1.0) if self.antialias else 1.0
        reach = math.ceil(stretch * (1 if self.mode == "linear" else 2))
        taps = mx.floor(places).astype(mx.int32) + mx.arange(1 - reach, reach + 1)[:, None]
        weights = self._filter(mx.abs(taps - places) / stretch)
        if self.antialias:
            weights = weights * ((taps >= 0) & (taps <= last))
            weights = weights / weights.sum(axis=0)
        weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        return (mx.take(x, mx.clip(taps, 0, last), axis) * weights).sum(axis=axis)

    def _filter(self, distance: mx.array) -> mx.array:
        if self.mode == "linear":
            return mx.maximum(1 - distance, 0)
        a = -0.5 if self.antialias else -0.75
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return mx.where(distance <= 1, near, mx.where(distance < 2, far, 0))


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
