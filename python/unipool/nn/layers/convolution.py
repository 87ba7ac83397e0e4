"""Convolutions over inputs whose channels come last."""

import math
from collections.abc import Callable
from typing import Any

import unipool.core as mx
from unipool.nn.layers._shared import PerAxis, per_axis, uniform
from unipool.nn.layers.base import Module


class _Convolution(Module):
    """`weight` is `(out_channels, *kernel_size, in_channels / groups)`; each option is an attribute."""

    _axes: int
    _options: tuple[str, ...]

    def __init__(
        self, inputs: int, outputs: int, kernel_size: PerAxis, bias: bool, *options: PerAxis
    ) -> None:
        super().__init__()
        for name, value in zip(self._options, options):
            plain = self._axes == 1 or name in ("dilation", "groups")
            setattr(self, name, value if plain else per_axis(self, name, value, self._axes))
        groups = getattr(self, "groups", 1)
        if groups < 1 or inputs % groups:
            raise ValueError(f"[{type(self).__name__}] {inputs} input channels do not make {groups} groups")
        kernel = per_axis(self, "kernel_size", kernel_size, self._axes)
        self.weight = uniform(inputs // groups * math.prod(kernel), outputs, *kernel, inputs // groups)
        if bias:
            self.bias = mx.zeros((outputs,))

    def _extra_repr(self) -> str:
        outputs, *kernel, inputs = self.weight.shape
        options = "".join(f"{name}={getattr(self, name)}, " for name in self._options)
        size = kernel[0] if self._axes == 1 else tuple(kernel)
        inputs *= getattr(self, "groups", 1)
        return f"{inputs}, {outputs}, kernel_size={size}, {options}bias={'bias' in self}"

    def _convolve(self, operation: Callable[..., Any], x: mx.array) -> mx.array:
        y = operation(x, self["weight"], **{name: getattr(self, name) for name in self._options})
        return y + self["bias"] if "bias" in self else y


class _GroupedConvolution(_Convolution):
    _options = ("stride", "padding", "dilation", "groups")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, stride, padding, dilation, groups)


class Conv1d(_GroupedConvolution):
    """A convolution of inputs shaped `(batch, length, channels)`."""

    _axes = 1

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv1d, x)


class Conv2d(_GroupedConvolution):
    """A convolution of inputs shaped `(batch, height, width, channels)`."""

    _axes = 2

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv2d, x)


class Conv3d(_Convolution):
    """A convolution of inputs shaped `(batch, depth, height, width, channels)`."""

    _axes = 3
    _options = ("stride", "padding", "dilation")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias, stride, padding, dilation)

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv3d, x)
