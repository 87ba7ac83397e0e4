"""Users' Metal kernels among other work: errors, caches, replay, transforms and files."""

import numpy as np
import pytest

import unipool.core as mx
from support import python, same
from support.kernels import has_nvrtc, record
from unipool import pool

SHIFT = "uint i = thread_position_in_grid.x; y[i] = x[i] + by;"


def shift(x, by=1.0, source=SHIFT, **more):
    """It makes its kernel anew at each call, as some packages do."""
    return record(source, {"y": (x.shape, x.dtype)}, x.size, 64, inputs={"x": x, "by": by}, **more)[0]


def test_a_loop_compiles_once_and_is_replayed(device):
    def step(x, by):
        for _ in range(8):
            x = mx.abs(shift(x, by))
        mx.eval(x)
        return x

    x = step(step(step(mx.zeros(100), 1.0), 1.0), 1.0)
    other = mx.array(np.zeros(333, np.float32))
    pool.reset_stats()
    for by in (1.0, 1.0, 1.0, 1.0, 2.0, 3.0):
        x = step(x, by)
    same(x, np.full(100, 8 * 12))
    stats = pool.stats()
    # The number is an argument, and needs no kernel to make it.
    assert (stats["kernels"], stats["plans"], stats["compilations"]) == (6 * 16, 0, 0)
    runs_it = device == mx.cpu or mx.device_info()["api"] != "vulkan"
    assert stats["cpu_fallbacks"] == (0 if runs_it else 6 * 8)
    same(shift(other), np.ones(333))
    assert pool.stats()["compilations"] == 0


def test_inputs_that_start_anywhere(device):
    source = """
        uint i = thread_position_in_grid.x;
        if (i < 8) ((device float4*)y)[i] = ((const device float4*)x)[i] + by;"""
    x = mx.arange(40.0)
    for start in (0, 1):
        same(shift(x[start : start + 32], source=source), np.arange(32) + start + 1)


def test_a_pointer_that_a_loop_advances_gets_wide_loads_on_cuda():
    if not has_nvrtc():
        pytest.skip("needs NVRTC")
    source = """
        const device float* row = x + 4 * thread_position_in_grid.x;
        for (int k = 0; k < by; ++k) {
            y[k] = row[0] + row[1] + row[2] + row[3];
            row += 256;
        }"""
    # For a GPU that NVRTC does not know, the image is PTX.
    ptx = mx.fast._compile_for_cuda(shift(mx.ones(4), 1, source), 91)
    assert b"ld.global.v4" in ptx and b"ld.global.f32" not in ptx


def test_empty_grids_and_outputs(device):
    outputs = {"y": ((2,), mx.int32), "none": ((0, 3), mx.float32)}
    for threads, expected in [(0, [7, 7]), (1, [1, 7])]:
        y, none = record("y[0] = 1;", outputs, threads, 1, init_value=7)
        assert (y.tolist(), none.shape, none.tolist()) == (expected, (0, 3), [])


@pytest.mark.parametrize(
    ("source", "header", "message"),
    [
        (
            "\n#pragma unroll\nfor (;;) y[0] = unknown;",
            "",
            r"Line 3 of its source is `for \(;;\) y",
        ),
        ("", "#define A \\\n 1\nint f() { return B; }", "Line 3 of its header"),
        ("y[0] = 1;\ny[0] = as_type<half>(x[0]);", "", "(?s)Line 2 of its source.*two types of one size"),
        (
            "",
            "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>",
            "tensor operations of Metal 4",
        ),
        ("mpp::tensor_ops::matmul2d_descriptor shape(8, 8);", "", "mpp::tensor_ops"),
        (
            "",
            '#include "mlx/backend/metal/kernels/steel/gemm/gemm.h"',
            "steel/gemm/gemm.h is a private header",
        ),
        ('{ ( "é \\', "/* ]", "does not compile"),
    ],
    ids=["source", "header", "library", "metal4", "tensor", "private", "garbage"],
)
def test_errors_name_the_users_line_and_other_work_goes_on(source, header, message, device):
    x = mx.ones(4)
    broken, sound = shift(x, source=source, header=header), shift(x)
    if device == mx.cpu and has_nvrtc():
        with pytest.raises(RuntimeError, match=message):
            mx.fast._compile_for_cuda(broken, 90)
    with pytest.raises(RuntimeError, match=message):
        mx.eval(broken + 1, sound)
    same(sound, x + 1)


