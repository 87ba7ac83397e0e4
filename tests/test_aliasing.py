"""A write to lent bytes shows in that array and in its views, and nowhere else."""

import ast
import copy
import inspect
import itertools

import numpy as np
import pytest

import unipool.core as mx
from table import ROWS
from table.rows import evaluate, expressions
from unipool import pool
from unipool.utils import tree_flatten

VIEWS = """
    T mT as_strided atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to diagonal expand_dims
    flatten flip matrix_transpose moveaxis permute_dims reshape split squeeze swapaxes transpose unflatten
    unstack view asarray
""".split()


def arrays_in(tree):
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array) and leaf.size]


def contents(arrays):
    return [repr(array.tolist()) for array in arrays]


def scramble(array):
    """Changes every element, and checks that each can be changed alone."""
    view = np.asarray(array)
    old = view.copy()
    new = (old == 0).astype(old.dtype)
    first = (0,) * view.ndim
    view[first] = new[first]
    assert (view.ravel()[1:].tobytes() == old.ravel()[1:].tobytes()) or not view.flags.writeable
    view[...] = new
    assert array.tolist() == new.tolist()


def check_independence(arrays):
    mx.eval(arrays)
    for place, array in enumerate(arrays):
        others = arrays[:place] + arrays[place + 1 :]
        before = contents(others)
        scramble(array)
        assert contents(others) == before, f"a write to array {place} shows in another"


def check_function(function, make_arguments):
    """Arguments come first and last, evaluated and lazy, and the function is plain and compiled."""
    for run, is_lazy in itertools.product([function, mx.compile(function)], [False, True]):
        arguments = [mx.where(True, each, each) if is_lazy else each for each in make_arguments()]
        try:
            results = arrays_in(run(*arguments))
        except ValueError:
            assert run is not function  # It evaluates, so it cannot be compiled.
            continue
        arrays = [each for each in arrays_in(arguments) + results if each.dtype != mx.bfloat16]
        check_independence(arrays[::-1] if is_lazy else arrays)


def may_be_a_view(code):
    match ast.parse(code, mode="eval").body:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) | ast.Attribute(_, name):
            return name in VIEWS
        case other:
            return isinstance(other, ast.Subscript | ast.Name)


def test_no_row_of_the_table_shares_writes():
    for row in ROWS:
        dtype = "float32" if "float32" in row.dtypes else row.dtypes[0]
        for code, names in expressions(row.code):
            if not may_be_a_view(code):
                inputs = lambda: [mx.array(evaluate(name, mx, dtype)[0]) for name in names]  # noqa: B023
                run = lambda *arrays: evaluate(code, mx, dtype, zip(names, arrays))  # noqa: B023
                try:
                    check_function(run, inputs)
                except AssertionError as error:
                    raise AssertionError(f"{code}: {error}") from None


def operations():
    for module in (mx, mx.fast, mx.fft, mx.linalg, mx.random, mx.distributed):
        for name, function in sorted(vars(module).items()):
            if inspect.isbuiltin(function) and "stream" in (function.__text_signature__ or ""):
                if name not in [*VIEWS, "send", "recv", "recv_like", "synchronize"] and "stream" not in name:
                    yield name, function


# Arguments with which many operations have nothing to do.
IDLE = """x; [x]; x, x; x, 0; x, 1; x, (); x, None; x, x.dtype; x.shape, x; x, 1, 0; x, 0, 0; x, None, None;
    'ij->ij', x; 'ij->ji', x; x, x, x; True, x, x; (2, 2), x; x, 2; x, mx.array(0); 1, x"""


@pytest.mark.parametrize("dtype", [mx.float32, mx.int32, mx.bool_], ids=str)
def test_no_operation_with_nothing_to_do_shares_writes(dtype):
    forms = [eval(f"lambda x: ({form.strip()},)") for form in IDLE.split(";")]
    checked = set()
    for (name, function), form, shape in itertools.product(operations(), forms, [(), (1,), (1, 1), (2, 2)]):
        x = mx.array(np.ones(shape), dtype)
        try:
            mx.eval(results := arrays_in(function(*form(x))))
        except (ValueError, TypeError, IndexError, RuntimeError):
            continue
        checked.add(name)
        try:
            check_independence([x, *(each for each in results if each.dtype != mx.bfloat16)])
        except AssertionError as error:
            raise AssertionError(f"{name}{form(x)}: {error}") from None
    assert len(checked) > 170


def assigned(x):
    y = mx.zeros_like(x)
    y[:] = x
    return y


def both_gradients(x):
    return mx.grad(lambda a, b: ((a + b) * x).sum(), (0, 1))(x, x + 1)


