"""Devices, streams, threads, signals and exit."""

import copy
import enum
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import unipool
import unipool.core as mx
from support import isolated, python, same


def endless(steps=100_000):
    """A result that takes hours, or minutes with fewer steps."""
    x = step = mx.full((1024, 1024), 1 / 1024)
    for _ in range(steps):
        x = x @ step
    return x


def test_devices():
    cpu = mx.Device(mx.cpu)
    assert (repr(cpu), repr(mx.cpu), cpu.type) == ("Device(cpu, 0)", "DeviceType.cpu", mx.cpu)
    assert cpu == mx.cpu and mx.cpu == cpu and cpu != mx.gpu and cpu != mx.Device(mx.cpu, 1) and cpu != 0
    assert {cpu: 1}[mx.cpu] == 1
    assert pickle.loads(pickle.dumps([cpu, mx.gpu])) == copy.deepcopy([cpu, mx.gpu]) == [cpu, mx.gpu]
    assert mx.device_count(mx.cpu) == 1 and not mx.is_available(mx.Device(mx.cpu, 1))
    with pytest.raises(ValueError, match=r"Device\(cpu, 1\)"):
        mx.set_default_device(mx.Device(mx.cpu, 1))


def test_device_info(device):
    info = mx.device_info()
    assert info == mx.device_info(device) and info["device_name"] and info["architecture"]
    assert not mx.metal.is_available()
    assert mx.cuda.is_available() == bool(mx.cuda.get_arch_list())


@pytest.mark.parametrize(("choice", "cause"), [("none", "UNIPOOL_GPU=none"), ("other", "cuda, wgpu or none")])
def test_missing_gpu_says_what_was_looked_for(choice, cause):
    code = """
        try:
            mx.add(1, 2, stream=mx.gpu)
        except ValueError as error:
            print(mx.is_available(mx.gpu), mx.device_info(mx.gpu), error)
    """
    output = python(code, UNIPOOL_GPU=choice)
    assert output.startswith("False {}") and cause in output


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_import_opens_no_gpu():
    assert (
        python("print([line for line in open('/proc/self/maps') if 'libcuda.' in line or 'vulkan' in line])")
        == "[]"
    )


def test_stream_contexts_nest_and_unwind(device):
    first, outer, inner = mx.default_stream(device), mx.new_stream(device), mx.new_stream(mx.cpu)
    assert outer.device == device and outer != first and repr(outer).startswith("Stream(Device(")
    with mx.stream(outer):
        with pytest.raises(KeyError), mx.stream(inner):
            assert (mx.default_device(), mx.default_stream(mx.cpu)) == (mx.cpu, inner)
            raise KeyError
        assert (mx.default_device(), mx.default_stream(device)) == (device, outer)
    assert mx.default_stream(device) == first


def test_default_streams_belong_to_their_thread(device):
    local = mx.new_thread_local_stream(device)

    def resolve():
        with mx.stream(local):
            found = mx.default_stream(device)
        mx.set_default_stream(found)
        mx.synchronize(local)
        return found

    first = mx.default_stream(device)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        streams = [pool.submit(resolve).result() for pool in (one, one, other)]
        one.submit(mx.clear_streams).result()
        assert one.submit(resolve).result() != streams[0]
    assert streams[0] == streams[1] != streams[2] and mx.default_stream(device) == first


def test_results_pass_between_streams(device):
    streams = [mx.cpu, device, mx.new_stream(mx.cpu), mx.new_stream(device), mx.auto]
    x = mx.zeros(1000, mx.int32)
    for step in range(50):
        x = mx.cumsum(x * 0 + 1, stream=streams[step % 5]) + x
        if step % 7 == 0:
            mx.async_eval(x)
    same(x, range(50, 50_001, 50))


@isolated
def test_one_stream_finishes_while_another_is_busy(device):
    with mx.stream(mx.new_stream(mx.cpu)):
        mx.async_eval(endless())
    assert (mx.arange(4) * 2).sum().item() == 12


