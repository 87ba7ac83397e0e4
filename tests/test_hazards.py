"""Faults that array libraries are known for, each stated as the right behaviour."""

import functools
import io
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unipool.core as mx
import unipool.nn as nn
from support import isolated, same

NAN, INF = float("nan"), float("inf")
READERS = [
    mx.eval,
    repr,
    np.array,
    np.from_dlpack,
    bytes,
    pickle.dumps,
    mx.array.tolist,
    mx.array.item,
    float,
]

# Deep graphs and trees


@pytest.mark.slow
@isolated
def test_million_node_chains_are_evaluated_and_dropped():
    kept = dropped = mx.array(0)
    for _ in range(1_000_000):
        kept, dropped = kept + 1, dropped - 1
    del dropped
    assert kept.item() == 1_000_000


@isolated
def test_deep_graph_under_transforms():
    chain = lambda x: functools.reduce(lambda y, _: -y, range(50_000), x)
    assert mx.grad(chain)(mx.array(3.0)).item() == 1
    same(mx.vmap(chain)(mx.ones(2)), [1, 1])


@isolated
def test_sequences_longer_than_memory():
    for call in [
        lambda long: mx.fast.metal_kernel("name", long, [], ""),
        lambda long: mx.zeros(long),
        lambda long: mx.concatenate(long),
    ]:
        for long in (range(2**40), mx.zeros((2**40, 0))):
            with pytest.raises(ValueError, match="more than"):
                call(long)


@isolated
def test_a_tree_of_shared_lists_does_not_hang():
    tree = functools.reduce(lambda half, _: [half, half], range(50), 1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(ValueError, match="more than"):
        mx.eval(tree)
    for convert in (lambda: mx.array(tree), mx.zeros((2**25, 2**25, 0)).tolist):
        with pytest.raises(MemoryError, match="memory"):
            convert()
    smaller = functools.reduce(lambda half, _: [half, half], range(27), 1)
    for convert in (lambda: mx.array(smaller), mx.zeros((2**13, 2**13, 0)).tolist):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            convert()


@isolated
def test_endless_recursion_through_a_transform_stops_before_the_stack_does():
    def recurse(transform):
        function = transform(lambda x: function(x))
        function(mx.array(1.0))

    sys.setrecursionlimit(10**6)
    threading.stack_size(2**20)
    with ThreadPoolExecutor(1) as pool:
        for transform in (mx.grad, mx.compile, mx.checkpoint):
            with pytest.raises(RecursionError, match="stack"):
                pool.submit(recurse, transform).result()


@isolated
def test_arguments_that_lead_back_to_themselves_or_change():
    class Endless:
        __mlx_array__ = lambda self: mx.array(3)
        item = lambda self: self

    class Growing:
        def __mlx_array__(self):
            arrays["more"] = mx.ones(1)
            return mx.ones(1)

    assert mx.isdtype(mx.float32, functools.reduce(lambda kind, _: (kind,), range(200_000), "numeric"))
    with pytest.raises(TypeError, match="Endless"):
        mx.arange(Endless())
    arrays = {"first": Growing()}
    mx.save_safetensors(io.BytesIO(), arrays)


@pytest.mark.parametrize("value", [np.datetime64("2020-01-01"), np.timedelta64(3, "s"), np.zeros(2, "M8[s]")])
def test_dates_are_not_taken_for_numbers(value):
    with pytest.raises(ValueError, match="dates"):
        mx.array(value)


@isolated
def test_cyclic_and_very_deep_containers():
    cyclic = [mx.ones(2)]
    cyclic.append({"self": cyclic})
    deep = functools.reduce(lambda inner, _: [inner], range(100_000), mx.ones(2))
    identity = lambda x: x
    transforms = [mx.grad, mx.vmap, mx.compile, mx.checkpoint, mx.custom_function]
    for tree in (cyclic, deep):
        for function in (mx.eval, mx.async_eval, *[transform(identity) for transform in transforms]):
            with pytest.raises(RecursionError, match="nested"):
                function(tree)
    cyclic[:] = [cyclic]
    for tree in (cyclic, deep):
        with pytest.raises(ValueError, match="nested"):
            mx.array(tree)


# Indices


@pytest.mark.parametrize("index", [3, -4, 2**40, 10**30])
def test_integer_index_out_of_range(index):
    x = mx.array([10, 20, 30])
    for attempt in (lambda: x[index], lambda: x.__setitem__(index, 0), lambda: mx.take(x, index)):
        with pytest.raises(IndexError, match="range"):
            attempt()


@pytest.mark.parametrize("index", [[8], [-9], [0, 900_000], [2**32], [2**63]])
def test_array_index_out_of_range(device, index):
    table, index = nn.Embedding(8, 16), mx.array(index)
    row = table.weight[:, 0]
    results = [table(index), mx.take(row, index), mx.take_along_axis(row, index, 0), row.at[index].add(1)]
    for result in (*results, mx.put_along_axis(row, index, 1.0, 0), mx.slice(row, index[-1:], (0,), (1,))):
        with pytest.raises(IndexError, match="range"):
            mx.eval(result)


def test_slices_and_strides_stay_inside():
    x = mx.arange(5)
    with pytest.raises(ValueError, match="step"):
        x[::0]
    with pytest.raises(ValueError, match="reach"):
        mx.as_strided(x, (3,), (3,))
    same(x[-(10**30) : 10**30 : 10**30], [0])


@pytest.mark.parametrize("read", READERS)
def test_a_failed_array_stays_failed_and_other_work_goes_on(device, read):
    failed = mx.arange(3.0)[mx.array([7])]
    for array in (failed, failed, failed + 1):
        with pytest.raises(IndexError, match="range"):
            read(array)
    same(mx.ones(2) * 3, [3, 3])


@pytest.mark.parametrize(
    ("name", "matrix"), [("inv", [[2.0, 2], [2, 2]]), ("cholesky", [[-4.0, 0], [0, -4]])]
)
def test_a_factorisation_that_fails_raises_every_time(device, name, matrix):
    result = getattr(mx.linalg, name)(mx.array(matrix))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="singular|definite"):
            result.tolist()
    same(mx.ones(2) * 3, [3, 3])


