"""Helpers shared by the suite."""

import ctypes
import functools
import importlib
import inspect
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

TESTS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def missing(what):
    """Skips the test, or fails it under UNIPOOL_TEST_STRICT=1."""
    (pytest.fail if os.environ.get("UNIPOOL_TEST_STRICT") == "1" else pytest.skip)(f"needs {what}")


def require(module):
    """Imports a package of the `test` extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        missing(module)


def is_software(device):
    """Whether it is lavapipe, which takes up to a second to compile a shader."""
    import unipool.core as mx

    return device == mx.gpu and "llvmpipe" in mx.device_info(mx.gpu)["device_name"]


def to_numpy(array):
    """The values of an array of unipool or MLX; bfloat16 is widened to float32."""
    if str(array.dtype).endswith("bfloat16"):
        return np.array(array.tolist(), np.float32).reshape(array.shape)
    return np.array(array)


def same(got, want, rtol=0.0, atol=0.0):
    """Checks the shape and the values; NaN equals NaN."""
    want = to_numpy(want) if hasattr(want, "at") else np.asarray(want)
    assert got.shape == want.shape
    if rtol or atol:
        np.testing.assert_allclose(to_numpy(got), want, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(to_numpy(got), want)


def python(code, seconds=120, **env):
    """Runs code in a new interpreter with `mx` imported, and returns what it prints."""
    command = [sys.executable, "-c", "import unipool.core as mx\n" + inspect.cleandoc(code)]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=seconds)
    assert done.returncode >= 0, f"crash: {signal.Signals(-done.returncode).name}\n{done.stderr[-2000:]}"
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()


def isolated(test):
    """Runs the test's body in an interpreter of its own, so that a crash or a hang fails only that test."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        import unipool.core as mx

        device = "gpu" if mx.default_device() == mx.gpu else "cpu"
        values = {
            name: f"pathlib.Path({str(value)!r})" if name == "tmp_path" else f"mx.{device}"
            for name, value in fixtures.items()
        }
        python(f"""
            import pathlib, runpy, sys
            sys.path[:0] = {[TESTS, os.path.dirname(test.__code__.co_filename)]!r}
            mx.set_default_device(mx.{device})
            body = runpy.run_path({test.__code__.co_filename!r})[{test.__name__!r}].__wrapped__
            body({", ".join(f"{name}={value}" for name, value in values.items())})
        """)

    return wrapper


def peak_memory(work):
    """The most bytes that evaluating the result of `work()` adds to those in use."""
    import unipool.core as mx

    mx.synchronize(), mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(work())
    return mx.get_peak_memory() - before


def resident_memory():
    """The bytes of this process that are in use. It must have started under the `exact_memory` fixture."""
    assert os.environ["MIMALLOC_PURGE_DELAY"] == "0"
    # Drivers allocate with glibc, which keeps free pages until it is asked.
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