COPIES = [mx.array, copy.copy, copy.deepcopy, lambda x: mx.asarray(x, copy=True)]
OTHERS = [
    lambda x: (+x, x.astype(x.dtype), x.real, mx.array([x]), mx.depends(x, x), x.at[:0].add(1), x[True]),
    lambda x: (
        mx.pad(x, 0),
        mx.roll(x, 0),
        mx.roll(x, 4),
        mx.tile(x, 1),
        mx.tile(x[:1], 3),
        mx.full((2, 4), x),
    ),
    lambda x: (x + 1, x + 1, mx.contiguous(x), mx.stop_gradient(x), pool.with_storage_mode(x, "shared")),
    lambda x: mx.grad(lambda a, b: (a + b).sum(), (0, 1))(x, x + 1),
    lambda x: mx.vjp(lambda a, b: a + b, [x, x], [x])[1] + mx.jvp(lambda a: a + 1, [x], [x])[1],
    lambda x: mx.vmap(lambda a: (a.astype(a.dtype), mx.ones(2)))(x),
    assigned,
    both_gradients,
]


@pytest.mark.parametrize("function", COPIES + OTHERS)
def test_copies_and_transforms_share_no_writes(device, function):
    check_function(function, lambda: [mx.array([1.0, 2, 3, 4])])


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("is_lent", [False, True])
@pytest.mark.parametrize("source", ["mx.array([1, 1, 1])", "mx.ones(3)", "mx.ones(3) + 0"])
def test_a_copy_keeps_the_value_that_it_was_made_of(duplicate, source, is_lent):
    x = eval(source)
    view = np.asarray(x) if is_lent else None
    copies = [duplicate(x), duplicate(x[:2]), duplicate(duplicate(x))[1:]]
    (view if is_lent else np.asarray(x))[:] = 9
    assert [each.tolist() for each in copies] == [[1, 1, 1], [1, 1], [1, 1]]


def test_a_result_that_is_evaluated_while_its_source_is_lent_gets_bytes_of_its_own(device):
    view = np.zeros(4, np.float32)
    same = mx.asarray(view, copy=False).astype(mx.float32)
    part = same[2:]
    mx.eval(same, part)
    view[:] = 1
    assert same.tolist() == [0, 0, 0, 0]
    np.asarray(same)[:] = 2
    assert part.tolist() == [2, 2] and view.tolist() == [1, 1, 1, 1]


MAKERS = [
    "mx.zeros((3, 4))",
    "mx.arange(12.0).reshape(3, 4)",
    "mx.arange(12)",
    "mx.ones((3, 4)) + 1",
    "mx.array(original)",
    "mx.pad(original, 0)",
    "mx.compile(lambda: original)()",
]
PARTS = [lambda x: x[1:], lambda x: x.T, lambda x: x.reshape(-1)[::-2], lambda x: x[None], lambda x: x[-1]]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("order", ["views first", "whole first", "through a view"])
def test_views_see_writes(device, make, order):
    original = mx.array(np.ones((3, 4), np.float32))
    whole = eval(make, {"mx": mx, "original": original})
    parts = [part(whole) for part in PARTS] + [mx.compile(PARTS[0])(whole)]
    if order == "views first":
        for part in parts:
            mx.eval(part)
    np.asarray(parts[1] if order == "through a view" else whole)[...] = 7
    assert all(np.all(np.array(each.tolist()) == 7) for each in [whole, *parts])
    assert original.sum().item() == 12


@pytest.mark.parametrize(
    "constant", ["mx.array([2.0, 4.0])", "mx.array([1.0, 2.0]) * 2", "mx.array([2.0, 4, 6])[:2]"]
)
def test_writes_to_a_result_leave_a_functions_constants_alone(constant, tmp_path):
    function = lambda x: (x + 1, eval(constant))
    mx.export_function(path := str(tmp_path / "f"), function, mx.ones(2))
    for run in (mx.compile(function), mx.import_function(path)):
        np.asarray(run(mx.ones(2))[1])[:] = 9
        assert run(mx.ones(2))[1].tolist() == [2, 4]


def test_a_copy_costs_nothing_until_bytes_are_lent():
    x = mx.array(np.ones(1000, np.float32))
    pool.reset_stats()
    mx.eval(whole := mx.array(x), part := mx.array(x[:10]), same := x.astype(x.dtype))
    assert (pool.stats()["allocated_bytes"], pool.stats()["kernels"]) == (0, 0)
    np.asarray(part)
    assert pool.stats()["copied_bytes"] == 40
    del x, same
    alone = mx.array(mx.array(np.ones(1000, np.float32)))
    pool.reset_stats()
    np.asarray(alone)
    assert pool.stats()["copied_bytes"] == 0 and whole.size == 1000


@pytest.mark.parametrize("make", [mx.zeros, mx.arange])
@pytest.mark.parametrize(
    "read", [lambda x, i: x[i], lambda x, i: x[mx.array([i])], lambda x, i: x[i:] @ mx.ones(4096 - i)]
)
def test_a_held_generated_array_is_made_once(make, read):
    x = make(4096, dtype=mx.float32)
    read(x, 4090).item()
    pool.reset_stats()
    read(x, 4091).item()
    assert pool.stats()["allocated_bytes"] < 4096


def test_a_held_generated_array_that_kernels_work_out_takes_no_memory():
    positions = mx.arange(2**20)
    pool.reset_stats()
    greatest = (positions[None] * 2).max()
    assert greatest.item() == 2**21 - 2
    assert pool.stats()["allocated_bytes"] < 2**20