# Accumulation and precision


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision_accumulates_widely(device, dtype):
    ones = mx.ones(8192, dtype)
    same(ones.sum(), 8192)
    same(mx.ones((8192, 2), dtype).sum(axis=0), [8192, 8192])
    same(ones.cumsum()[-1], 8192)
    same(ones @ ones, 8192)
    same(mx.zeros(1, dtype).at[mx.zeros(8192, mx.int32)].add(ones), [8192])
    same((ones * 256).mean(), 256)
    same(mx.var(mx.tile(mx.array([128, -128], dtype), 4096)), 16384)
    same(mx.softmax(ones).astype(mx.float32).sum(), 1)


def test_long_float32_sums(device):
    values = np.full(6_000_000, 0.3, np.float32)
    total, x = values.sum(dtype=np.float64), mx.array(values)
    same(x.sum(), total, rtol=1e-5)
    same(x.reshape(-1, 2).sum(axis=0), [total / 2] * 2, rtol=1e-5)
    same(x.cumsum()[-1], total, rtol=1e-4)
    same(mx.ones(2**25).sum(), 2**25)


def test_ranges_do_not_drift(device):
    same(mx.arange(0, 30_000, 0.1)[-1], 29_999.9, rtol=1e-7)
    same(mx.arange(1025, dtype=mx.bfloat16)[-1], 1024)
    same(mx.linspace(0, 0.7, 1001)[-1], np.float32(0.7))


