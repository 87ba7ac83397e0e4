"""The function transforms as Python sees them: which arguments they act on, and how trees are matched."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, ParamSpec, Self, TypeVar

from unipool import _unipool as core

P = ParamSpec("P")
R = TypeVar("R")


class _Transformed:
    """A function made from `fun`, with its name and docstring. As in MLX, it never binds as a method."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        if not callable(fun):
            raise TypeError(f"a transform takes a function, not {type(fun).__name__}")
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> str:
        return getattr(self, "__qualname__", type(self).__name__)


def _copied(tree: Any) -> Any:
    """The same leaves in new containers of the same types."""
    if isinstance(tree, tuple):
        children = [_copied(child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)
    if isinstance(tree, (list, dict)):
        tree = copy.copy(tree)
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            tree[key] = _copied(tree[key])
    return tree


def _told_apart(arguments: list[Any], chosen: list[int]) -> list[Any]:
    """The arguments, with a copy for each that is the very container that one at `chosen` is."""
    for place in chosen:
        tree = arguments[place]
        if isinstance(tree, (list, tuple, dict)):
            arguments = [
                _copied(other) if other is tree and at != place else other
                for at, other in enumerate(arguments)
            ]
    return arguments


class _Gradient(_Transformed):
    def __init__(self, fun: Callable[..., Any], argnums: Any, argnames: Any, with_value: bool) -> None:
        super().__init__(fun)
        self._with_value = with_value
        self._names = [argnames] if isinstance(argnames, str) else list(argnames)
        if argnums is None:
            argnums = [] if self._names else [0]
        self._places = sorted(argnums if isinstance(argnums, Iterable) else [argnums])
        if not self._places and not self._names:
            raise ValueError("[grad] argnums and argnames name no argument")
        if len(set(self._places)) < len(self._places) or min(self._places, default=0) < 0:
            raise ValueError(f"[grad] argnums must be distinct and not negative: {argnums}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        places, names = self._places, self._names
        missing = [place for place in places if place >= len(args)] + [n for n in names if n not in kwargs]
        if missing:
            raise ValueError(f"[grad] the call has no argument {missing[0]!r} to take the gradient by")
        # The arrays in the chosen trees are swapped in place, so that a module stays the object that it is.
        chosen_at = places + [len(args) + list(kwargs).index(name) for name in names]
        arguments = _told_apart([*args, *kwargs.values()], chosen_at)
        chosen = [arguments[at] for at in chosen_at]

        def call() -> Any:
            for at, tree in zip(chosen_at, chosen):
                arguments[at] = tree
            return self._fun(*arguments[: len(args)], **dict(zip(kwargs, arguments[len(args) :])))

        def unshare() -> None:
            chosen[:] = _copied(chosen)

        value, trees = core._value_and_grad(call, chosen, unshare)
        gradients = trees[0] if len(places) == 1 else tuple(trees[: len(places)]) or None
        if names:
            gradients = gradients, dict(zip(names, trees[len(places) :]))
        if self._with_value:
            return value, gradients
        if isinstance(value, tuple):
            raise ValueError("[grad] the function must return only its loss; value_and_grad takes a tuple")
        return gradients


def grad(
    fun: Callable[P, Any], argnums: int | Sequence[int] | None = None, argnames: str | Sequence[str] = ()
) -> Callable[P, Any]:
    """Returns the gradient of `fun`, whose result has no axes, by arguments that are trees of arrays.

    They are those at `argnums`, by default the first; several give a tuple. With `argnames`, the result is
    a pair of that and a dict for those keyword arguments.
    """
    return _Gradient(fun, argnums, argnames, with_value=False)


def value_and_grad(
    fun: Callable[P, R], argnums: int | Sequence[int] | None = None, argnames: str | Sequence[str] = ()
) -> Callable[P, tuple[R, Any]]:
    """Like `grad`, but gives what `fun` returns too, which may be a tuple that starts with the loss."""
    return _Gradient(fun, argnums, argnames, with_value=True)


def _leaves(prefix: Any, tree: Any) -> list[tuple[Any, Any]]:
    """Each leaf of `tree`, after the leaf of `prefix` that is at or above its place."""
    if not isinstance(tree, (list, tuple, dict)):
        if isinstance(prefix, (list, tuple, dict)):
            raise ValueError(f"{prefix!r} has more levels than the tree that it describes")
        return [(prefix, tree)]
    keys = tree.keys() if isinstance(tree, dict) else range(len(tree))
    if not isinstance(prefix, (list, tuple, dict)):
        return [pair for key in keys for pair in _leaves(prefix, tree[key])]
    own_keys = prefix.keys() if isinstance(prefix, dict) else range(len(prefix))
    if keys != own_keys or isinstance(prefix, list) != isinstance(tree, list):
        raise ValueError(f"{prefix!r} is not a prefix of a {type(tree).__name__} with the keys {list(keys)}")
    return [pair for key in keys for pair in _leaves(prefix[key], tree[key])]


def _axes(prefix: Any, tree: Any) -> list[int | None]:
    """The axis of each array of `tree`."""
    pairs = _leaves(prefix, tree)
    for axis, leaf in pairs:
        if axis is not None and not (isinstance(axis, int) and isinstance(leaf, core.array)):
            raise ValueError(f"[vmap] cannot map over axis {axis!r} of a {type(leaf).__name__}")
    return [axis for axis, leaf in pairs if isinstance(leaf, core.array)]


def _is_single(axes: Any) -> bool:
    return isinstance(axes, tuple) and len(axes) == 1


class _Mapped(_Transformed):
    def __init__(self, fun: Callable[..., Any], in_axes: Any, out_axes: Any) -> None:
        super().__init__(fun)
        self._in_axes, self._out_axes = in_axes, out_axes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise TypeError(f"[vmap] keyword arguments cannot be mapped over: {', '.join(kwargs)}")
        in_axes, out_axes = self._in_axes, self._out_axes
        arrays, arguments = core._flatten(args)
        results = []

        def one(members: list[core.array]) -> tuple[list[core.array], list[int | None]]:
            result = self._fun(*arguments(members))
            outputs, structure = core._flatten(result)
            results.append(structure)
            unwrap = _is_single(out_axes) and not _is_single(result)
            return outputs, _axes(out_axes[0] if unwrap else out_axes, result)

        sole = len(args) == 1 and not _is_single(in_axes)
        mapped = core._vmap(one, arrays, _axes(in_axes, args[0] if sole else args))
        return results[0](mapped)


def vmap(fun: Callable[P, R], in_axes: Any = 0, out_axes: Any = 0) -> Callable[P, R]:
    """Returns `fun` applied along an axis of its arguments, with the results stacked along another.

    Each of `in_axes` and `out_axes` is an axis for all arrays, or a tree of axes that is a prefix of the
    arguments or the result. `None` is for an array that is the same for the whole batch.
    """
    return _Mapped(fun, in_axes, out_axes)


class _Checkpointed(_Transformed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays, arguments = core._flatten((args, kwargs))
        results = []

        def flat(*marked: core.array) -> list[core.array]:
            positional, named = arguments(marked)
            outputs, structure = core._flatten(self._fun(*positional, **named))
            results.append(structure)
            return outputs

        outputs = core._checkpoint(flat, arrays)
        return results[0](outputs)


def checkpoint(fun: Callable[P, R]) -> Callable[P, R]:
    """Returns `fun`, but its gradient computes its intermediates again instead of keeping them."""
    return _Checkpointed(fun)


class _Compiled(core._Compiled, _Transformed):
    def __init__(self, fun: Callable[..., Any], inputs: Any, outputs: Any, shapeless: bool) -> None:
        _Transformed.__init__(self, fun)


def compile(
    fun: Callable[P, R], inputs: Any = None, outputs: Any = None, shapeless: bool = False
) -> Callable[P, R]:
    """Returns `fun`, traced and planned once for each set of shapes, dtypes and other arguments.

    It runs on placeholders, so it cannot evaluate them, and its side effects happen only while it is
    traced. `inputs` and `outputs` are lists or dicts of state, `random.state` included, that it reads and
    writes besides. With `shapeless`, one trace serves all shapes of the same rank where it can.
    """
    return _Compiled(fun, inputs, outputs, bool(shapeless))


def _with_leaves(tree: Any, values: Any) -> Any:
    """`tree` with the next of `values` for each array, and `None` for other leaves."""
    if isinstance(tree, dict):
        return {key: _with_leaves(child, values) for key, child in tree.items()}
    if isinstance(tree, (list, tuple)):
        children = [_with_leaves(child, values) for child in tree]
        return children if isinstance(tree, list) else tuple(children)
    return next(values) if isinstance(tree, core.array) else None


def _derivatives(given: Any, of: Any) -> list[core.array]:
    """A rule's result as one array for each of the tree `of`. `None` stands for zeros."""
    arrays, expected = core._flatten(given)[0], core._flatten(of)[0]
    if len(arrays) >= len(expected):
        return arrays
    given = tuple(given) if isinstance(given, list) and isinstance(of, tuple) else given
    pairs = [pair for pair in _leaves(given, of) if isinstance(pair[1], core.array)]
    return [core.zeros_like(array) if derivative is None else derivative for derivative, array in pairs]


class custom_function(_Transformed, Generic[P, R]):
    """Wraps a function so that the decorators `vjp`, `jvp` and `vmap` can give it rules of its own.

    A rule gets `primals`: the one positional argument, or a tuple of several. To a rule, arrays that the
    function captures are constants. Where a rule is missing, the transform looks into the function.
    """

    def __init__(self, f: Callable[P, R]) -> None:
        super().__init__(f)
        self._vjp: Any = None
        self._jvp: Any = None
        self._vmap: Any = None

    def vjp(self, f: Callable[..., Any]) -> Self:
        """`f(primals, cotangents, outputs, **kwargs)` returns the cotangents of the primals."""
        self._vjp = f
        return self

    def jvp(self, f: Callable[..., Any]) -> Self:
        """`f(primals, tangents)` returns the tangents of the outputs. A tangent of zero comes as `None`."""
        self._jvp = f
        return self

    def vmap(self, f: Callable[..., Any]) -> Self:
        """`f(primals, axes)` returns the batched outputs and their axes."""
        self._vmap = f
        return self

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        arrays, primals = core._flatten(args[0] if len(args) == 1 else args)
        outputs, result = core._flatten(self._fun(*args, **kwargs))
        own_vjp, own_jvp, own_vmap = self._vjp, self._jvp, self._vmap

        def refuse_keywords(rule: str) -> None:
            if kwargs:
                raise ValueError(f"[custom {rule}] the function must be called without keyword arguments")

        def vjp(arrays: Any, cotangents: Any, outputs: Any) -> list[core.array]:
            tree = primals(arrays)
            return _derivatives(own_vjp(tree, result(cotangents), result(outputs), **kwargs), tree)

        def jvp(arrays: Any, tangents: Any) -> list[core.array]:
            refuse_keywords("jvp")
            tree = primals(arrays)
            return core._flatten(own_jvp(tree, _with_leaves(tree, iter(tangents))))[0]

        def vmap(arrays: Any, axes: Any) -> list[tuple[core.array, int | None]]:
            refuse_keywords("vmap")
            tree = primals(arrays)
            answer = own_vmap(tree, _with_leaves(tree, iter(axes)))
            if not isinstance(answer, tuple) or len(answer) != 2:
                raise ValueError("[custom vmap] the rule must return a pair: the outputs and their axes")
            return list(zip(core._flatten(answer[0])[0], _axes(answer[1], answer[0])))

        rules = (
            None if own is None else rule for own, rule in ((own_vjp, vjp), (own_jvp, jvp), (own_vmap, vmap))
        )
        return result(core._with_rules(arrays, outputs, *rules))