def test_misuse_is_refused_at_the_call():
    x, y = mx.ones(4), {"y": ((4,), mx.float32)}
    for call, message in [
        (lambda: record("", y, 2048, 2048), "at most 1024 threads"),
        (lambda: record("", y, 4, 0), "Cannot run"),
        (lambda: record("", y, (2**20, 2**20, 1), 1), "too large"),
        (lambda: record("", {}, 1, 1), "one output"),
        (lambda: record("", y, 1, 1, inputs={"a b": x}), "not a name"),
        (lambda: record("x_shape", y, 1, 1, inputs={"x": mx.ones((1,) * 11)}), "cannot describe"),
        (lambda: shift(x.astype(mx.float64)), "float64"),
        (lambda: shift(x, compile_options={"math_mode": "quick"}), "math_mode"),
        (lambda: mx.grad(lambda x: shift(x).sum())(x), "cannot be transformed"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_variables_beyond_a_stack_are_refused():
    source = "volatile float all[50000]; all[int(x[0])] = by; y[0] = all[1];"
    with pytest.raises(RuntimeError, match="bytes of variables"):
        mx.eval(shift(mx.ones(1), source=source))


def test_math_modes(device):
    # The product is exact only if it is fused with the sum.
    x, source = mx.array([1 + 2.0**-12]), "y[0] = x[0] * x[0] + by;"
    safe, fast = (shift(x, -1.0, source, compile_options={"math_mode": mode}) for mode in ("safe", "fast"))
    assert safe.item() == 2.0**-11
    assert fast.item() in (2.0**-11, 2.0**-11 + 2.0**-24)


def test_verbose_prints_the_metal_program(capsys):
    shift(mx.ones(2, mx.float16), template=[("N", 3)], verbose=True)
    shown = capsys.readouterr().out
    for part in (SHIFT, "int N", "const device float16_t* x [[buffer(0)]]", "[[thread_position_in_grid]]"):
        assert part in shown


def test_the_disk_cache_and_a_machine_without_a_compiler(tmp_path):
    code = """
        kernel = mx.fast.metal_kernel("seven", [], ["y"], "y[0] = 7;")
        call = dict(output_shapes=[()], output_dtypes=[mx.int32], grid=(1, 1, 1), threadgroup=(1, 1, 1))
        try:
            print(kernel(inputs=[], **call)[0].item())
        except RuntimeError as error:
            print(error)"""
    settings = {"UNIPOOL_CACHE_DIR": str(tmp_path), "UNIPOOL_GPU": "none"}
    bare = {**settings, "PATH": str(tmp_path), "CXX": ""}
    assert "apt install g++" in python(code, **bare)
    assert python(code, **settings) == python(code, **bare) == "7"


def test_compiled_functions_and_custom_gradients(device):
    shifted = mx.custom_function(lambda x: shift(x))
    shifted.vjp(lambda x, cotangent, _: shift(cotangent, 2.0))
    x = mx.arange(4.0)
    same(mx.compile(mx.grad(lambda x: shifted(x).square().sum()))(x), 2 * (x + 1) + 2)


def test_a_file_with_a_kernel_is_imported_only_on_request(device, tmp_path):
    path, x = str(tmp_path / "shift.fn"), mx.arange(4.0)
    mx.export_function(path, lambda x: 2 * shift(x, 3.0), x)
    with pytest.raises((ValueError, RuntimeError), match='custom kernel "mine".*allow_kernels=True'):
        mx.import_function(path)
    same(mx.import_function(path, allow_kernels=True)(x)[0], 2 * (x + 3))