def test_integers_never_pass_through_floats(device):
    big = 2**53 + 1
    x = mx.array([big, big + 2])
    assert [(x // 3)[0].item(), (x % 10)[0].item(), x.sum().item(), x.max().item()] == [
        big // 3,
        3,
        2 * big + 2,
        big + 2,
    ]
    assert (mx.array([3], mx.int64) ** 39).item() == 3**39
    assert mx.arange(big, big + 2).tolist() == [big, big + 1]
    low = 1_000_000_000
    assert set(mx.random.randint(low, low + 10, (2000,), key=mx.random.key(1)).tolist()) == set(
        range(low, low + 10)
    )


def test_large_arguments_do_not_overflow(device):
    x = mx.array([-1e4, 0, 1e4])
    same(mx.sigmoid(x), [0, 0.5, 1])
    same(mx.tanh(x), [-1, 0, 1])
    same(mx.softmax(x), [0, 0, 1])
    same(mx.logaddexp(x, x), [-1e4 + np.log(2), np.log(2), 1e4 + np.log(2)], rtol=1e-6)
    same(mx.logsumexp(mx.array([[-INF, -INF], [INF, 0]]), 1), [-INF, INF])
    same(mx.abs(mx.array(3e30 + 4e30j)), 5e30, rtol=1e-6)


# NaN and integers


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_nan_in_extremes_and_sorting(device, dtype):
    x = mx.array([4.0, -2.0, NAN, 9.0], dtype)
    same(mx.stack([x.max(), x.min(), mx.median(x)]), [NAN] * 3)
    same(mx.stack([x.argmax(), x.argmin()]), [2, 2])
    same(mx.sort(-x), [-9, -4, 2, NAN])
    same(x.cummax(), [4, 4, NAN, NAN])
    same(mx.maximum(0, x), [4, 0, NAN, 9])
    same(mx.stack([x == x, x != x, x < 10]), [[1, 1, 0, 1], [0, 0, 1, 0], [1, 1, 0, 1]])


@pytest.mark.parametrize(
    "name",
    """exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
    arctanh floor ceil round trunc abs""".split(),
)
def test_special_values(device, name):
    values = np.array([NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, 2.5, 1e-20, -1e-6, 80, -80], np.float32)
    with np.errstate(all="ignore"):
        same(getattr(mx, name)(mx.array(values)), getattr(np, name)(values.astype(np.float64)), rtol=2e-5)


@pytest.mark.parametrize("dtype", [mx.int8, mx.int32, mx.int64])
def test_every_integer_operation_is_defined(device, dtype):
    lowest, bits = mx.iinfo(dtype).min, mx.iinfo(dtype).bits
    a, b = mx.array([8, -8, lowest, -7], dtype), mx.array([0, 0, -1, 2], dtype)
    same(a // b, [0, 0, lowest, -4])
    same((a % b)[2:], [0, 1])
    same(a << bits, [0] * 4)
    same(a >> bits, [0, -1, -1, -1])
    same(mx.array([NAN, INF, -INF]).astype(dtype), [0, -lowest - 1, lowest])


# Very large and empty arrays


@pytest.mark.slow
@isolated
def test_elements_beyond_two_to_the_31(device):
    labels = (np.arange(2100) % 200 + 1).astype(np.uint8)
    big = mx.contiguous(mx.broadcast_to(mx.array(labels)[:, None], (2100, 2**20)))
    same(big[mx.array([2099]), -1], labels[-1:])
    same(big[:, 3:].max(axis=1), labels)


@isolated
def test_failed_allocation(device):
    side = mx.arange(2**23)
    with pytest.raises(MemoryError, match="(?i)alloc|memory"):
        mx.eval(side[:, None] + side)
    with pytest.raises(MemoryError):
        mx.broadcast_to(side[0], (2**50,)).tolist()
    for shape in [(2**40, 2**40), (2**62, 4)]:
        with pytest.raises(ValueError, match="(?i)large|overflow"):
            mx.zeros(shape)
    same(side[:2] + 1, [1, 2])


@pytest.mark.parametrize("name", "argmax argmin max min sum mean logsumexp median".split())
def test_reducing_an_empty_batch(device, name):
    same(getattr(mx, name)(mx.zeros((0, 5)), axis=1), np.zeros(0))


# Transforms


def test_compiled_constants_are_exact(device):
    scale = lambda x: mx.abs(x) * (2 / 7)
    x = mx.arange(1.0, 200.0)
    same(mx.compile(scale)(x), scale(x))


def test_compile_tells_constants_apart():
    pick = mx.compile(lambda value: mx.array(value))
    assert [pick(value).dtype for value in (0, 0.0, False)] == [mx.int32, mx.float32, mx.bool_]
    assert [str(pick(value).item()) for value in (0.0, -0.0, -1, -2)] == ["0.0", "-0.0", "-1", "-2"]
    first = mx.compile(lambda tree: type(tree).__name__ + str(list(tree)))
    trees = [["a"], ("a",), {"a": 1}, {"b": 1}, ["a", "b"], ["ab"]]
    assert [first(tree) for tree in trees] == [first.__wrapped__(tree) for tree in trees]


def test_a_freed_function_lends_its_trace_to_no_other():
    assert [mx.compile(functools.partial(mx.repeat, repeats=n))(mx.ones(1)).size for n in range(40)] == list(
        range(40)
    )


@isolated
def test_compile_cache_is_bounded():
    append = mx.compile(lambda x, n: mx.concatenate([x, mx.array(np.full(2**17, n, np.float32))]))
    for n in range(1000):
        mx.eval(append(mx.ones(1), n))
    assert mx.get_active_memory() < 2**28


def test_an_exception_leaves_arguments_and_state_as_they_were():
    def fails(tree):
        raise KeyError("mine")

    tree = {"w": mx.ones(2)}
    weight = tree["w"]
    for function in (mx.grad(fails), mx.vmap(fails), mx.compile(fails, inputs=tree, outputs=tree)):
        with pytest.raises(KeyError, match="mine"):
            function(tree)
        assert tree["w"] is weight


def test_gradients_at_awkward_points(device):
    same(mx.grad(lambda x: (x ** mx.arange(3.0)).sum())(mx.array(0.0)), 1)

    def write(updates):
        slots = mx.zeros(2)
        slots[mx.array([1, 1])] = updates
        return slots.sum()

    same(mx.grad(write)(mx.array([3.0, 4.0])), [0, 1])


def test_vmap_of_selection(device):
    rows = np.array([[5, 1, 8, 3], [2, 9, 4, 7]], np.float32)
    same(mx.vmap(lambda row: mx.sort(mx.topk(row, 2)))(mx.array(rows)), [[5, 8], [7, 9]])
    picks = np.array([[[1, 0, 1, 0]], [[0, 0, 1, 1]]], np.int32)
    take = mx.vmap(lambda x, i: mx.take_along_axis(x, i, 0), in_axes=(None, 0))
    same(take(mx.array(rows), mx.array(picks)), [np.take_along_axis(rows, i, 0) for i in picks])
