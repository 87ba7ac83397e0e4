"""Layers that zero values at random while training."""

import unipool.core as mx
from unipool._unipool import _nn
from unipool.nn.layers.base import Module


class _Dropout(Module):
    _spatial_axes = 0

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"[{type(self).__name__}] p must be in [0, 1), not {p}")
        self._p_1 = 1 - p

    def _extra_repr(self) -> str:
        return f"p={1 - self._p_1}"

    def __call__(self, x: mx.array) -> mx.array:
        axes = self._spatial_axes
        if axes and x.ndim not in (axes + 1, axes + 2):
            raise ValueError(f"[{type(self).__name__}] needs {axes + 1} or {axes + 2} axes, not {x.shape}")
        if self._p_1 == 1 or not self.training:
            return x
        return _nn.dropout(x, 1 - self._p_1, axes)


class Dropout(_Dropout):
    """Zeroes each value with probability `p`, and scales the rest to keep the mean."""


class Dropout2d(_Dropout):
    """Like `Dropout`, for whole channels of inputs shaped `([batch,] height, width, channels)`."""

    _spatial_axes = 2


class Dropout3d(_Dropout):
    """Like `Dropout`, for whole channels of inputs shaped `([batch,] depth, height, width, channels)`."""

    _spatial_axes = 3