@pytest.mark.parametrize("read", [repr, mx.array.item, mx.array.tolist, memoryview, float, bool, mx.eval])
def test_reading_evaluates(device, read):
    mx.synchronize()
    unipool.pool.reset_stats()
    x = mx.ones(3).sum()
    assert x.shape == () and unipool.pool.stats()["kernels"] == 0
    read(x)
    assert unipool.pool.stats()["kernels"] > 0


def test_threads_share_lazy_arrays(device):
    shared = mx.arange(1000) * 2
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda n: (shared + n).sum().item(), range(40)))
        made_there = pool.submit(lambda: mx.arange(3) * 3).result()
    assert totals == [999_000 + 1000 * n for n in range(40)]
    same(made_there, [0, 3, 6])


@isolated
def test_waiting_lets_other_threads_and_signals_through():
    x = endless()
    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        mx.eval(x)
    with mx.stream(mx.new_stream(mx.cpu)):
        assert mx.ones(2).sum().item() == 2


@isolated
def test_exit_with_work_in_flight(device):
    import numpy as np

    adopted = mx.asarray(np.ones(1024, np.float32), copy=False)
    x, step = adopted.reshape(512, 2), mx.full((512, 512), 1 / 512)
    for _ in range(100_000):
        x = step @ x
    mx.async_eval(x)
    with mx.stream(mx.cpu):
        mx.async_eval(endless() + adopted)
        threading.Thread(target=mx.eval, args=(endless(),), daemon=True).start()


def test_config(monkeypatch):
    monkeypatch.setenv("UNIPOOL_TEST_SETTING", "2")
    assert (mx.config.get("UNIPOOL_TEST_UNSET", 1), mx.config.get("UNIPOOL_TEST_SETTING", 1)) == (1, 2)
    mx.config.update("UNIPOOL_TEST_SETTING", 3)
    before = mx.tf32()
    with (
        mx.config.scoped_update(UNIPOOL_TEST_SETTING=4, MLX_ENABLE_TF32=not before),
        ThreadPoolExecutor(1) as pool,
    ):
        assert mx.config.get("UNIPOOL_TEST_SETTING", 1) == 4 and mx.tf32() != before
        assert pool.submit(mx.config.get, "UNIPOOL_TEST_SETTING", 1).result() == 3
    assert mx.config.get("UNIPOOL_TEST_SETTING", 1) == 3 and mx.tf32() == before


@pytest.mark.parametrize(
    "call",
    [
        "mx.grad(pause)(x)",
        "mx.vmap(pause)(x[None])",
        "mx.compile(pause)(x)",
        "mx.export_function(io.BytesIO(), pause, x)",
        "mx.add(type('Lazy', (), {'__mlx_array__': lambda _: pause(x)})(), 1)",
    ],
)
def test_exit_while_a_daemon_thread_is_in_a_callback(call):
    code = f"""
        import io, threading, time
        x, entered = mx.array(1.0), threading.Event()
        def pause(x):
            entered.set()
            while True:
                time.sleep(0.001)
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        time.slow_exit = SlowExit()
        threading.Thread(target=lambda: {call}, daemon=True).start()
        print(entered.wait(60))
    """
    assert python(code) == "True"


def test_device_types_and_dtype_categories_are_enums():
    assert list(mx.DeviceType) == [mx.cpu, mx.gpu, mx.auto] and mx.DeviceType(1) is mx.DeviceType["gpu"]
    assert isinstance(mx.floating, enum.Enum) and mx.DtypeCategory(1) is mx.floating
    for member in (mx.cpu, mx.floating):
        assert pickle.loads(pickle.dumps(member)) is member
    assert mx.cpu == mx.Device(mx.cpu) and {mx.cpu: 1}[mx.Device(mx.cpu)] == 1
