"""Long runs, many threads, and saves that are cut short."""

import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import unipool.core as mx
from support import is_software, isolated, resident_memory, same
from test_files import SAVERS, each_format, only
from unipool import nn, optimizers


def test_eight_threads_share_graphs_on_mixed_streams(device):
    streams = [
        mx.new_stream(mx.cpu),
        mx.new_stream(device),
        mx.default_stream(mx.cpu),
        mx.default_stream(device),
    ]
    step = lambda xp, x, other: (x @ other[:16] + xp.cumsum(x, 0)) % 7

    def work(thread, shared, wanted):
        mine = list(zip(shared, wanted))[thread % 3 :: 2][:: 1 if thread % 2 else -1]
        for turn, (x, want) in enumerate(mine):
            with mx.stream(streams[(thread + turn) % 4]):
                y = x + 0
                mx.async_eval(y)
                y[thread] = -1
                same(step(mx, y, x), step(np, np.where(np.arange(32)[:, None] == thread, -1, want), want))

    with ThreadPoolExecutor(8) as threads:
        for start in range(10):
            wanted = [(np.arange(512, dtype=np.float32).reshape(32, 16) + start) % 5]
            shared = [mx.array(wanted[0])]
            for depth in range(12):
                with mx.stream(streams[depth % 4]):
                    shared.append(step(mx, shared[-1], shared[depth // 2]))
                wanted.append(step(np, wanted[-1], wanted[depth // 2]))
            list(threads.map(partial(work, shared=shared, wanted=wanted), range(8)))


def assert_flat(step, steps=10_000):
    def held(numbers):
        for number in numbers:
            step(number)
        mx.synchronize()
        return resident_memory(), mx.get_active_memory()

    (early, active), (late, later_active) = held(range(1000)), held(range(1000, 1000 + steps))
    assert later_active == active and late - early < 2**23


@pytest.fixture
def hardware(device):
    if is_software(device):
        pytest.skip("the lavapipe of Mesa 22 itself leaks in this loop")


@pytest.mark.slow
@pytest.mark.usefixtures("hardware", "exact_memory")
@isolated
def test_memory_is_flat_over_ten_thousand_training_steps(device):
    model, optimizer = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3)), optimizers.AdamW(1e-3)
    state, x = [model.state, optimizer.state], mx.random.normal((16, 4))

    def update(x):
        loss = lambda: nn.losses.cross_entropy(model(x), x[:, :3].argmax(1), reduction="mean")
        optimizer.update(model, nn.value_and_grad(model, loss)()[1])

    compiled = mx.compile(update, inputs=state, outputs=state)
    assert_flat(lambda number: ((update if number % 10 == 0 else compiled)(x), mx.eval(state)))


@pytest.mark.slow
@pytest.mark.usefixtures("exact_memory")
@isolated
def test_memory_is_flat_over_ten_thousand_decoded_tokens(device):
    window, table, mix = 100, nn.Embedding(50, 64), nn.QuantizedLinear(64, 64)
    cache, token = [mx.zeros((1, 1, window, 64))], [mx.array([[1]])]

    def step(number):
        x = mx.fast.rope(
            mix(table(token[0]))[None], 64, traditional=False, base=1e4, scale=1.0, offset=number
        )
        cache[0][:, :, number % window : number % window + 1] = x
        seen = cache[0][:, :, : number % window + 1]
        x = mx.fast.rms_norm(mx.fast.scaled_dot_product_attention(x, seen, seen, scale=0.1), None, 1e-5)
        before, token[0] = token[0], table.as_linear(x[0]).argmax(-1)
        mx.async_eval(token)
        assert 0 <= before.item() < 50

    assert_flat(step)


def interrupted_save(path, kind, prelude=""):
    code = f"""
import resource, signal, sys, unipool.core as mx
sys.path.insert(0, {os.path.dirname(__file__)!r})
from test_files import SAVERS
x = mx.random.uniform(shape=(1 << 24,), stream=mx.cpu)
{prelude}
SAVERS[{kind!r}](mx, {str(path)!r}, x)
"""
    SAVERS[kind](mx, path, mx.arange(5.0))
    settings = {**os.environ, "UNIPOOL_GPU": "none"}
    return subprocess.Popen([sys.executable, "-c", code], env=settings, stderr=subprocess.PIPE, text=True)


@each_format
def test_a_save_that_finds_no_room_leaves_the_old_file(kind, tmp_path):
    limit = f"resource.setrlimit({resource.RLIMIT_FSIZE}, (1 << 20, 1 << 20))"
    child = interrupted_save(path := tmp_path / f"x.{kind}", kind, limit)
    assert path.name in child.communicate(timeout=120)[1] and child.returncode == 1
    same(only(mx.load(path)), np.arange(5))
    assert os.listdir(tmp_path) == [path.name]


def test_a_save_that_is_killed_leaves_the_old_file(tmp_path):
    child = interrupted_save(path := tmp_path / "x.compressed.npz", "compressed.npz")
    while child.poll() is None and not any(part.stat().st_size for part in tmp_path.glob(".unipool-*")):
        time.sleep(0.001)
    child.kill()
    child.communicate()
    assert child.returncode == -signal.SIGKILL
    same(only(mx.load(path)), np.arange(5))
