"""Runs the table of operations against 64-bit NumPy on each processor, and against real MLX."""

import ast
import re
import zlib

import numpy as np
import pytest

import unipool.core as mx
from support import to_numpy
from table import INVALID, ROWS
from table.rows import ALL, ONCE, evaluate
from unipool.utils import tree_flatten

# Relative to the largest value of the result. They allow a few roundings in the dtype.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-18, "complex64": 2**-17, "float64": 2**-45}


def leaves(results):
    return [leaf for _, leaf in tree_flatten(results)]


def assert_close(got, want, dtype, slack=1.0):
    if not isinstance(got, mx.array):
        assert got == want
        return
    name, got, want = str(got.dtype).rpartition(".")[2], to_numpy(got), np.asarray(want)
    assert got.shape == want.shape
    if name not in TOLERANCES:
        np.testing.assert_array_equal(got, want.astype(got.dtype))
        return
    tolerance = slack * max(TOLERANCES[name], TOLERANCES.get(dtype, 0))
    scale = np.abs(want[np.isfinite(want)].astype(complex)).max(initial=2**-6)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def for_each(dtypes, check):
    """Reports the faults of all dtypes together."""
    faults = {}
    for dtype in dtypes:
        try:
            check(dtype)
        except Exception as error:
            faults.setdefault(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}", []).append(
                dtype
            )
    assert not faults, "\n".join(f"{' '.join(where)}: {fault}" for fault, where in faults.items())


def sample(row, request):
    """On a GPU every dtype means new kernels: without --slow, each row takes float32 and three others."""
    others = sorted(set(row.dtypes) - {"float32"}, key=lambda name: zlib.crc32((row.code + name).encode()))
    left_out = () if request.config.getoption("--slow") else others[3:]
    return [dtype for dtype in row.dtypes if dtype not in left_out]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.code)
def test_values(device, row, request):
    def check(dtype):
        if row.reference is not None:
            wanted = evaluate(row.reference or row.code, np, dtype)
        else:
            with mx.stream(mx.cpu):
                wanted = [to_numpy(each) for each in leaves(evaluate(row.code, mx, dtype))]
        results = leaves(evaluate(row.code, mx, dtype))
        mx.eval(results)
        for index, (got, want) in enumerate(zip(results, leaves(wanted), strict=True)):
            try:
                assert_close(got, want, dtype)
            except AssertionError as error:
                raise AssertionError(f"result {index}: {error}") from None

    if device == mx.gpu:
        for_each(sample(row, request), check)
    elif row.reference is None:
        pytest.skip("MLX is the judge on the CPU")
    else:
        for_each(row.dtypes, check)


def outcome(code, library, dtype):
    """The evaluated results, or the type of the exception."""
    try:
        results = leaves(evaluate(code, library, dtype))
        library.eval(results)
        return results
    except Exception as error:
        return error


def describe(result):
    if isinstance(result, Exception):
        return type(result).__name__
    return [f"{str(r.dtype)[9:]}{list(r.shape)}" if hasattr(r, "at") else r for r in result]


def expressions(row):
    whole = ast.parse(row.code, mode="eval").body
    return [ast.unparse(part) for part in (whole.elts if isinstance(whole, ast.Tuple) else [whole])]


@pytest.mark.parametrize(
    ("code", "row"),
    [pytest.param(code, row, id=code) for row in ROWS if row.differs != ALL for code in expressions(row)],
)
def test_agrees_with_mlx(mlx, code, row):
    def check(dtype):
        ours, theirs = outcome(code, mx, dtype), outcome(code, mlx.core, dtype)
        if describe(ours) != describe(theirs):
            raise AssertionError(f"{describe(ours)} but MLX {describe(theirs)}".replace(dtype, "D"))
        # Where NumPy can judge the values it does, as it is the more accurate.
        if isinstance(ours, list) and (row.reference is None or dtype not in row.dtypes):
            for got, want in zip(ours, theirs):
                precision = "float32" if dtype == "float64" else dtype
                assert_close(got, to_numpy(want) if hasattr(want, "at") else want, precision, slack=4)

    for_each([dtype for dtype in (ONCE if row.dtypes is ONCE else ALL) if dtype not in row.differs], check)


@pytest.mark.parametrize("code", INVALID)
def test_invalid_arguments_raise_at_the_call_as_in_mlx(mlx, code):
    with pytest.raises(Exception) as theirs:
        evaluate(code, mlx.core, "float32")
    with pytest.raises(theirs.type):
        evaluate(code, mx, "float32")


def test_every_operation_has_a_row():
    used = set(re.findall(r"\w+", " ".join(row.code for row in ROWS)))
    functions = {name: value for name, value in vars(mx).items() if callable(value) and name[0] != "_"}
    operations = {
        name
        for name, value in functions.items()
        if "stream=None" in (getattr(value, "__text_signature__", "") or "")
    }
    # These have test files of their own.
    elsewhere = re.compile("conv(?!j)|quantize|qmm|fp8|load|synchronize|matrix_norm")
    assert not {name for name in operations - used if not elsewhere.search(name)}
