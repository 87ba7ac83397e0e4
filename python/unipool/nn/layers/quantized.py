"""Layers whose weights are quantized, and the conversion of a model to them."""

from collections.abc import Callable
from typing import Any, Self

import unipool.core as mx
from unipool.nn.layers._shared import uniform
from unipool.nn.layers.base import Module
from unipool.utils import tree_map_with_path

# The group size and bits of each mode.
_DEFAULTS = {"affine": (64, 4), "mxfp4": (32, 4), "nvfp4": (16, 4), "mxfp8": (32, 8)}


def quantize(
    model: Module,
    group_size: int | None = None,
    bits: int | None = None,
    *,
    mode: str = "affine",
    quantize_input: bool = False,
    class_predicate: Callable[[str, Module], bool | dict[str, Any]] | None = None,
) -> None:
    """Replaces the leaf modules that have a `to_quantized` method with its result.

    `class_predicate(path, module)` chooses instead: it returns a bool, or the arguments of `to_quantized`.
    """

    def convert(path: str, module: Module) -> Module:
        choice = class_predicate(path, module) if class_predicate else hasattr(module, "to_quantized")
        if not choice:
            return module
        if not hasattr(module, "to_quantized"):
            raise ValueError(f"[quantize] {path} is a {type(module).__name__}, which has no to_quantized")
        if isinstance(choice, dict):
            options = dict(choice)
        elif isinstance(choice, bool):
            options = {"group_size": group_size, "bits": bits, "mode": mode, "quantize_input": quantize_input}
        else:
            raise ValueError(f"[quantize] class_predicate must return a bool or a dict, not {choice!r}")
        if not options.get("quantize_input"):
            options.pop("quantize_input", None)  # Layers of other packages need not know this argument.
        return module.to_quantized(**options)

    model.update_modules(tree_map_with_path(convert, model.leaf_modules(), is_leaf=Module.is_module))


class _Quantized(Module):
    """A matrix held as `weight`, `scales` and, in the affine mode, `biases`."""

    def __init__(self, group_size: int | None, bits: int | None, mode: str) -> None:
        super().__init__()
        if mode not in _DEFAULTS:
            raise ValueError(f"[{type(self).__name__}] mode must be one of {list(_DEFAULTS)}, not {mode!r}")
        self.group_size = group_size or _DEFAULTS[mode][0]
        self.bits = bits or _DEFAULTS[mode][1]
        self.mode = mode

    def _format(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def _format_repr(self) -> str:
        return f"group_size={self.group_size}, bits={self.bits}, mode={self.mode}"

    def _pack(self, matrix: mx.array) -> None:
        self.weight, self.scales, *biases = mx.quantize(matrix, **self._format())
        self.biases = biases[0] if biases else None

    def _multiply(self, x: mx.array) -> mx.array:
        weight, scales, biases = self["weight"], self["scales"], self.get("biases")
        return mx.quantized_matmul(x, weight, scales, biases, True, self.group_size, self.bits, self.mode)


class QuantizedEmbedding(_Quantized):
    """An `Embedding` with a quantized, frozen table."""

    def __init__(
        self,
        num_embeddings: int,
        dims: int,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> None:
        super().__init__(group_size, bits, mode)
        self._pack(mx.random.normal((num_embeddings, dims), scale=dims**-0.5))
        self.num_embeddings = num_embeddings
        self.dims = dims
        self.freeze()

    def _extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.dims}, {self._format_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        biases = self["biases"][x] if "biases" in self else None
        return mx.dequantize(self["weight"][x], self["scales"][x], biases, **self._format())

    def as_linear(self, x: mx.array) -> mx.array:
        """Scores `x` against every vector, for an output layer tied to the table."""
        return self._multiply(x)

    @classmethod
    def from_embedding(
        cls,
        embedding_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> Self:
        """Quantizes an `Embedding`."""
        rows, dims = embedding_layer.weight.shape
        layer = cls(rows, dims, group_size, bits, mode)
        layer._pack(embedding_layer.weight)
        return layer


class QuantizedLinear(_Quantized):
    """A `Linear` with a quantized matrix. Its parameters are frozen."""

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> None:
        super().__init__(group_size, bits, mode)
        self._pack(uniform(input_dims, output_dims, input_dims))
        if bias:
            self.bias = mx.zeros((output_dims,))
        self.freeze()

    def _extra_repr(self) -> str:
        outputs, words = self.weight.shape
        sizes = f"input_dims={words * 32 // self.bits}, output_dims={outputs}"
        return f"{sizes}, bias={'bias' in self}, {self._format_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        # `_multiply` and `self.get` would make this call a fifth slower.
        weight, scales, biases = self["weight"], self["scales"], dict.get(self, "biases")
        y = mx.quantized_matmul(x, weight, scales, biases, True, self.group_size, self.bits, self.mode)
        return y + self["bias"] if "bias" in self else y

    @classmethod
    def from_linear(
        cls,
        linear_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> Self:
        """Quantizes a `Linear`."""
        outputs, inputs = linear_layer.weight.shape
        layer = cls(inputs, outputs, False, group_size, bits, mode)
        layer._pack(linear_layer.weight)
        if "bias" in linear_layer:
            layer.bias = linear_layer.bias
        return layer


class QQLinear(_Quantized):
    """A linear map, without a bias, that quantizes its input as well as its matrix.

    In training mode the matrix is kept unquantized, so that it can be learned; `eval()` packs it.
    """

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "nvfp4",
    ) -> None:
        super().__init__(group_size, bits, mode)
        if mode not in ("nvfp4", "mxfp8"):
            raise ValueError(f"[QQLinear] inputs can be quantized only as nvfp4 or mxfp8, not {mode!r}")
        self.weight = uniform(input_dims, output_dims, input_dims)

    def _extra_repr(self) -> str:
        outputs, columns = self.weight.shape
        inputs = columns * 32 // self.bits if "scales" in self else columns
        return f"input_dims={inputs}, output_dims={outputs}, {self._format_repr()}"

    def quantize(self) -> None:
        """Packs the matrix, unless it is packed."""
        if "scales" not in self:
            self._pack(self.weight)

    def dequantize(self) -> None:
        """Unpacks the matrix, if it is packed."""
        if "scales" in self:
            self.weight = mx.dequantize(self.weight, self.pop("scales"), **self._format())

    def _set_training_mode(self, mode: bool) -> None:
        super()._set_training_mode(mode)
        (self.dequantize if mode else self.quantize)()

    def __call__(self, x: mx.array) -> mx.array:
        return mx.qqmm(x, self["weight"], self.get("scales"), **self._format())

    @classmethod
    def from_linear(
        cls, linear_layer: Module, group_size: int | None = None, bits: int | None = None, mode: str = "nvfp4"
    ) -> Self:
        """Converts a `Linear` that has no bias."""
        outputs, inputs = linear_layer.weight.shape
        layer = cls(inputs, outputs, group_size, bits, mode)
        if "bias" in linear_layer:
            raise NotImplementedError("[QQLinear] a layer with a bias cannot be converted")
        layer.weight = linear_layer.weight
        return layer.train(linear_layer.training)
