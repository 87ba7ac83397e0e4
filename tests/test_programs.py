"""The programs in examples/, also with MLX's import through `python -m unipool`."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import unipool.core as mx
from support import TESTS, python

EXAMPLES = pathlib.Path(TESTS).parent / "examples"


@pytest.fixture(params=["unipool", "mlx"])
def run(request, device, tmp_path):
    def run(name, *arguments):
        script, runner = EXAMPLES / name, []
        if request.param == "mlx":
            source = script.read_text().replace("import unipool.core as", "import mlx.core as")
            script, runner = tmp_path / name, ["-m", "unipool"]
            script.write_text(source)
        env = {**os.environ, **({"UNIPOOL_GPU": "none"} if device == mx.cpu else {})}
        command = [sys.executable, *runner, script, *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_first_product(run, device):
    assert run("first_product.py") == [f"(1024, 1024) mlx.core.float32 Device({device.name}, 0)"]


def test_no_location(run):
    assert run("no_location.py") == ["array([2, 4, 6, 8], dtype=float32)"]


def test_two_streams(run):
    assert run("two_streams.py") == ["array([2, 3, 4], dtype=float32)"]


def test_lazy(run):
    assert run("lazy.py") == ["kernels so far: 0", "array([0, 2, 4, 6], dtype=float32)", "kernels so far: 1"]


@pytest.mark.parametrize("power", [25, pytest.param(28, marks=pytest.mark.slow)])
def test_one_pool(run, device, power):
    steps = [
        re.match(r"\w+: sum (\d+), (\d+) bytes", line).groups() for line in run("one_pool.py", str(power))
    ]
    assert [int(total) for total, _ in steps] == [2**power] * 3
    # Beside a discrete GPU, only the total crosses the bus.
    assert max(int(copied) for _, copied in steps) <= (
        0 if mx.device_info().get("unified_memory", True) else 4
    )


@pytest.mark.slow
def test_one_pool_needs_its_gibibyte_once(gpu):
    if not mx.device_info()["unified_memory"] or sys.platform != "linux":
        pytest.skip("needs unified memory and /proc")
    # Not getrusage, whose peak starts at that of the parent process.
    peak = python(f"""
        import runpy
        runpy.run_path({str(EXAMPLES / "one_pool.py")!r})
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """).split()[-1]
    assert int(peak) * 1024 < 2**30 + 300e6
