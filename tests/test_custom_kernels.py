"""Users' own CUDA kernels."""

import numpy as np
import pytest

import unipool.core as mx
from support import same

RANK = "auto i = cooperative_groups::this_grid().thread_rank();"
ADD_SCALED = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry add_scaled(.param .u64 x, .param .u64 out, .param .f32 factor) {
    .reg .u64 from, to, offset;
    .reg .u32 thread;
    .reg .f32 a, b, c;
    mov.u32 thread, %tid.x;
    mul.wide.u32 offset, thread, 4;
    ld.param.u64 from, [x];
    ld.param.u64 to, [out];
    ld.param.f32 c, [factor];
    add.u64 from, from, offset;
    add.u64 to, to, offset;
    ld.f32 a, [from];
    ld.f32 b, [to];
    fma.rn.f32 b, a, c, b;
    st.f32 [to], b;
}
"""


def like(x, **more):
    return {
        "inputs": [x],
        "output_shapes": [x.shape],
        "output_dtypes": [x.dtype],
        "grid": (x.size, 1, 1),
        "threadgroup": (256, 1, 1),
        **more,
    }


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "files", [[], ["cuda_fp16.h", "cuda_bf16.h", "cooperative_groups.h", "cuda/std/cstdint"]]
)
def test_a_kernel_with_template_arguments(dtype, files, cuda):
    header = "".join(f"#include <{file}>\n" for file in files)
    source = f"""{RANK}
        T wide = inp[i];
        if constexpr (NEGATE) wide = -wide;
        out[i] = exp(wide) * N * (WARP_SIZE / 32);"""
    kernel = mx.fast.cuda_kernel("exp", ["inp"], ["out"], source, header)
    x = mx.linspace(-1, 1, 512).astype(getattr(mx, dtype)).reshape(16, 32).T
    run = lambda x: kernel(**like(x * 2, template=[("T", mx.float32), ("N", 3), ("NEGATE", True)]))[0] + 1
    for form in (run, mx.compile(run)):
        same(form(x), mx.exp(-2 * x) * 3 + 1, rtol=2e-2)


def test_strided_inputs_several_outputs_and_shared_memory(cuda):
    source = f"""{RANK}
        extern __shared__ int staged[];
        staged[20000 + i] = x[elem_to_loc(i, x_shape.data(), x_strides.data(), x_ndim)];
        __syncthreads();
        reversed[i] = staged[20000 + x_shape[0] * x_shape[1] - 1 - i];
        atomicAdd(total, float(reversed[i]));"""
    kernel = mx.fast.cuda_kernel(
        "reverse", ["x"], ["reversed", "total"], source, ensure_row_contiguous=False, shared_memory=90000
    )
    x = np.arange(48, dtype=np.int32).reshape(6, 8)
    outputs = {"output_shapes": [(24,), ()], "output_dtypes": [mx.int32, mx.float32], "init_value": 5}
    flipped, total = kernel(**like(mx.array(x)[:, ::2].T, **outputs))
    same(flipped, x[:, ::2].T.ravel()[::-1])
    assert total.item() == x[:, ::2].sum() + 5


def test_blocks_of_three_axes_are_replayed_among_other_kernels(cuda):
    source = f"{RANK} y[i] = x[i] + blockIdx.z + threadIdx.y * step[0];"
    kernel = mx.fast.cuda_kernel("place", ["x", "step"], ["y"], source)
    x, added = mx.zeros((2, 2, 3, 4)), np.arange(2).reshape(2, 1, 1, 1) + 2 * np.arange(3).reshape(3, 1)
    for turn in range(1, 6):
        for _ in range(8):
            x = mx.abs(kernel(**like(x, inputs=[x, 2], grid=(4, 3, 4), threadgroup=(4, 3, 2)))[0])
        same(x, np.broadcast_to(8 * turn * added, x.shape))


def test_a_precompiled_kernel(cuda):
    x = mx.arange(8.0)
    run = lambda **more: mx.fast.precompiled_cuda_kernel(
        **like(
            x,
            **{
                "name": "add_scaled",
                "compiled_source": ADD_SCALED,
                "scalars": [2.5],
                "init_value": 1,
                **more,
            },
        )
    )[0]
    same(run(), x * 2.5 + 1)
    for fault, message in [
        ({"name": "other"}, "other"),
        ({"scalars": []}, "3 parameters"),
        ({"compiled_source": b"?"}, "load"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            mx.eval(run(**fault))


def test_faults_are_explained_and_the_gpu_goes_on(cuda, tmp_path):
    x, make = mx.ones(4096), lambda source: mx.fast.cuda_kernel("mine", ["x"], ["y"], source)
    with pytest.raises(RuntimeError, match=r"source\(2\).*unknown_name"):
        mx.eval(make("y[0] = 1;\nunknown_name;")(**like(x)))
    with pytest.raises(RuntimeError, match="launch mine"):
        mx.eval(make("")(**like(x, threadgroup=(4096, 1, 1))))
    copy = lambda x: make(f"{RANK} y[i] = x[i];")(**like(x))[0]
    with pytest.raises(ValueError, match="cannot be transformed"):
        mx.grad(lambda x: copy(x).sum())(x)
    mx.export_function(str(tmp_path / "copy.fn"), copy, x)
    same(mx.import_function(str(tmp_path / "copy.fn"), allow_kernels=True)(x)[0], x)


def test_misuse_is_refused_on_any_machine():
    kernel, x = mx.fast.cuda_kernel("copy", ["x"], ["y"], "y[0] = x[0];"), mx.ones(4)
    with pytest.raises(RuntimeError, match="CUDA GPU"):
        kernel(**like(x))
    for call, message in [
        (lambda: mx.fast.cuda_kernel("a() {} b", ["x"], ["y"], ""), "not a name"),
        (lambda: mx.fast.cuda_kernel("copy", ["x"], [], ""), "one output"),
        (lambda: kernel(**like(x, inputs=[x, x])), "inputs and outputs"),
        (lambda: kernel(**like(x, output_dtypes=[])), "dtypes"),
        (lambda: kernel(**like(x, grid=(0, 1, 1))), "Cannot run"),
        (lambda: kernel(**like(x, template=[("1", 1)])), "not a name"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
