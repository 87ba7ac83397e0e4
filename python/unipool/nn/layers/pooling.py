"""Pooling over the spatial axes of inputs whose channels come last."""

import unipool.core as mx
from unipool.nn.layers._shared import PerAxis, per_axis
from unipool.nn.layers.base import Module


def _lowest(dtype: mx.Dtype) -> float:
    if dtype == mx.bool_:
        return False
    return mx.iinfo(dtype).min if mx.issubdtype(dtype, mx.integer) else -mx.inf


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
        if x.ndim != self._axes + 2:
            raise ValueError(f"[{type(self).__name__}] needs {self._axes + 2} axes, not the shape {x.shape}")
        if any(self._padding):
            widths = [(width, width) for width in (0, *self._padding, 0)]
            x = mx.pad(x, widths, constant_values=0 if self._averages else _lowest(x.dtype))
        reduce = mx.mean if self._averages else mx.max
        return reduce(self._windows(x), axis=tuple(range(2, 2 * self._axes + 1, 2)))

    def _windows(self, x: mx.array) -> mx.array:
        """A view in which each spatial axis is two: the window, then the place in it."""
        shape, strides, step = [x.shape[-1]], [1], x.shape[-1]
        for length, size, stride in reversed(list(zip(x.shape[1:], self._kernel_size, self._stride))):
            shape = [max((length - size) // stride + 1, 0), size, *shape]
            strides = [step * stride, step, *strides]
            step *= length
        if self._stride != self._kernel_size:
            return mx.as_strided(x, [len(x), *shape], [step, *strides])
        # Windows that tile the input are a reshape, whose gradient needs no scatter.
        covered = [slice(count * size) for count, size in zip(shape[::2], self._kernel_size)]
        return x[:, *covered].reshape(len(x), *shape)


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
