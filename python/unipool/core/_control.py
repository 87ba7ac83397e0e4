"""Loops and branches in the graph as Python sees them: how their trees are matched."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from unipool import _unipool as core

_Arrays = list[core.array]


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, (core.array, numbers.Number)) or hasattr(leaf, "__array__")


def _described(node: Any) -> str:
    if isinstance(node, core.array):
        return f"{str(node.dtype).rpartition('.')[2]} {node.shape}"
    if isinstance(node, (list, tuple, dict)):
        return f"a {type(node).__name__} of {list(node) if isinstance(node, dict) else len(node)}"
    return repr(node)


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, (list, tuple)) else None


def _leaves(tree: Any) -> list[Any]:
    """The arrays and numbers."""
    children = _children(tree)
    if children is None:
        return [tree] if _is_value(tree) else []
    return [leaf for _, child in children for leaf in _leaves(child)]


def _flattened(tree: Any) -> tuple[_Arrays, Callable[[_Arrays], Any]]:
    """The arrays of a tree in which numbers count as such, and a function that makes that tree of others."""

    def converted(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: converted(child) for key, child in node.items()}
        if isinstance(node, (list, tuple)):
            children = [converted(child) for child in node]
            return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
        return core.asarray(node) if _is_value(node) else node

    return core._flatten(converted(tree))


def _beside(array: core.array, number: Any) -> core.Dtype:
    """The dtype that a Python number has beside an array."""
    return core.where(True, array, number).dtype


def _pairs(tree: Any, like: Any, place: str, rule: str) -> list[tuple[str, core.array, core.array]]:
    """Each array of `like` with its place and its partner in `tree`, where a number is weakly typed."""
    children, others = _children(like), _children(tree)
    if children is not None and others is not None and dict(children).keys() == dict(others).keys():
        return [
            pair for key, child in children for pair in _pairs(tree[key], child, f"{place}[{key!r}]", rule)
        ]
    if isinstance(like, core.array) and _is_value(tree):
        dtype = _beside(like, tree) if type(tree) in (bool, int, float, complex) else None
        return [(place, like, core.asarray(tree, dtype))]
    if children is None and others is None and not _is_value(like) and not _is_value(tree) and tree == like:
        return []
    raise ValueError(f"{rule}, but {place} is first {_described(like)} and then {_described(tree)}")


def _matched(tree: Any, like: Any, place: str, rule: str) -> _Arrays:
    """The arrays of `tree` in the order of `like`, whose structure, shapes and dtypes it must have."""
    pairs = _pairs(tree, like, place, rule)
    for place, first, then in pairs:
        if (first.shape, first.dtype) != (then.shape, then.dtype):
            raise ValueError(f"{rule}, but {place} is first {_described(first)} and then {_described(then)}")
    return [then for _, _, then in pairs]


class _Promoted(Exception):
    """Some numbers of a first carry turned out to stand for other dtypes."""


class _Carry:
    def __init__(self, loop: str, init: Any) -> None:
        self.arrays, self.tree = _flattened(init)
        self._numbers = {at: leaf for at, leaf in enumerate(_leaves(init)) if type(leaf) in (int, float)}
        self._rule = f"[{loop}] A step must keep the carry's structure, shapes and dtypes"

    def next(self, tree: Any) -> _Arrays:
        """The arrays of the carry that a step gave."""
        like, before = self.tree(self.arrays), list(self.arrays)
        for at, (_, first, then) in enumerate(_pairs(tree, like, "carry", self._rule)):
            if at in self._numbers and first.dtype != then.dtype == _beside(then, self._numbers[at]):
                self.arrays[at] = core.array(self._numbers.pop(at), then.dtype)
        if any(old is not new for old, new in zip(before, self.arrays)):
            raise _Promoted
        return _matched(tree, like, "carry", self._rule)

    def run(self, loop: Callable[[_Arrays], Any]) -> Any:
        while True:
            try:
                return loop(self.arrays)
            except _Promoted:
                continue


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, from the carry `init`.

    Returns the last carry and the stacked `y`. All are trees. `length` is needed if `xs` has no arrays.
    With `reverse` it starts at the last `x`. `f` is traced once, and cannot evaluate its arguments.
    """
    carry, (scanned, entry_tree) = _Carry("scan", init), _flattened(xs)
    result_tree: Any = None

    def step(arrays: _Arrays) -> _Arrays:
        nonlocal result_tree
        given = f(carry.tree(arrays), entry_tree(arrays[len(carry.arrays) :]))
        if not isinstance(given, (tuple, list)) or len(given) != 2:
            raise ValueError(f"[scan] f must return a carry and a result, not {_described(given)}")
        results, result_tree = _flattened(given[1])
        return carry.next(given[0]) + results

    last, stacks = carry.run(lambda arrays: core._scan(step, arrays, scanned, length, reverse))
    return carry.tree(last), result_tree(stacks)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Replaces the tree `init` with `body` of it for as long as `cond` of it is true, and returns the last.

    Both are traced once, and cannot evaluate their argument. It has forward-mode derivatives only.
    """
    carry = _Carry("while_loop", init)

    def test(arrays: _Arrays) -> _Arrays:
        return [_truth("while_loop", cond(carry.tree(arrays)))]

    def step(arrays: _Arrays) -> _Arrays:
        return carry.next(body(carry.tree(arrays)))

    return carry.tree(carry.run(lambda arrays: core._while_loop(test, step, arrays)))


def _truth(name: str, value: Any) -> core.array:
    if not _is_value(value):
        raise TypeError(f"[{name}] The condition must be an array or a number, not {_described(value)}")
    return core.asarray(value)


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if `pred` is true, else `if_false(*operands)`, decided when it is evaluated.

    Both are traced, and must give trees of one structure, shapes and dtypes. Only one is computed.
    """
    arrays, operand_tree = _flattened(operands)
    first: Any = None

    def trace_first(_: _Arrays) -> _Arrays:
        nonlocal first
        first = _flattened(if_true(*operand_tree(arrays)))
        return first[0]

    def trace_second(_: _Arrays) -> _Arrays:
        rule = "[cond] The branches must give one structure, with the same shapes and dtypes"
        return _matched(if_false(*operand_tree(arrays)), first[1](first[0]), "result", rule)

    results = core._cond(_truth("cond", pred), trace_first, trace_second)
    return first[1](results)
