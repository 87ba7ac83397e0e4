"""Recurrent layers over inputs shaped `([batch,] length, features)`. They return the state at every step."""

from collections.abc import Callable

import unipool.core as mx
from unipool._unipool import _nn
from unipool.nn.layers._shared import uniform
from unipool.nn.layers.activations import tanh
from unipool.nn.layers.base import Module


class RNN(Module):
    """An Elman network: `h = nonlinearity(Wxh @ x + Whh @ h + bias)`, by default with `tanh`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[mx.array], mx.array] | None = None,
    ) -> None:
        super().__init__()
        self.nonlinearity = tanh if nonlinearity is None else nonlinearity
        if not callable(self.nonlinearity):
            raise ValueError(f"[RNN] nonlinearity must be callable, not {nonlinearity!r}")
        self.hidden_size = hidden_size
        self.Wxh = uniform(hidden_size, hidden_size, input_size)
        self.Whh = uniform(hidden_size, hidden_size, hidden_size)
        self.bias = uniform(hidden_size, hidden_size) if bias else None

    def _extra_repr(self) -> str:
        sizes = f"input_dims={self.Wxh.shape[1]}, hidden_size={self.hidden_size}"
        return f"{sizes}, nonlinearity={self.nonlinearity}, bias={self.bias is not None}"

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        return _nn.rnn(x, (self.Wxh, self.Whh), self.bias, hidden, self.nonlinearity)


class GRU(Module):
    """A gated recurrent unit. `Wx`, `Wh` and `b` stack the reset gate, the update gate and the candidate."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.Wx = uniform(hidden_size, 3 * hidden_size, input_size)
        self.Wh = uniform(hidden_size, 3 * hidden_size, hidden_size)
        self.b = uniform(hidden_size, 3 * hidden_size) if bias else None
        self.bhn = uniform(hidden_size, hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return f"input_dims={self.Wx.shape[1]}, hidden_size={self.hidden_size}, bias={self.b is not None}"

    def __call__(self, x: mx.array, hidden: mx.array | None = None) -> mx.array:
        return _nn.gru(x, (self.Wx, self.Wh), (self.b, self.bhn), hidden)


class LSTM(Module):
    """A long short-term memory, which returns the hidden states and the cell states.

    `Wx`, `Wh` and `bias` stack the input gate, the forget gate, the candidate and the output gate.
    """

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.Wx = uniform(hidden_size, 4 * hidden_size, input_size)
        self.Wh = uniform(hidden_size, 4 * hidden_size, hidden_size)
        self.bias = uniform(hidden_size, 4 * hidden_size) if bias else None

    def _extra_repr(self) -> str:
        return f"input_dims={self.Wx.shape[1]}, hidden_size={self.hidden_size}, bias={self.bias is not None}"

    def __call__(
        self, x: mx.array, hidden: mx.array | None = None, cell: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        return _nn.lstm(x, (self.Wx, self.Wh), self.bias, (hidden, cell))
