"""What the child of a fork can do."""

import os
import pickle
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

import unipool.core as mx
from support import isolated, python, same
from test_streams import endless


def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def compute():
    wide = np.arange(12.0).reshape(3, 4)
    for source in (3, 2.5, [1, 2], wide, wide.T, wide[:, ::2].astype(np.float32), wide.astype(">i2")):
        same(pickle.loads(pickle.dumps(mx.array(source))), source)
    same(mx.array([mx.array(1), mx.array(2)], mx.float16), [1, 2])
    with mx.stream(mx.new_stream(mx.cpu)):
        square = mx.ones((400, 400)) @ mx.ones((400, 400))
    same(mx.linalg.inv(square * mx.eye(400)), np.eye(400) / 400, atol=1e-6)
    mx.synchronize()


def test_a_child_forked_before_anything_was_computed_has_every_device(device):
    code = f"""
        import os
        x = mx.array([1.0, 2.0])
        if os.fork() == 0:
            print(mx.sum(x, stream=mx.{device.name}).item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code) == "3.0"


@isolated
def test_children_and_grandchildren_compute_on_the_cpu(device):
    compute()
    known, lazy, double = mx.array(np.arange(6.0)), mx.arange(4) * 2, mx.compile(lambda x: x * 2)
    mx.eval(known, double(known))

    def child():
        assert mx.default_device() == mx.cpu
        compute()
        same(double(known[::2]), [0, 4, 8])
        same(lazy, [0, 2, 4, 6])
        in_a_child(compute)

    in_a_child(child)
    same(lazy + 1, [1, 3, 5, 7])


@isolated
def test_a_child_leaves_the_gpu_and_its_memory_to_the_parent(gpu):
    x = mx.ones(1000) + 1
    assert x.tolist() == [2] * 1000

    def child():
        assert not mx.is_available(mx.gpu)
        with pytest.raises(RuntimeError, match="fork of one that had opened the GPU"):
            mx.new_stream(mx.gpu)
        x[0] = 7
        same(x[:2], [7, 2])

    in_a_child(child)
    same(x[:2], [2, 2])


@isolated
def test_work_in_flight_fails_in_the_child_and_holds_up_nothing():
    source = mx.array(np.ones((1024, 1024), np.float32))
    running = endless(10_000) + source
    mx.async_eval(running)

    def child():
        for x in (running, running + 1):
            with pytest.raises(RuntimeError, match="still being computed when the process was forked"):
                mx.eval(x)
        assert np.asarray(source).sum() == (source + 0).sum().item() == 2**20

    in_a_child(child)


@isolated
def test_forks_while_other_threads_compute():
    shared, over = mx.array(np.ones((300, 300), np.float32)), threading.Event()

    def work():
        with mx.stream(mx.new_stream(mx.cpu)):
            while not over.is_set():
                mx.async_eval([mx.cumsum(shared[i]) for i in range(50)])
                assert (shared + 1).sum().item() == 180_000

    threads = [threading.Thread(target=work, daemon=True) for _ in range(2)]
    [thread.start() for thread in threads]
    for _ in range(20):
        in_a_child(lambda: same((shared + 2).sum(), 270_000))
    over.set()
    [thread.join() for thread in threads]
