"""What is particular to Metal and Vulkan: the limits of bindings and buffers, and a failing driver."""

import ctypes
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

import unipool.core as mx
from support import TESTS, is_software, python, same
from unipool import pool


@pytest.fixture
def wgpu(gpu):
    if mx.cuda.is_available():
        pytest.skip("the GPU is CUDA's")
    return gpu


def test_looking_for_a_device_prints_nothing(wgpu):
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    code = "import unipool.core as mx; mx.eval(mx.ones(3, stream=mx.gpu) + 1)"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_the_plain_shaders_can_be_asked_for(wgpu):
    code = "x = mx.arange(4096).reshape(2, -1) % 3; print(x.sum(1).tolist(), (x * 1.0 @ x.T).tolist())"
    assert python(code, UNIPOOL_WGPU_PLAIN="1") == python(code, UNIPOOL_GPU="none")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "test_products[2-72-200-40-a-float16]",
        "test_grouped_quantized_products[True-float16-{'bits': 3, 'group_size': 32}]",
        "test_attention[90-50-20-6-causal-float16]",
        "test_attention_whose_scores_keep_rising[float16]",
    ],
)
def test_cooperative_matrices_on_a_recent_lavapipe(wgpu, case):
    """Its matrices are 8 by 8 of float16, for subgroups of 8."""
    assert passes_on_a_recent_lavapipe(f"test_wgpu_tiles.py::{case}") == 1


@pytest.mark.slow
def test_binding_arrays_on_a_recent_lavapipe(wgpu):
    """With them, the members of a horizontal launch share a dispatch."""
    assert passes_on_a_recent_lavapipe("test_horizontal.py") > 20


