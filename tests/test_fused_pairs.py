"""Every elementwise function fused with every other: compilers go wrong on pairs that are right apart."""

import numpy as np
import pytest

import unipool.core as mx
from support import to_numpy

UNARY = """
    abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf erfinv exp expm1 floor log log10
    log1p log2 negative reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc
""".split()
BINARY = """
    add arctan2 divide floor_divide logaddexp maximum minimum multiply power remainder subtract
""".split()
BITWISE = """
    bitwise_and bitwise_or bitwise_xor floor_divide left_shift maximum multiply remainder right_shift
    subtract
""".split()


def with_operand(name, operand):
    return lambda x: getattr(mx, name)(x, operand)


OF_FLOATS = {name: getattr(mx, name) for name in UNARY}
OF_FLOATS |= {name: with_operand(name, 0.75) for name in BINARY}
OF_FLOATS["where"] = lambda x: mx.where(x > 0.25, -x, x)
OF_INTEGERS = {name: getattr(mx, name) for name in ("abs", "bitwise_invert", "negative", "sign", "square")}
OF_INTEGERS |= {name: with_operand(name, 5) for name in BITWISE}
OF_INTEGERS["where"] = lambda x: mx.where(x > 3, (x & 12) | (~x & 3), x)
FLOATS = [0.55, 2.0, -0.3, -4.0, 0.0, 1.25, 0.01, 9.0, float("inf"), float("nan")]


def check(functions, inner, x, tolerance):
    """The reference is the outer function alone, on the CPU, of the inner values as they were computed."""
    fused = [outer(inner(x)) for outer in functions.values()]
    mx.eval(fused)
    mx.eval(between := inner(x))
    with mx.stream(mx.cpu):
        for (name, outer), got in zip(functions.items(), fused):
            want = to_numpy(outer(between))
            np.testing.assert_allclose(to_numpy(got), want, tolerance, tolerance * 1e-2, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("inner", OF_FLOATS)
def test_float32(device, inner):
    check(OF_FLOATS, OF_FLOATS[inner], mx.array(FLOATS), 1e-5)


@pytest.mark.parametrize("inner", ["tanh", "logaddexp", "log1p"])
@pytest.mark.parametrize(
    "dtype, tolerance", [(mx.float32, 1e-5), (mx.float16, 2**-9), (mx.bfloat16, 2**-6)], ids=str
)
def test_tanh_as_in_mish_and_lstm(device, inner, dtype, tolerance):
    check({"tanh": mx.tanh}, OF_FLOATS[inner], mx.array(FLOATS, dtype), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("inner", OF_INTEGERS)
def test_int32(device, inner):
    check(OF_INTEGERS, OF_INTEGERS[inner], mx.array([0, 1, -1, 6, -77, 1000, 2**31 - 1, -(2**31)]), 0)
