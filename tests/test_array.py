"""The array class and dtypes as Python objects."""

import copy
import inspect
import operator
import weakref

import numpy as np
import pytest

import unipool.core as mx
from support import same
from table.rows import ALL

# The text of each result, or the type of each exception, must be MLX's.
LIKE_MLX = """
    A([]), A([[]]), A([True, 1]), A([1, 2.5]), A((1, 2j)), A(2**31), A([1, -2**40]), A(True), A(-0.0)
    A(300, mx.uint8), A([1.7], mx.int8), A(0.1, mx.float64).item(), A([1 + 2j], mx.float32), A([0.5], mx.bool_)
    A([A(1), 2.5]), A([A([1, 2]), [3, 4]]), A([A(1, mx.int8), 2]), A([A(1), A(2)], mx.float16), A(val=1)
    A(np.float64(1)), A(np.float16(1)), A(np.int64(1)), A(np.bool_(1)), A(np.array([1j])), A([np.float64(1)])
    A([[1], [1, 2]])
    A([1, [1]])
    A([[1], 1])
    A(["a"])
    A(None)
    A({1})
    A(1, np.float32)
    mx.asarray([1], copy=False)
    mx.asarray(A([1]), mx.float32, copy=False)
    mx.arange(24.0).reshape(2, 3, 4) / 7, mx.arange(2000), mx.ones((40, 40), mx.bool_), mx.zeros((2, 0, 3))
    A([1e-7, 1e7, mx.inf, -mx.inf]), A([1 - 2j, 0.5j]), A([0.1], mx.bfloat16), A([1, 2], mx.uint8), A(1 / 3, mx.float64)
    int(A([1.5])), float(A([[1]])), complex(A(1)), bool(A(0.0)), A(2).__index__(), A([2**40]).tolist()
    bool(A([1, 2]))
    A([]).item()
    float(A(1j))
    A([1]).__index__()
    A(1.0).__index__()
    len(A(1))
    iter(A(1))
    list(A([[1], [2]])), 1 in A([1, 2]), list(reversed(A([1, 2]))), bytes(A([1, 2], mx.uint8))
    f"{A(1.234):.1f}", f"{A([1.5])}", f"{A(1)}"
    f"{A([1.234]):.1f}"
    A([1, 2]) == [1, 2], A([1]) != "a", A([1]) == object(), A([1]) == np.array([1, 2]), np.ones(1) + A([1])
    A([1], mx.float16) * np.float64(2), A([1], mx.int8) * np.int64(2), A([True]) + 1, A([True]) << A([True])
    operator.itruediv(A([1]), 2)
    operator.iadd(A([1]), 1.5), operator.imatmul(A([[2.0]]), A([[3.0]])), operator.ipow(A([2]), 3)
    setattr(A(1), "other", 1)
    [(a.ndim, a.size, a.itemsize, a.nbytes, a.shape) for a in (A(1), mx.zeros((2, 3), mx.float16))]
    [(d, d.size, d == mx.int8, d == 1) for d in dtypes], mx.floating, mx.floating.name, mx.gpu.value
    [mx.result_type(a, b) for a in dtypes for b in dtypes], [mx.can_cast(a, b) for a in dtypes for b in dtypes]
    [mx.issubdtype(a, b) for a in dtypes + categories for b in dtypes + categories]
    [mx.isdtype(d, kind) for d in dtypes for kind in ("bool", "integral", "numeric", ("real floating", mx.int8))]
    [(i, i.bits, i.eps, i.smallest_normal, i.dtype) for i in map(mx.finfo, dtypes[9:])], mx.finfo(A(1.0))
    [(i, i.bits, i.dtype) for i in map(mx.iinfo, dtypes[1:9])]
    mx.finfo(mx.int8)
    mx.iinfo(mx.bool_)
    mx.isdtype(mx.int8, "other")
    mx.issubdtype(1, mx.floating)
    mx.result_type()
    mx.__array_namespace_info__().dtypes(kind="integral"), mx.__array_namespace_info__().default_dtypes()
    mx.e, mx.pi, mx.inf, mx.nan, mx.euler_gamma, mx.newaxis, mx.__version__, mx.__array_api_version__
""".strip().splitlines()


