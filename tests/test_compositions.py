"""Compositions that are recorded as one node have the bits of their operations, in no more kernels."""

import io
import re

import pytest

import unipool
import unipool.core as mx
from unipool import pool

CALLS = {
    "softmax": lambda x, i, w: [mx.softmax(x, axis=-1)],
    "logsumexp": lambda x, i, w: [mx.logsumexp(x, axis=1, keepdims=True)],
    "argmin": lambda x, i, w: [mx.argmin(x, axis=-1)],
    "take_along_axis": lambda x, i, w: [mx.take_along_axis(x, i, axis=-1)],
    "quantize": lambda x, i, w: list(mx.quantize(x, bits=8)),
    "dequantize": lambda x, i, w: [mx.dequantize(*w, mode="mxfp4")],
    "gather_qmm": lambda x, i, w: [mx.gather_qmm(x, *w, rhs_indices=i, mode="mxfp4")],
}


def operands(rows, dtype):
    x, i = mx.random.normal((rows, 2, 64)).astype(dtype), mx.random.randint(0, 3, (rows, 1, 1))
    w = mx.quantize(mx.random.normal((3, 8, 64)), mode="mxfp4")
    mx.eval(x, i, w)
    return x, i, w


def kernels(results):
    pool.reset_stats()
    mx.eval(results)
    return pool.stats()["kernels"]


@pytest.mark.parametrize("name", CALLS)
def test_one_node_gives_what_the_operations_do(name, device):
    for rows, dtype in [(1, mx.float16), (5, mx.float16), (5, mx.bfloat16), (5, mx.bfloat16)]:
        arguments = operands(rows, dtype)
        got, graph = CALLS[name](*arguments), io.StringIO()
        mx.export_to_dot(graph, *got)
        operations = re.findall(r'label="(\w+)", shape=rectangle', graph.getvalue())
        assert [operation for operation in operations if operation != "squeeze"] == [name]
        # A transform sees the operations themselves.
        want = mx.compile(CALLS[name])(*arguments)
        assert kernels(got) <= kernels(want)
        assert all(x.dtype == y.dtype and mx.array_equal(x, y) for x, y in zip(got, want, strict=True))


def test_each_call_runs_on_its_own_stream(gpu, capsys):
    x = mx.random.normal((4, 50))
    mx.eval(x)
    for device, other in [(mx.cpu, mx.gpu), (mx.gpu, mx.cpu)] * 2:
        unipool.explain(mx.softmax(x, axis=-1, stream=device))
        kernels = capsys.readouterr().out.lower()
        assert device.name in kernels and other.name not in kernels


def test_a_bad_index_fails_only_its_own_call(device):
    x = mx.arange(6).reshape(2, 3)
    good, bad = (mx.take_along_axis(x, mx.array([[1], [index]]), axis=1) for index in (2, 3))
    with pytest.raises(IndexError):
        mx.eval(good, bad)
    assert good.tolist() == [[1], [5]]
