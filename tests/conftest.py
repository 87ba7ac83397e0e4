"""Fixtures shared by the suite.

The GPU is chosen per process with UNIPOOL_GPU. `-m gpu` runs only the tests on it, `-m "not gpu"` the
others. With UNIPOOL_TEST_STRICT=1, a missing GPU or package fails instead of skipping.
"""

import os
import platform

import pytest

import unipool.core as mx
from support import TESTS, missing, require
from unipool import pool

# Results are compared with float64, which TF32's ten bits of mantissa would not bear.
os.environ.setdefault("MLX_ENABLE_TF32", "0")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--share", default="0/1", metavar="I/N", help="run every Nth test, from number I on")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.hookimpl(trylast=True, specname="pytest_collection_modifyitems")
def pytest_take_a_share(config, items):
    first, step = map(int, config.getoption("--share").split("/"))
    items[:] = items[first::step]


def find_gpu():
    if os.environ.get("UNIPOOL_GPU") == "none":
        pytest.skip("UNIPOOL_GPU=none")
    if not mx.is_available(mx.gpu):
        missing("a GPU (UNIPOOL_GPU=wgpu admits lavapipe)")
    return mx.gpu


@pytest.fixture(autouse=True)
def cpu_by_default():
    """Tests that ask for no device run on the CPU."""
    mx.set_default_device(mx.cpu)


@pytest.fixture
def gpu(cpu_by_default):
    """Runs the test with the GPU as the default device."""
    mx.set_default_device(find_gpu())
    return mx.gpu


@pytest.fixture
def cuda(gpu):
    """Runs the test only where the GPU is NVIDIA's, through CUDA, with the counters at zero."""
    if mx.device_info()["api"] != "cuda":
        pytest.skip("needs CUDA")
    pool.reset_stats()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, cpu_by_default):
    """Runs the test with each processor as the default device."""
    chosen = mx.cpu if request.param == "cpu" else find_gpu()
    mx.set_default_device(chosen)
    return chosen


@pytest.fixture
def exact_memory(monkeypatch):
    """Lets the test's child processes call `support.resident_memory`.

    mimalloc gives free pages back on a timer, and takes huge ones, so the size would swing by 10 MB."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("needs /proc and glibc")
    monkeypatch.setenv("MIMALLOC_PURGE_DELAY", "0")
    monkeypatch.setenv("MIMALLOC_ALLOW_THP", "0")
    monkeypatch.setenv("PYTHONPATH", TESTS, prepend=os.pathsep if "PYTHONPATH" in os.environ else None)


@pytest.fixture(scope="session")
def mlx():
    """The real MLX package, on its CPU, with `core`, `nn`, `optimizers` and `utils` imported."""
    core = require("mlx.core")
    assert core is not mx, "the suite compares with real MLX: do not run it through `python -m unipool`"
    core.set_default_device(core.cpu)
    for name in ("nn", "optimizers", "utils"):
        require(f"mlx.{name}")
    return require("mlx")