@pytest.mark.parametrize("code", LIKE_MLX, ids=str.strip)
def test_like_mlx(mlx, code):
    def outcome(core):
        dtypes = [getattr(core, name) for name in ALL]
        categories = [
            core.floating,
            core.inexact,
            core.integer,
            core.signedinteger,
            core.number,
            core.generic,
        ]
        names = dict(mx=core, A=core.array, np=np, operator=operator, dtypes=dtypes, categories=categories)
        try:
            return repr(eval(code.strip(), names))
        except Exception as error:
            return type(error)

    assert outcome(mx) == outcome(mlx.core)


def test_every_name_of_mlx_exists(mlx):
    def public(module):
        return {name for name in dir(module) if name[0] != "_"}

    pairs = [
        (getattr(mx, name), getattr(mlx.core, name))
        for name in ("array", "random", "metal", "cuda", "config")
    ]
    for ours, theirs in [(mx, mlx.core), *pairs]:
        assert not public(theirs) - public(ours)


def test_every_function_has_a_signature_and_a_docstring():
    for module in (mx, mx.random):
        for name, function in vars(module).items():
            if name[0] != "_" and inspect.isroutine(function):
                assert function.__doc__ and "..." not in str(inspect.signature(function)).replace(
                    "[..., ", ""
                ), name
    assert str(inspect.signature(mx.sort)) == "(a, /, axis=-1, *, stream=None)"


def test_large_integers_keep_every_bit():
    assert mx.array([2**64 - 1, 1]).tolist() == [2**64 - 1, 1]
    assert (mx.array(2**63, mx.uint64) + 2**62).item() == 2**63 + 2**62
    assert mx.array(2**70, mx.float32).item() == 2**70
    for value in (2**64, [2**63, -1], 10**50):
        with pytest.raises(ValueError, match="overflow"):
            mx.array(value)


def test_lists_may_hold_numpy_values():
    same(mx.array([np.arange(2), np.ones(2)]), [[0, 1], [1, 1]])
    assert mx.array([np.int64(1), np.float32(2.5)]).tolist() == [1, 2.5]


@pytest.mark.parametrize(
    "update", [operator.iadd, operator.imul, operator.ior, lambda a, b: a.__setitem__(..., b)]
)
def test_updates_rebind_the_object(device, update):
    x = alias = mx.array([1, 1])
    earlier = [x[:], x + 0, copy.copy(x), copy.deepcopy(x), mx.array(x), +x]
    update(x, 4)
    assert alias.tolist() != [1, 1]
    assert [each.tolist() for each in earlier] == [[1, 1]] * 6


def test_subclasses_hashes_and_weak_references():
    class Tagged(mx.array):
        def __init__(self, values, tag):
            super().__init__(values, mx.float16)
            self.tag = tag

    x = Tagged([1, 2], "mine")
    assert (x.tag, x.dtype, (x + 1).tolist(), x.sum().item()) == ("mine", mx.float16, [2, 3], 3)
    assert {x: 1}[x] == 1 and mx.array.sum(x).item() == 3
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_other_types_take_part():
    class Wrapper:
        def __mlx_array__(self):
            return mx.array([1.0])

    class Symbol:
        def __radd__(self, other):
            return "symbolic"

    for wrapped in (Wrapper(), mx.ArrayLike(Wrapper())):
        same(mx.array(wrapped) + mx.sum(wrapped) + wrapped, [3])
    assert mx.ones(1) + Symbol() == "symbolic"
    assert mx.ones(1).__array_namespace__() is mx


def test_print_options():
    x = mx.array([1 / 3])
    with mx.printoptions(precision=2):
        assert repr(x) == "array([0.33], dtype=float32)" and mx.get_printoptions().precision == 2
    assert repr(x) == "array([0.333333], dtype=float32)"
