"""What several layers need: initial weights and per-axis arguments."""

from collections.abc import Sequence

import unipool.core as mx

PerAxis = int | Sequence[int]


def uniform(fan_in: int, *shape: int) -> mx.array:
    """Weights drawn evenly from within `1 / sqrt(fan_in)` of zero."""
    bound = max(fan_in, 1) ** -0.5
    return mx.random.uniform(-bound, bound, shape)


def per_axis(layer: object, name: str, value: PerAxis, axes: int) -> tuple[int, ...]:
    """One integer for each spatial axis."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * axes
    if len(values) != axes or not all(hasattr(each, "__index__") for each in values):
        raise ValueError(f"[{type(layer).__name__}] {name} must be an integer or {axes} of them, not {value}")
    return values
