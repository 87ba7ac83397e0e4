"""Pooling over the spatial axes of inputs whose channels come last."""

import operator
from collections.abc import Sequence

import unipool.core as mx
from unipool._unipool import _adaptive_pool, _window_pool
from unipool.nn.layers._shared import PerAxis, per_axis
from unipool.nn.layers.base import Module


def _check_axes(layer: Module, x: mx.array, spatial: int) -> None:
    if x.ndim != spatial + 2:
        raise ValueError(f"[{type(layer).__name__}] needs {spatial + 2} axes, not the shape {x.shape}")


class _Pool(Module):
    _axes: int
    _averages: bool

    def __init__(self, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0) -> None:
        super().__init__()
        self._kernel_size = per_axis(self, "kernel_size", kernel_size, self._axes)
        self._stride = self._kernel_size if stride is None else per_axis(self, "stride", stride, self._axes)
        self._padding = per_axis(self, "padding", padding, self._axes)
        if min(self._kernel_size + self._stride) < 1 or min(self._padding) < 0:
            rule = "kernel_size and stride must be positive, and padding not negative"
            raise ValueError(f"[{type(self).__name__}] {rule}: {self._extra_repr()}")

    def _extra_repr(self) -> str:
        return f"kernel_size={self._kernel_size}, stride={self._stride}, padding={self._padding}"

    def __call__(self, x: mx.array) -> mx.array:
        _check_axes(self, x, self._axes)
        return _window_pool(x, self._averages, self._kernel_size, self._stride, self._padding)


class MaxPool1d(_Pool):
    """The maximum of each window of inputs shaped `(batch, length, channels)`."""

    _axes = 1
    _averages = False


class MaxPool2d(_Pool):
    """The maximum of each window of inputs shaped `(batch, height, width, channels)`."""

    _axes = 2
    _averages = False


class MaxPool3d(_Pool):
    """The maximum of each window of inputs shaped `(batch, depth, height, width, channels)`."""

    _axes = 3
    _averages = False


class AvgPool1d(_Pool):
    """The mean of each window of inputs shaped `(batch, length, channels)`."""

    _axes = 1
    _averages = True


class AvgPool2d(_Pool):
    """The mean of each window of inputs shaped `(batch, height, width, channels)`."""

    _axes = 2
    _averages = True


class AvgPool3d(_Pool):
    """The mean of each window of inputs shaped `(batch, depth, height, width, channels)`."""

    _axes = 3
    _averages = True


class _AdaptivePool(Module):
    _axes: int
    _averages: bool

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * self._axes
        if len(sizes) != self._axes or not all(size is None or operator.index(size) > 0 for size in sizes):
            rule = f"output_size must be a positive integer, or {self._axes} of them or None"
            raise ValueError(f"[{type(self).__name__}] {rule}, not {output_size!r}")
        self._output_size = sizes

    def _extra_repr(self) -> str:
        return f"output_size={self._output_size}"

    def __call__(self, x: mx.array) -> mx.array:
        _check_axes(self, x, self._axes)
        lengths = [own if size is None else size for size, own in zip(self._output_size, x.shape[1:])]
        return _adaptive_pool(x, self._averages, lengths)


class AdaptiveMaxPool1d(_AdaptivePool):
    """The maxima of `output_size` windows over inputs shaped `(batch, length, channels)`."""

    _axes = 1
    _averages = False


class AdaptiveMaxPool2d(_AdaptivePool):
    """The maxima of `output_size` windows over inputs shaped `(batch, height, width, channels)`."""

    _axes = 2
    _averages = False


class AdaptiveMaxPool3d(_AdaptivePool):
    """The maxima of `output_size` windows over inputs shaped `(batch, depth, height, width, channels)`."""

    _axes = 3
    _averages = False


class AdaptiveAvgPool1d(_AdaptivePool):
    """The means of `output_size` windows over inputs shaped `(batch, length, channels)`."""

    _axes = 1
    _averages = True


class AdaptiveAvgPool2d(_AdaptivePool):
    """The means of `output_size` windows over inputs shaped `(batch, height, width, channels)`."""

    _axes = 2
    _averages = True


class AdaptiveAvgPool3d(_AdaptivePool):
    """The means of `output_size` windows over inputs shaped `(batch, depth, height, width, channels)`."""

    _axes = 3
    _averages = True
