"""Transposed convolutions over inputs whose channels come last."""

import unipool.core as mx
from unipool.nn.layers._shared import PerAxis
from unipool.nn.layers.convolution import _Convolution


class _TransposedConvolution(_Convolution):
    _options = ("stride", "padding", "dilation", "output_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, bias, stride, padding, dilation, output_padding
        )


class ConvTranspose1d(_TransposedConvolution):
    """A transposed convolution of inputs shaped `(batch, length, channels)`."""

    _axes = 1

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv_transpose1d, x)


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution of inputs shaped `(batch, height, width, channels)`."""

    _axes = 2

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv_transpose2d, x)


class ConvTranspose3d(_TransposedConvolution):
    """A transposed convolution of inputs shaped `(batch, depth, height, width, channels)`."""

    _axes = 3

    def __call__(self, x: mx.array) -> mx.array:
        return self._convolve(mx.conv_transpose3d, x)
