"""What unipool says of a machine: `unipool check` and `info`, and the cards of a stand-in driver."""

import ctypes
import os
import pathlib
import re
import subprocess
import sys

import pytest

import unipool.core as mx
from support import TESTS, missing

COMMAND = "import sys; from unipool._command import main; sys.exit(main())"


def run(code, *arguments, **env):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=600)


def test_check_finds_that_the_gpu_agrees(gpu):
    done = run(COMMAND, "check")
    assert done.returncode == 0 and done.stdout.endswith("families agree.\n"), done.stdout + done.stderr
    assert mx.device_info(gpu)["device_name"] in done.stdout


def test_without_a_gpu_the_causes_wait_for_verbose():
    assert "\ngpu      none; --verbose says why\n" in run(COMMAND, "info", UNIPOOL_GPU="none").stdout
    assert "UNIPOOL_GPU=none" in run(COMMAND, "info", "--verbose", UNIPOOL_GPU="none").stdout
    done = run(COMMAND, "check", UNIPOOL_GPU="none")
    assert done.returncode == 1 and "No GPU" in done.stderr


DRIVER = """
#include <stdlib.h>
static int setting(const char* name) { return atoi(getenv(name)); }
int cuDriverGetVersion(int* version) { *version = setting("DRIVER"); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
    *value = which == 75 ? setting("CARD") / 10 : which == 76 ? setting("CARD") % 10 : 1;
    return 0;
}
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A folder with a driver whose other functions do nothing, and NVRTC 13."""
    compilers = [file for path in sys.path for file in pathlib.Path(path).glob("nvidia/*/lib/libnvrtc.so.13")]
    if not compilers:
        missing("NVRTC 13")
    for installed in ("libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so.12"):
        try:
            ctypes.CDLL(installed)
        except OSError:
            continue
        pytest.skip("NVRTC 12 is installed")
    folder, table = tmp_path_factory.mktemp("cuda"), pathlib.Path(TESTS, "../crates/cuda/src/driver.rs")
    names = [name for name in re.findall(r"fn (cu\w+)\(", table.read_text()) if f"int {name}(" not in DRIVER]
    (folder / "driver.c").write_text(DRIVER + "".join(f"int {name}() {{ return 0; }}\n" for name in names))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", folder / "driver.c"], check=True)
    return folder, compilers[0]


def opened(folders, driver, card):
    code = "import unipool.core as mx; print([mx.cuda.is_available() for _ in range(2)][1])"
    path = os.pathsep.join(map(str, folders))
    done = run(code, UNIPOOL_GPU="", LD_LIBRARY_PATH=path, DRIVER=str(driver), CARD=str(card))
    assert done.returncode == 0, done.stderr
    return done.stdout == "True\n", done.stderr


@pytest.mark.parametrize("card", [75, 86, 89, 120])
def test_cards_that_cuda_13_serves_open_in_silence(stand_in, card):
    assert opened(stand_in[:1], 13000, card) == (True, "")


@pytest.mark.parametrize("driver, card", [(12080, 86), (13000, 70)])
def test_a_card_that_needs_cuda_12_says_so_once(stand_in, driver, card):
    is_open, complaint = opened(stand_in[:1], driver, card)
    assert not is_open and complaint.count("\n") == 1 and '"unipool[cuda12]"' in complaint


def test_an_older_driver_takes_the_older_compiler(stand_in, tmp_path):
    (tmp_path / "libnvrtc.so.12").symlink_to(stand_in[1])
    assert opened([stand_in[0], tmp_path], 12080, 86) == (True, "")
