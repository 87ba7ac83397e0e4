"""The tree functions."""

from collections import namedtuple

import pytest

from unipool import utils

Pair = namedtuple("Pair", "a b")
add = lambda a, b: a + b
is_list = lambda node: isinstance(node, list)

CASES = [
    (lambda u: u.tree_flatten(1), [("", 1)]),
    (
        lambda u: u.tree_flatten({"a": (1, Pair(2, 3)), 3: None, "e": []}),
        [("a.0", 1), ("a.1.0", 2), ("a.1.1", 3), ("3", None)],
    ),
    (lambda u: u.tree_flatten([1], prefix=".x"), [("x.0", 1)]),
    (lambda u: u.tree_flatten({"a": [1]}, is_leaf=is_list, destination={}), {"a": [1]}),
    (lambda u: u.tree_flatten([1], destination=3), ValueError),
    (lambda u: u.tree_map(add, [Pair(1, 2), {"a": 3}], [(1, 1), {"a": 1, "b": 2}]), [Pair(2, 3), {"a": 4}]),
    (lambda u: u.tree_map(len, {"a": [1, 2]}, is_leaf=is_list), {"a": 2}),
    (lambda u: u.tree_map(add, {"a": 1}, {"b": 1}), KeyError),
    (lambda u: u.tree_map_with_path(lambda p, _: p, [(1,), {"a": 1}]), [("0.0",), {"a": "1.a"}]),
    (lambda u: u.tree_map_with_path(lambda p, *x: (p, x), [1], [2], path="q"), [("q.0", (1, 2))]),
    (lambda u: u.tree_unflatten([]), []),
    (lambda u: u.tree_unflatten({"a.b": 1, "a.c.0": 2}), {"a": {"b": 1, "c": [2]}}),
    (lambda u: u.tree_unflatten([("2", 1), ("0.a", 3)]), [{"a": 3}, {}, 1]),
    (lambda u: u.tree_unflatten([("2", 1), ("a", 3)]), {"2": 1, "a": 3}),
    (lambda u: u.tree_unflatten([("01", 1), ("1", 3)]), {"01": 1, "1": 3}),
    (lambda u: u.tree_reduce(add, [[], [1, 2], {"a": 3}]), 6),
    (lambda u: u.tree_reduce(add, {"a": [1]}, [0], is_list), [0, 1]),
    (lambda u: u.tree_merge({"a": 1, "c": [1, {}]}, {"c": [{}, 2, 3]}), {"a": 1, "c": [1, 2, 3]}),
    (lambda u: u.tree_merge({"a": {}}, {"a": {}}), {"a": {}}),
    (lambda u: u.tree_merge(Pair(1, 2), [2], add), Pair(3, 2)),
    (lambda u: u.tree_merge({"a": 1}, {"a": 2}), ValueError),
]


def outcome(case, module):
    try:
        return case(module)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(("case", "expected"), CASES)
def test_result(case, expected):
    assert repr(outcome(case, utils)) == repr(expected)


def test_mlx_agrees(mlx):
    assert [outcome(case, mlx.utils) for case, _ in CASES] == [expected for _, expected in CASES]


def test_repeated_path_is_refused():
    with pytest.raises(ValueError, match="same path"):
        utils.tree_unflatten([("a", 1), ("a", 2)])
