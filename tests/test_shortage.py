"""Too little memory, too few threads, and arguments that would need too much of either."""

import sys

import pytest

import unipool.core as mx
from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")

PRELUDE = """
        import os, resource, numpy as np
        def room(megabytes=None):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            limit = resource.RLIM_INFINITY if megabytes is None else used + (megabytes << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        def threads(kind):
            names = (open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task"))
            return sum(name.startswith(f"unipool-{kind}") for name in names)
        mx.eval(mx.ones(4) + 1)
"""


def run(code):
    return python(
        PRELUDE + code, seconds=60, UNIPOOL_GPU="none", UNIPOOL_THREADS="2", OPENBLAS_NUM_THREADS="1"
    )


@pytest.mark.parametrize("spare", [4, 12], ids=["no thread", "one thread"])
def test_streams_without_threads_finish_each_others_work(spare):
    code = f"""
        streams, x = [mx.new_stream(mx.cpu) for _ in range(4)], mx.array([0.0])
        room({spare})
        for step in range(60):
            x = mx.add(x, 1, stream=streams[step * step % 7 % 4])
            if step % 25 == 24:
                mx.async_eval(x)
        print(x.item(), threads("stream") < 2)
    """
    assert run(code) == "60.0 True"


def test_thread_pools_start_once_there_is_room_again():
    code = """
        import time
        x = mx.array(np.random.default_rng(0).standard_normal((400, 400), np.float32))
        calls = [lambda: x @ x, lambda: mx.linalg.qr(x), lambda: mx.linalg.inv(x), lambda: mx.linalg.eigh(x)]
        room(1)
        for call in calls:
            try:
                mx.eval(call())
            except MemoryError:
                pass
        room()
        mx.eval([call() for call in calls])
        while (threads("cpu"), threads("faer")) != (1, 2):
            time.sleep(0.01)
        print(mx.allclose(mx.matmul(*mx.linalg.qr(x)), x, atol=1e-3).item())
    """
    assert run(code) == "True"


def test_lists_that_outgrow_memory_raise():
    code = """
        for x in (mx.full(2**22, 0.5), mx.full(2**22, 2**40), mx.full(2**22, 1j), mx.zeros((2**22, 0))):
            mx.eval(x), room(60)
            try:
                x.tolist()
            except MemoryError:
                print("refused", end=" ")
            room()
    """
    assert run(code).split() == ["refused"] * 4


@pytest.mark.parametrize("traditional", [False, True])
def test_rope_of_an_absurd_width_raises(traditional):
    with pytest.raises(MemoryError):
        mx.fast.rope(mx.zeros((1, 1, 2**50)), 2**50, traditional=traditional, base=1e4, scale=1.0, offset=0)


def test_every_kind_of_sequence_has_its_limit():
    x, many = mx.array(1.0), 2**24 + 1
    arrays, ones = (x,) * many, (1,) * many
    for call in [
        lambda: mx.array(arrays),
        lambda: mx.array([[x] * 2**13] * 2**12),
        lambda: mx.stack(arrays),
        lambda: mx.zeros(ones),
        lambda: x.reshape(ones),
    ]:
        with pytest.raises(ValueError, match=f"more than {2**24} items"):
            call()
    with pytest.raises(ValueError, match="Too many indices"):
        x[ones]