def passes_on_a_recent_lavapipe(tests):
    if "UNIPOOL_TEST_MESA" not in os.environ:
        pytest.skip("needs UNIPOOL_TEST_MESA")
    (driver,) = pathlib.Path(os.environ["UNIPOOL_TEST_MESA"]).glob("share/vulkan/icd.d/lvp_*.json")
    environment = {**os.environ, "VK_ICD_FILENAMES": str(driver), "UNIPOOL_WGPU_PLAIN": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"{TESTS}/{tests}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout
    return int(re.search(r"(\d+) passed", done.stdout)[1])


@pytest.mark.slow
def test_routines_take_arrays_larger_than_a_binding(wgpu):
    rows = (1 << 27 if is_software(wgpu) else 1 << 30) // 4096 + 64
    x = mx.arange(rows, dtype=mx.float32)[:, None] + mx.zeros((rows, 1024))
    chosen, ones = mx.array([0, rows // 2, rows - 1]), mx.ones((1, 1024)) / 1024
    mx.eval(x, ones)
    pool.reset_stats()
    same(x[chosen][:, 7], chosen)
    same(x.at[chosen].add(1.0)[-2:, 0], [rows - 2, rows])
    same(mx.cummax(x, 1)[-1, -1], rows - 1)
    same(ones @ x.T, np.arange(rows)[None])
    same(mx.conv1d(x[None], ones[None], stride=rows // 2 - 1)[0, :, 0], [0, rows // 2 - 1, rows - 2])
    same(
        mx.softmax(x.reshape(16384, -1).T[:8], -1)[:, -1],
        mx.softmax(x.reshape(16384, -1).T[:8], -1, stream=mx.cpu)[:, -1],
        rtol=1e-5,
    )
    assert pool.stats()["cpu_fallbacks"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shared", "private"])
def test_an_array_larger_than_any_buffer_falls_to_the_cpu_where_it_must(wgpu, mode):
    if not is_software(wgpu):
        pytest.skip("only lavapipe's largest buffer is known: 2 GiB")
    pool.set_default_storage_mode(mode)
    try:
        x = mx.concatenate([mx.arange(1024), mx.broadcast_to(mx.array(7), (1 << 29,))])
        pool.reset_stats()
        mx.eval(x)
        same(x[1020:1026] + 1, [1021, 1022, 1023, 1024, 8, 8])
        assert pool.stats()["cpu_fallbacks"] == 1
        same(x[-2:] + 1, [8, 8])
        assert pool.stats()["cpu_fallbacks"] == 2
    finally:
        pool.set_default_storage_mode(None)


def test_a_mapped_file_is_read_in_place_on_unified_memory(wgpu, tmp_path):
    values = np.arange(1 << 20, dtype=np.int32)
    mx.save_safetensors(tmp_path / "x.safetensors", {"odd": mx.ones(3, mx.int32), "x": mx.array(values)})
    pool.reset_stats()
    x = mx.load(tmp_path / "x.safetensors", mmap=True)["x"]
    assert x.max().item() == x.max(stream=mx.cpu).item() == values[-1]
    copies = pool.stats()["copied_bytes"] // values.nbytes
    assert copies == 0 if mx.device_info(mx.gpu)["unified_memory"] else copies <= 1


@pytest.fixture
def faulty_vulkan(wgpu, tmp_path):
    """The environment of a process whose Vulkan calls can be made to fail."""
    if sys.platform != "linux":
        pytest.skip("the stand-in is for Vulkan's loader")
    ctypes.CDLL("libvulkan.so.1")
    mapped = pathlib.Path("/proc/self/maps").read_text().split()
    real = next(word for word in mapped if "/libvulkan.so" in word)
    command = [
        "cc",
        "-shared",
        "-fPIC",
        f"{TESTS}/faulty_vulkan.c",
        "-ldl",
        "-o",
        tmp_path / "libvulkan.so.1",
    ]
    subprocess.run(command, check=True)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, "REAL_VULKAN": real, "UNIPOOL_GPU": "wgpu"}


def test_loaded_weights_need_no_import_on_unified_memory(faulty_vulkan, tmp_path):
    if not mx.device_info(mx.gpu)["unified_memory"]:
        pytest.skip("needs unified memory")
    mx.save_safetensors(tmp_path / "w.safetensors", {"w": mx.arange(1 << 20)})
    code = f"""
        import ctypes, numpy, unipool
        mx.eval(mx.ones(1) + 1)
        ctypes.CDLL("libvulkan.so.1").fail(b"vkGetMemoryHostPointerPropertiesEXT", -13)
        loaded = mx.load({str(tmp_path / "w.safetensors")!r})["w"]
        for weights in loaded, mx.array(numpy.arange(1 << 20, dtype="i4")), mx.add(loaded, 0, stream=mx.cpu):
            mx.eval(weights)
            unipool.pool.reset_stats()
            print(weights.max().item(), unipool.pool.stats()["copied_bytes"] >> 20)
    """
    # What the CPU computes is imported, and so shows that the driver refuses.
    assert python(code, **faulty_vulkan).splitlines() == ["1048575 0", "1048575 0", "1048575 4"]


FAILING = """
import ctypes
driver = ctypes.CDLL("libvulkan.so.1")
x = mx.arange(5.0, stream=mx.cpu)
assert (x + 1).sum().item() == 15

def attempt():
    try:
        print(mx.contiguous(mx.broadcast_to(x.exp(), (1 << 22, 5)))[-1, 0].item())
    except (RuntimeError, MemoryError) as error:
        print(type(error).__name__, error)

driver.fail(b"%s", %d)
attempt()
with mx.stream(mx.cpu):
    print((x * 2).sum().item())
driver.fail(b"", 0)
attempt()
"""


@pytest.mark.parametrize(
    "calls, status, error, recovers",
    [
        ("vkQueueSubmit", -4, "RuntimeError [wgpu] The device is lost", False),
        ("vkWaitSemaphores vkGetSemaphoreCounterValue", -4, "RuntimeError [wgpu] The device is lost", False),
        ("vkCreateComputePipelines", -13, "RuntimeError [wgpu] The driver failed to compile a shader", True),
        ("vkAllocateMemory", -2, "MemoryError [wgpu] Out of GPU memory", True),
    ],
    ids=["lost at once", "lost while working", "no shader", "no memory"],
)
def test_a_failing_driver_is_named_and_the_cpu_goes_on(faulty_vulkan, calls, status, error, recovers):
    during, on_cpu, after = python(FAILING % (calls, status), **faulty_vulkan).splitlines()
    assert during.startswith(error) and on_cpu == "20.0"
    assert after == ("1.0" if recovers else during)


@pytest.mark.parametrize("queries", [1, 20])
def test_minus_infinity_in_a_mask_hides_a_key_that_is_nan(wgpu, queries):
    q, k = mx.ones((1, 1, queries, 8)), mx.ones((1, 1, 3, 8)) * mx.array([1, mx.nan, 1])[:, None]
    got = mx.fast.scaled_dot_product_attention(q, k, mx.ones_like(k), scale=1, mask=mx.array([0, -mx.inf, 0]))
    assert mx.array_equal(got, q)
