"""Layers whose parameters are divided among the processes of a group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import unipool.core as mx
from unipool.nn.layers._shared import uniform
from unipool.nn.layers.base import Module
from unipool.nn.layers.linear import Linear
from unipool.nn.layers.quantized import QuantizedLinear, _Quantized
from unipool.utils import tree_flatten, tree_map_with_path, tree_unflatten

# A number of equal parts, or where they meet: as indices, or as fractions of the axis.
_Segments = int | Sequence[int] | Sequence[float]


def _resolve(group: mx.distributed.Group | None) -> mx.distributed.Group:
    return mx.distributed.init() if group is None else group


def sum_gradients(group: mx.distributed.Group) -> Callable[[mx.array], mx.array]:
    """Returns the identity function, but with its gradient summed over `group`."""
    if group.size() == 1:
        return lambda x: x
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda x, cotangent, output: mx.distributed.all_sum(cotangent, group=group))
    return identity


def _share(weight: mx.array, axis: int, segments: Any, group: mx.distributed.Group) -> mx.array:
    """This process's slice of each segment."""
    if not isinstance(segments, int):
        segments = [round(at * weight.shape[axis]) if isinstance(at, float) else at for at in segments]
    parts = [mx.split(part, group.size(), axis)[group.rank()] for part in mx.split(weight, segments, axis)]
    return mx.contiguous(mx.concatenate(parts, axis))


def _splits_outputs(sharding: str) -> bool:
    if sharding not in ("all-to-sharded", "sharded-to-all"):
        raise ValueError(f"sharding must be 'all-to-sharded' or 'sharded-to-all', not {sharding!r}")
    return sharding == "all-to-sharded"


def _shares(module: Module, sharding: Any, segments: _Segments, group: mx.distributed.Group) -> Any:
    """This process's part of the parameters."""
    by_outputs = not callable(sharding) and _splits_outputs(sharding)

    def share(path: str, weight: mx.array) -> mx.array:
        is_bias = path.endswith("bias")
        if callable(sharding):
            choice = sharding(path, weight)
            if choice is None:
                return weight
            axis, parts = choice if isinstance(choice, tuple) else (choice, 1)
            return _share(weight, axis, parts, group)
        if by_outputs:
            return _share(weight, -1 if is_bias else max(weight.ndim - 2, 0), segments, group)
        if is_bias:
            return weight
        cuts = segments
        if "scales" in module and not isinstance(cuts, int):
            # Indices count inputs, of which packed weights and scales each hold several a column.
            inputs = module.scales.shape[-1] * module.group_size
            cuts = [at if isinstance(at, float) else at / inputs for at in cuts]
        return _share(weight, -1, cuts, group)

    return tree_map_with_path(share, module.parameters())


def shard_inplace(
    module: Module,
    sharding: str | Callable[[str, mx.array], Any],
    *,
    segments: _Segments = 1,
    group: mx.distributed.Group | None = None,
) -> None:
    """Replaces the parameters with this process's part of them. Communication is left to the module.

    `sharding` is "all-to-sharded", "sharded-to-all", or a function of a path and a parameter that returns
    the axis to divide, `(axis, segments)` or `None`. Each of the `segments` of a fused matrix is divided.
    """
    module.update(_shares(module, sharding, segments, _resolve(group)))


def shard_linear(
    module: Module, sharding: str, *, segments: _Segments = 1, group: mx.distributed.Group | None = None
) -> Module:
    """Returns this process's part of a `Linear` or `QuantizedLinear`, as a layer that communicates."""
    by_outputs = _splits_outputs(sharding)
    if isinstance(module, QuantizedLinear):
        quantized = QuantizedAllToShardedLinear if by_outputs else QuantizedShardedToAllLinear
        return quantized.from_quantized_linear(module, segments=segments, group=group)
    plain = AllToShardedLinear if by_outputs else ShardedToAllLinear
    return plain.from_linear(module, segments=segments, group=group)


