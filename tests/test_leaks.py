"""What a long-running program no longer needs is freed."""

import gc
import os
import threading
import time
import weakref

import numpy as np
import pytest

import unipool.core as mx
from support import isolated, same
from test_fork import in_a_child
from test_streams import endless
from unipool import pool


def in_a_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start(), thread.join()
    # A thread's own storage is dropped after `join` has returned.
    while os.path.exists(f"/proc/self/task/{thread.native_id}"):
        time.sleep(0.001)
    return results[0]


@pytest.mark.parametrize("kind", ["thread-local", "new", "cleared"])
def test_the_streams_of_ended_threads_are_reused_with_their_plans(device, kind):
    local, x = mx.new_thread_local_stream(device), mx.array([1.0, 2.0])

    def serve():
        with mx.stream(mx.new_stream(device) if kind == "new" else local):
            assert (x * x).sum().item() == 5
            stream = mx.default_stream(device)
        if kind == "cleared":
            mx.clear_streams()
        return stream

    pool.reset_stats()
    assert len({in_a_thread(serve) for _ in range(40)}) == 40
    assert pool.stats()["plans"] < 20


@isolated
def test_a_stream_that_is_held_or_busy_is_not_reused():
    def leave_work():
        with mx.stream(mx.new_stream(mx.cpu)):
            mx.async_eval(endless(10_000))

    in_a_thread(leave_work)
    held = in_a_thread(lambda: mx.new_stream(mx.cpu))
    with mx.stream(mx.new_stream(mx.cpu)):
        assert mx.ones(2).sum().item() == 2
        mx.async_eval(endless(10_000))
    assert mx.sum(mx.ones(2), stream=held).item() == 2


def convert_many():
    conversions = [
        mx.array,
        lambda batch: mx.array(batch, mx.float16),
        lambda batch: mx.array(batch[::2]),
        lambda batch: mx.asarray(batch, copy=False),
        lambda batch: mx.from_dlpack(batch, copy=False),
        lambda batch: (mx.asarray(batch, copy=False) + 1).tolist(),
    ]
    for convert in conversions:
        batches = []
        for _ in range(20):
            batches.append(weakref.ref(batch := np.ones(100, np.float32)))
            convert(batch)
        assert sum(alive() is not None for alive in batches) <= 3


@isolated
def test_workers_release_the_arrays_that_they_convert(device):
    convert_many()
    in_a_thread(convert_many)
    in_a_child(convert_many)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, *x: mx.grad(f)(*x),
        lambda f, *x: mx.vjp(f, x, [mx.array(1.0)]),
        lambda f, *x: mx.jvp(f, x, x),
        lambda f, *x: mx.grad(mx.checkpoint(f))(*x),
        lambda f, *x: mx.grad(mx.grad(f))(*x),
    ],
    ids=["grad", "vjp", "jvp", "checkpoint", "nested"],
)
def test_an_argument_that_is_stored_back_grows_no_chain(transform, tmp_path):
    box = [mx.array(3.0)]

    def keep(unused, x):
        box[0] = unused
        return x * 2

    for _ in range(50):
        mx.eval(transform(keep, box[0], mx.array(1.0)))
    mx.export_to_dot(str(tmp_path / "graph.dot"), box[0])
    assert (tmp_path / "graph.dot").read_text().count("argument") <= 2
    assert box[0].item() == 3 and mx.grad(mx.square)(box[0]).item() == 6


@isolated
def test_the_cache_follows_sizes_that_grow_and_keeps_those_that_repeat():
    for rows in range(1, 60):
        mx.eval(mx.ones((rows, 50_000)) + 1)
    assert mx.get_cache_memory() <= 2**26 + 4 * mx.get_peak_memory()
    cached = []
    for _ in range(3):
        for rows in (10, 25, 40, 59):
            mx.eval(mx.ones((rows, 50_000)) + 1)
            cached.append(mx.get_cache_memory())
    assert len(set(cached[4:])) == 1


class Model:
    def __init__(self, wrap):
        self.factor, self.double = 3, mx.custom_function(lambda x: x * 2)
        self.double.vjp(lambda primals, cotangent, output: cotangent * self.factor)
        self.double.jvp(lambda primals, tangent: tangent * self.factor)
        self.step = wrap(lambda x: self.double(x))


WRAPPERS = {
    "compile": mx.compile,
    "shapeless": lambda f: mx.compile(f, shapeless=True),
    "nested": lambda f: mx.compile(mx.compile(f)),
    "vmap": lambda f: mx.compile(mx.vmap(f)),
    "checkpoint": lambda f: mx.compile(mx.checkpoint(f)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_object_with_a_custom_rule_in_a_compiled_function_is_collected(wrap):
    model = Model(wrap)
    results = [model.step(mx.ones(length)) for length in (2, 3)]
    gc.collect()
    same(mx.grad(lambda x, step=model.step: step(x).sum())(mx.ones(2)), [3, 3])
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    same(results[1], [2, 2, 2])


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_custom_rule_outlives_its_compiled_function_while_a_transform_needs_it(wrap):
    def loss(x):
        model = Model(wrap)
        model.step(mx.ones(2))
        result = model.step(x)
        del model
        gc.collect()
        return result.sum()

    compiled = mx.compile(loss)
    compiled(mx.ones(2))
    gc.collect()
    for function in (loss, compiled):
        same(mx.grad(function)(mx.ones(2)), [3, 3])


def test_an_object_that_its_compiled_function_returns_is_collected():
    model = Model(mx.compile)
    model.step = mx.compile(lambda x, owner=model: (x + 1, owner))
    model.step(mx.ones(2))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
