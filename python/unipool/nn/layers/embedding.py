"""The lookup table of token vectors."""

import unipool.core as mx
from unipool.nn.layers.base import Module
from unipool.nn.layers.quantized import QuantizedEmbedding


class Embedding(Module):
    """Maps each integer below `num_embeddings` to a learned vector of `dims` values."""

    def __init__(self, num_embeddings: int, dims: int) -> None:
        super().__init__()
        self.weight = mx.random.normal((num_embeddings, dims), scale=dims**-0.5)

    def _extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}"

    def __call__(self, x: mx.array) -> mx.array:
        return self["weight"][x]

    def as_linear(self, x: mx.array) -> mx.array:
        """Scores `x` against every vector, for an output layer tied to the table."""
        return x @ self["weight"].T

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Module:
        """Returns a `QuantizedEmbedding` that approximates it."""
        if quantize_input:
            raise ValueError("[Embedding] its input is integers, which cannot be quantized")
        return QuantizedEmbedding.from_embedding(self, group_size, bits, mode)