class _Sharded(Module):
    """What sharded layers share; `_multiply` applies this process's part of the matrix."""

    _sharding: str

    def _join(self, inputs: int, outputs: int, group: mx.distributed.Group | None) -> tuple[int, int]:
        """Returns the shape of this process's part."""
        self.group = _resolve(group)
        size, by_outputs = self.group.size(), _splits_outputs(self._sharding)
        divided = outputs if by_outputs else inputs
        if divided % size:
            raise ValueError(
                f"[{type(self).__name__}] {divided} features do not divide among {size} processes"
            )
        return (outputs // size, inputs) if by_outputs else (outputs, inputs // size)

    def _describe(self, rows: int, columns: int) -> str:
        size = self.group.size()
        inputs, outputs = (
            (columns, rows * size) if _splits_outputs(self._sharding) else (columns * size, rows)
        )
        return f"input_dims={inputs}, output_dims={outputs}, bias={'bias' in self}"

    def __call__(self, x: mx.array) -> mx.array:
        if self._sharding == "all-to-sharded":
            y = self._multiply(sum_gradients(self.group)(x))
        else:
            y = mx.distributed.all_sum(self._multiply(x), group=self.group)
        return y + self["bias"] if "bias" in self else y


class _ShardedLinear(_Sharded):
    def __init__(
        self, input_dims: int, output_dims: int, bias: bool = True, group: mx.distributed.Group | None = None
    ) -> None:
        super().__init__()
        rows, columns = self._join(input_dims, output_dims, group)
        self.weight = uniform(input_dims, rows, columns)
        if bias:
            # Where every process adds it to one result, they cannot each draw their own.
            is_common = self.group.size() > 1 and not _splits_outputs(self._sharding)
            self.bias = mx.zeros((rows,)) if is_common else uniform(input_dims, rows)

    def _extra_repr(self) -> str:
        return self._describe(*self.weight.shape)

    def _multiply(self, x: mx.array) -> mx.array:
        return x @ self["weight"].T

    @classmethod
    def from_linear(
        cls,
        linear_layer: Linear | Module,
        *,
        segments: _Segments = 1,
        group: mx.distributed.Group | None = None,
    ) -> Self:
        """This process's part of a `Linear`."""
        outputs, inputs = linear_layer.weight.shape
        layer = cls(inputs, outputs, "bias" in linear_layer, group)
        return layer.update(_shares(linear_layer, cls._sharding, segments, layer.group))


class AllToShardedLinear(_ShardedLinear):
    """A `Linear` of which each process computes some outputs, from the whole input."""

    _sharding = "all-to-sharded"


class ShardedToAllLinear(_ShardedLinear):
    """A `Linear` of which each process takes some inputs, and all get the whole output."""

    _sharding = "sharded-to-all"


class _ShardedQuantizedLinear(_Sharded, _Quantized):
    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int = 64,
        bits: int = 4,
        mode: str = "affine",
        group: mx.distributed.Group | None = None,
    ) -> None:
        super().__init__(group_size, bits, mode)
        rows, columns = self._join(input_dims, output_dims, group)
        self._pack(uniform(input_dims, rows, columns))
        if bias:
            self.bias = mx.zeros((rows,))
        self.freeze()

    def _never_trained(self) -> list[str]:
        return self._own_keys()

    def _extra_repr(self) -> str:
        rows, words = self.weight.shape
        return f"{self._describe(rows, words * 32 // self.bits)}, {self._format_repr()}"

    @classmethod
    def from_quantized_linear(
        cls,
        quantized_linear_layer: Module,
        *,
        segments: _Segments = 1,
        group: mx.distributed.Group | None = None,
    ) -> Self:
        """This process's part of a `QuantizedLinear`."""
        whole = quantized_linear_layer
        outputs, words = whole.weight.shape
        layer = cls(
            words * 32 // whole.bits,
            outputs,
            "bias" in whole,
            whole.group_size,
            whole.bits,
            whole.mode,
            group,
        )
        return layer.update(_shares(whole, cls._sharding, segments, layer.group))


class QuantizedAllToShardedLinear(_ShardedQuantizedLinear):
    """An `AllToShardedLinear` with a quantized matrix. Its parameters stay frozen."""

    _sharding = "all-to-sharded"


class QuantizedShardedToAllLinear(_ShardedQuantizedLinear):
    """A `ShardedToAllLinear` with a quantized matrix. Its parameters stay frozen."""

    _sharding = "sharded-to-all"


class FullyShardedModule(Module):
    """Keeps only this process's rows of each parameter of `module`, and gathers them for each call.

    Gradients are averaged over the group and arrive divided in the same way. Gathered parameters are cast
    to `compute_dtype`, if given.
    """

    def __init__(
        self, module: Module, group: mx.distributed.Group | None = None, compute_dtype: mx.Dtype | None = None
    ) -> None:
        super().__init__()
        group = _resolve(group)
        # Modules inside that are already sharded gather their own parameters.
        own = module.filter_and_map(
            lambda m, k, v: m.valid_parameter_filter(m, k, v) and not isinstance(v, FullyShardedModule)
        )
        whole = dict(tree_flatten(own))
        for path, weight in whole.items():
            if weight.ndim == 0 or len(weight) % group.size():
                raise ValueError(
                    f"[fully_shard] {path}, of shape {weight.shape}, has no {group.size()} equal parts"
                )
        module.update(
            tree_unflatten({path: _share(weight, 0, 1, group) for path, weight in whole.items()}),
            strict=False,
        )
        self.module = module
        self._paths = frozenset(whole)
        self._gather = _gatherer(group, compute_dtype)

    def _extra_repr(self) -> str:
        return f"num_sharded_params={len(self._paths)}"

    def _with_whole_parameters(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shares = [pair for pair in tree_flatten(self.module.parameters()) if pair[0] in self._paths]
        self.module.update(
            tree_unflatten([(path, self._gather(part)) for path, part in shares]), strict=False
        )
        try:
            return function(*args, **kwargs)
        finally:
            self.module.update(tree_unflatten(shares), strict=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_whole_parameters(self.module, *args, **kwargs)

    def as_linear(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `as_linear` of the module inside, an embedding."""
        return self._with_whole_parameters(self.module.as_linear, *args, **kwargs)


def _gatherer(group: mx.distributed.Group, dtype: mx.Dtype | None) -> Callable[[mx.array], mx.array]:
    @mx.custom_function
    def gather(part: mx.array) -> mx.array:
        if dtype is not None and mx.issubdtype(part.dtype, mx.floating):
            part = part.astype(dtype)
        return mx.distributed.all_gather(part, group=group)

    @gather.vjp
    def scatter(part: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        return mx.distributed.sum_scatter(cotangent, group=group).astype(part.dtype) / group.size()

    return gather


def fully_shard(
    module: Module, *, group: mx.distributed.Group | None = None, compute_dtype: mx.Dtype | None = None
) -> Module:
    """Returns `module` as a `FullyShardedModule`, or itself if it is one or the group has one process."""
    if isinstance(module, FullyShardedModule) or _resolve(group).size() == 1:
        return module
    return FullyShardedModule(module, group, compute_dtype)
