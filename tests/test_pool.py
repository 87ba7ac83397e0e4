"""The pool, by its counters: what is copied, where bytes are kept, and what is accounted for."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unipool.core as mx
from support import same
from unipool import pool

COUNT = 1 << 18
BYTES = 4 * COUNT


def counted(action):
    mx.synchronize()
    pool.reset_stats()
    action()
    return pool.stats()


def is_unified():
    return mx.device_info(mx.gpu)["unified_memory"]


def alternate(x):
    for stream in (mx.gpu, mx.cpu) * 3:
        assert mx.sum(x, stream=stream).item() == COUNT


def test_snapshot_is_one_counted_copy():
    source = np.ones(COUNT, np.float32)
    stats = counted(lambda: mx.array(source))
    assert stats["copied_bytes"] == stats["snapshot_bytes"] == BYTES
    assert set(counted(lambda: None).values()) == {0}


@pytest.mark.parametrize("origin", ["numpy", "cpu", "gpu"])
def test_an_array_crosses_the_bus_at_most_once(gpu, origin):
    x = (
        mx.array(np.ones(COUNT, np.float32))
        if origin == "numpy"
        else mx.ones(COUNT, stream=getattr(mx, origin))
    )
    mx.eval(x)
    stats = counted(lambda: alternate(x))
    assert stats["copied_bytes"] == 0 if is_unified() else BYTES <= stats["copied_bytes"] < BYTES + 64
    assert stats["cpu_fallbacks"] == 0


def test_adopted_memory_is_read_in_place_and_never_stale(gpu):
    source = np.ones(COUNT + 1, np.float32)[1:]
    x = mx.asarray(source, copy=False)
    assert counted(lambda: alternate(x))["copied_bytes"] < 64
    source[:] = 2
    assert x.sum().item() == 2 * COUNT


def test_a_write_through_a_view_reaches_the_gpu(gpu):
    x = mx.ones(COUNT)
    view = np.asarray(x)
    for value in (2, 3):
        view[:] = value
        assert x.sum().item() == value * COUNT
    view[:] = 4
    del view
    assert x.sum().item() == 4 * COUNT


def test_equal_results_do_not_share_a_buffer(device):
    x = mx.arange(8.0)
    a, b = x + 1, x + 1
    mx.eval(a, b)
    np.asarray(a)[0] = 9
    assert (a[0].item(), b[0].item()) == (9, 1)


def test_default_mode_follows_the_hardware(gpu):
    assert (
        pool.default_storage_mode()
        == pool.storage_mode(mx.ones(4))
        == ("shared" if is_unified() else "managed")
    )


@pytest.mark.parametrize("mode", ["shared", "managed", "private"])
def test_storage_modes(gpu, mode):
    x = pool.with_storage_mode(mx.ones(COUNT), mode)
    assert pool.storage_mode(x) == mode
    crossings = counted(lambda: alternate(x))["copied_bytes"] // BYTES
    assert crossings == {"shared": 0, "managed": 1, "private": 3}[mode]

    pool.set_default_storage_mode(mode)
    try:
        assert pool.storage_mode(x + 1) == pool.default_storage_mode() == mode
    finally:
        pool.set_default_storage_mode(None)


def test_unknown_mode():
    with pytest.raises(ValueError, match="'shared', 'managed' or 'private'"):
        pool.set_default_storage_mode("memoryless")


def test_views_allocate_nothing(device):
    x = mx.ones((512, 512))
    mx.eval(x)
    views = [x.T, x[1:, ::-2], x.reshape(-1), x.view(mx.int32), mx.broadcast_to(x, (2, 512, 512))]
    stats = counted(lambda: mx.eval(views))
    assert stats["allocated_bytes"] == stats["kernels"] == 0
    assert mx.get_array_buffer_size(x, views) == x.nbytes


def test_assignment_updates_in_place(device):
    cache = mx.zeros((64, 4096))
    mx.eval(cache)

    def fill():
        for row in range(8):
            cache[row : row + 1] = mx.full((1, 4096), row + 1.0)
            mx.async_eval(cache)
        mx.eval(cache)

    assert counted(fill)["allocated_bytes"] < cache.nbytes
    same(cache[:10, 0], [*range(1, 9), 0, 0])


def test_memory_accounts(device):
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    x = mx.ones(COUNT)
    mx.eval(x)
    mx.synchronize()
    assert before + BYTES <= mx.get_active_memory() <= mx.get_peak_memory()
    del x
    assert mx.get_active_memory() == before and mx.get_cache_memory() >= BYTES

    limit = mx.set_cache_limit(0)
    assert mx.get_cache_memory() == 0 and mx.set_cache_limit(limit) == 0
    limit = mx.set_memory_limit(1 << 30)
    assert mx.get_memory_limit() == mx.set_memory_limit(limit) == 1 << 30


def test_arrays_that_outgrow_a_container_raise_and_the_process_recovers():
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private_mounts, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    if "SwapTotal: 0 kB" not in " ".join(Path("/proc/meminfo").read_text().split()):
        pytest.skip("needs a machine without swap")
    # Only this child sees the files that say that its container allows 256 MiB.
    script = """
        mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory || exit
        echo 268435456 | tee /sys/fs/cgroup/memory.max > /sys/fs/cgroup/memory/memory.limit_in_bytes
        exec "$0" -c "$1"
    """
    code = """if True:
        import unipool.core as mx
        held = []
        try:
            while len(held) < 20:
                mx.eval(block := mx.zeros(32 << 20, mx.uint8))
                held.append(block)
        except MemoryError:
            count, held = len(held), None
            print(count, mx.ones(200 << 20, mx.uint8).max().item())
    """
    command = [*private_mounts, "sh", "-c", script, sys.executable, code]
    done = subprocess.run(command, env={**os.environ, "UNIPOOL_GPU": "none"}, capture_output=True, text=True)
    assert done.stdout == "7 1\n", done.stderr


def test_a_limit_may_be_of_any_size():
    for set_limit in (mx.set_cache_limit, mx.set_memory_limit):
        assert set_limit(set_limit(2**64 - 1)) >= 2**62
