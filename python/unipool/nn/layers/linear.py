"""Affine and bilinear maps."""

from typing import Any

import unipool.core as mx
from unipool.nn.layers._shared import uniform
from unipool.nn.layers.base import Module
from unipool.nn.layers.quantized import QQLinear, QuantizedLinear


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, x: Any) -> Any:
        return x


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape `(output_dims, input_dims)`."""

    def __init__(self, input_dims: int, output_dims: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = uniform(input_dims, output_dims, input_dims)
        if bias:
            self.bias = uniform(input_dims, output_dims)

    def _extra_repr(self) -> str:
        return f"input_dims={self.weight.shape[1]}, output_dims={self.weight.shape[0]}, bias={'bias' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        if "bias" in self:
            return mx.addmm(self["bias"], x, self["weight"].T)
        return x @ self["weight"].T

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Module:
        """Returns a `QuantizedLinear` that approximates it, or with `quantize_input` a `QQLinear`."""
        return (QQLinear if quantize_input else QuantizedLinear).from_linear(self, group_size, bits, mode)


class Bilinear(Module):
    """`y[i] = x2 @ weight[i] @ x1 + bias[i]`; `weight` is `(output_dims, input2_dims, input1_dims)`."""

    def __init__(self, input1_dims: int, input2_dims: int, output_dims: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = uniform(input1_dims, output_dims, input2_dims, input1_dims)
        if bias:
            self.bias = uniform(input1_dims, output_dims)

    def _extra_repr(self) -> str:
        outputs, second, first = self.weight.shape
        return f"input1_dims={first}, input2_dims={second}, output_dims={outputs}, bias={'bias' in self}"

    def __call__(self, x1: mx.array, x2: mx.array) -> mx.array:
        partial = mx.unflatten(x1 @ self.weight.flatten(0, 1).T, -1, self.weight.shape[:2])
        y = (partial @ x2[..., None]).squeeze(-1)
        return y + self.bias if "bias" in self else y
