"""What only an NVIDIA card can show: the pool across a bus, PyTorch's tensors, TF32 and cuFFT."""

import importlib.metadata
from pathlib import Path

import numpy as np
import pytest

import unipool.core as mx
from support import isolated, python, same
from test_gpu_kernels import agree, sample
from unipool import pool

MEBIBYTE = 1 << 20


@pytest.fixture
def card(cuda):
    if mx.device_info()["unified_memory"]:
        pytest.skip("needs a discrete card")


@pytest.fixture
def torch(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def crossed():
    stats = pool.stats()
    return stats["upload_bytes"], stats["download_bytes"]


def alternate(x, total):
    for device in (mx.gpu, mx.cpu) * 2:
        assert mx.sum(x, stream=device).item() == total


@pytest.mark.parametrize("size", [1, 4097, MEBIBYTE + 1, 9 * MEBIBYTE - 3, 203 * MEBIBYTE + 5])
def test_transfers_keep_every_byte(card, size):
    values = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    same(mx.array(values) + 1, values + 1)
    assert crossed() == (size, size) or size == 1


def test_many_small_uploads_wait_for_their_turn(card):
    parts = [mx.array(np.full(30_000, n, np.int32)) for n in range(200)]
    same(mx.stack([part.sum() for part in parts]), np.arange(200) * 30_000)


def test_an_array_from_the_host_crosses_the_bus_once(card):
    alternate(mx.array(np.ones(MEBIBYTE, np.float32)), MEBIBYTE)
    assert crossed() == (4 * MEBIBYTE, 2 * 4)


def test_an_array_from_the_card_crosses_the_bus_once(card):
    x = mx.arange(MEBIBYTE) % 2
    mx.eval(x)
    alternate(x, MEBIBYTE // 2)
    assert crossed() == (0, 4 * MEBIBYTE + 2 * 4)


def test_shared_storage_is_read_in_place(card):
    x = pool.with_storage_mode(mx.arange(MEBIBYTE) % 2, "shared")
    alternate(x, MEBIBYTE // 2)
    assert sum(crossed()) <= 2 * 4


def test_private_storage_is_copied_for_each_read_by_the_cpu(card):
    x = pool.with_storage_mode(mx.arange(MEBIBYTE) % 2, "private")
    alternate(x, MEBIBYTE // 2)
    assert crossed() == (0, 2 * 4 * MEBIBYTE + 2 * 4)


@pytest.mark.parametrize("step", [4, 1], ids=["aligned", "odd"])
def test_adopted_memory_may_overlap(card, step):
    whole = np.ones(3 * MEBIBYTE, np.float32)
    views = [
        whole[5 * step : MEBIBYTE],
        whole[MEBIBYTE:][: 9 * step],
        whole[MEBIBYTE // 2 : -7 * step],
        whole,
    ]
    adopted = [mx.asarray(view, copy=False) for view in views]
    for value in (1, 2, 3, 4):
        whole[:] = value
        assert [x.sum().item() for x in adopted] == [value * x.size for x in adopted]
        del adopted[0]
    assert (crossed()[0] == 0) == (step == 4), "only memory with an odd seam is copied"


def test_the_least_recently_used_mirror_goes_first(card):
    old, new = (mx.array(np.ones(16 * MEBIBYTE, np.float32)) for _ in range(2))
    mx.eval(old.sum())
    mx.eval(new.sum())
    mx.clear_cache()
    limit = mx.set_memory_limit(mx.get_active_memory() + 8 * MEBIBYTE)
    try:
        mx.eval(mx.arange(8 * MEBIBYTE))
    finally:
        mx.set_memory_limit(limit)
    pool.reset_stats()
    assert new.sum().item() == new.size and crossed()[0] == 0
    assert old.sum().item() == old.size and crossed()[0] == old.nbytes


@isolated
def test_the_card_works_after_running_out_of_memory(cuda):
    kept = mx.arange(5) * 2
    with pytest.raises(MemoryError, match="memory"):
        mx.eval(mx.arange(mx.device_info()["memory_size"] // 2**20 + 1)[:, None] + mx.arange(2**18))
    same(kept + 1, [1, 3, 5, 7, 9])


def test_indices_beyond_32_bits(card):
    if mx.device_info()["memory_size"] < 24 << 30:
        pytest.skip("needs 24 GiB on the card")
    labels = (np.arange(4200) % 200 + 1).astype(np.uint8)
    big = mx.contiguous(mx.broadcast_to(mx.array(labels)[:, None], (4200, MEBIBYTE)))
    mx.eval(big)
    same(big[mx.array([4199, 3000]), -1], labels[[4199, 3000]])
    same(big[:, 3:].max(axis=1), labels)
    same(big.min(axis=0)[-2:], [1, 1])
    same(mx.contiguous(big.T)[-1], labels)
    same(big.at[mx.array([4199]), mx.array([-1])].add(1)[-1, -2:], [200, 201])
    del big
    mx.clear_cache()


def test_pytorch_tensors_are_used_in_place(torch):
    tensor = torch.arange(24.0, device="cuda").reshape(4, 6)
    x = mx.from_dlpack(tensor[1:, 1:].T)
    same(x * 2, tensor[1:, 1:].T.cpu().numpy() * 2)
    tensor += 1
    torch.cuda.synchronize()
    same(x * 2, tensor[1:, 1:].T.cpu().numpy() * 2)
    assert crossed()[0] == 0


def test_pytorch_uses_arrays_in_place(torch):
    x = mx.arange(float(MEBIBYTE)).astype(mx.float32) * 2
    tensor = torch.from_dlpack(x)
    assert tensor.is_cuda and tensor[-1].item() == 2 * (MEBIBYTE - 1)
    assert pool.stats()["copied_bytes"] == 0
    tensor.zero_()
    torch.cuda.synchronize()
    assert x.max().item() == 0


def test_pytorch_can_still_copy_memory_that_is_adopted_in_part(torch):
    whole = np.ones(MEBIBYTE, np.float32)
    part = mx.asarray(whole[1000:5000], copy=False)
    assert part.sum().item() == 4000
    assert torch.from_numpy(whole[5000:]).cuda().sum().item() == MEBIBYTE - 5000


@pytest.mark.parametrize(
    "product",
    [
        "a @ b",
        "mx.gather_mm(a[:, None], b[None])",
        "mx.segmented_mm(a.T, b, mx.array([[3, 500]], mx.uint32))",
        "mx.conv2d(a.reshape(4, 8, 16, 512), b.reshape(128, 2, 2, 512))",
    ],
)
def test_tf32_trades_digits(cuda, product):
    if int(mx.device_info()["architecture"][3:]) < 80:
        pytest.skip("needs TF32")
    code = f"""
        a, b = mx.random.normal((2, 512, 512), key=mx.random.key(0))
        single = {product}
        a, b = a.astype(mx.float64), b.astype(mx.float64)
        double = {product}
        print((mx.abs(single - double).max() / mx.abs(double).max()).item())
    """
    assert float(python(code, MLX_ENABLE_TF32="0")) < 4e-6
    assert 5e-5 < float(python(code, MLX_ENABLE_TF32="1")) < 2e-3


def test_small_products_keep_their_digits_with_tf32_on(cuda):
    a, b = mx.random.normal((2, 1, 2, 96, 96))

    def products(a, b):
        gathered = mx.gather_mm(a, b, rhs_indices=mx.array([1, 0]))
        return a @ b, gathered, mx.fast.scaled_dot_product_attention(a, b, b, scale=0.1)

    with mx.config.scoped_update(MLX_ENABLE_TF32=True):
        results = products(a, b)
    for single, double in zip(results, products(a.astype(mx.float64), b.astype(mx.float64))):
        assert mx.abs(single - double).max() / mx.abs(double).max() < 4e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_fusing_changes_no_bit(cuda, dtype):
    x = y = z = sample((300, 200), dtype)
    for step in (lambda v: v * x, lambda v: v + 0.3, mx.tanh, lambda v: v * v, lambda v: v - x, mx.exp):
        y, z = step(y), step(z)
        mx.eval(z)
    assert mx.array_equal(y, z).item()


def test_approximations_give_the_nearest_bfloat16(cuda):
    x = mx.arange(1 << 16).astype(mx.uint16).view(mx.bfloat16)
    divisors = mx.concatenate([x[0x3F80:0x4000], x[::257]])[:, None]
    for function in [mx.sqrt, mx.rsqrt, mx.sigmoid, mx.tanh, lambda x: x / divisors]:
        got, wanted = (function(x.astype(dtype)).astype(x.dtype) for dtype in (x.dtype, mx.float32))
        wrong = (got != wanted) & ~(mx.isnan(got) & mx.isnan(wanted))
        # There the sigmoid is within 2⁻²⁸ of halfway between two numbers.
        is_tie = (x == -(2**-8)) & (function is mx.sigmoid)
        assert np.argwhere(np.array(wrong & ~is_tie)).tolist() == []


def test_a_damaged_or_unwritable_kernel_cache_costs_only_time(cuda, tmp_path):
    code = "print((mx.arange(5) * 3).sum().item())"
    assert python(code, UNIPOOL_CACHE_DIR=str(tmp_path)) == "30"
    entries = {path: path.read_bytes() for path in (tmp_path / "cuda").iterdir()}
    assert entries
    for path, contents in entries.items():
        path.write_bytes(contents[:100] + bytes(len(contents) - 100))
    assert python(code, UNIPOOL_CACHE_DIR=str(tmp_path)) == "30"
    assert all(path.read_bytes()[100:].strip(b"\0") for path in entries)
    assert python(code, UNIPOOL_CACHE_DIR=str(next(iter(entries)) / "below a file")) == "30"


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 64), [1]),
        ((3, 101), [1]),
        ((12, 1), [0, 1]),
        ((2, 9, 10), [1, 2]),
        ((6, 5, 7), None),
        ((2, 3, 4, 5, 6), None),
    ],
    ids=str,
)
def test_fourier_transforms(cuda, shape, axes):
    real, spectrum = sample(shape), sample(shape, "complex64")
    lengths = [shape[axis] for axis in axes or range(len(shape))]
    axes = axes or list(range(len(shape)))
    agree(lambda x: [mx.fft.fftn(x, axes=axes), mx.fft.ifftn(x, axes=axes)], spectrum, roundings=32)
    agree(lambda x: [mx.fft.rfftn(x, axes=axes), mx.fft.rfft(x.flatten()[1:])], real, roundings=32)
    # The spectrum is not that of a real signal, so this also shows what is ignored.
    agree(lambda x: mx.fft.irfftn(x, lengths, axes), spectrum, roundings=32)


def test_a_loop_that_is_replayed_as_a_graph_sees_its_new_arguments(cuda):
    def work(xp, x, step):
        for shift in range(150):
            x = xp.concatenate([x[1:], x[:1]]) * 3 + (step + shift)
        return x

    results = [work(mx, mx.arange(5 + 300 * step), step) for step in range(12)]
    for result in results:
        mx.async_eval(result)
    for step, result in enumerate(results):
        same(result, work(np, np.arange(5 + 300 * step, dtype=np.int32), step))


def test_cleared_memory_is_there_for_pytorch(torch):
    free = torch.cuda.mem_get_info()[0]
    blocks = [mx.zeros(free // 200, mx.uint8) + 1 for _ in range(20)]
    mx.eval(blocks)
    del blocks
    mx.clear_cache()
    assert torch.cuda.mem_get_info()[0] > 0.92 * free


@pytest.mark.parametrize("m, k, n", [(300, 512, 1003), (301, 517, 1000), (1001, 136, 1001)])
def test_large_products_of_odd_sizes(cuda, m, k, n):
    a, b = (np.random.default_rng(m).integers(-2, 3, shape).astype(np.float16) for shape in [(m, k), (k, n)])
    for left in (mx.array(a), mx.array(a.T.copy()).T):
        for right in (mx.array(b), mx.array(b.T.copy()).T):
            same(left @ right, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(
    "m, k, n", [(600, 256, 1003), (500, 1003, 272), (801, 333, 515), (2, 1003, 256), (3, 256, 1003)]
)
def test_batches_of_products_that_are_odd_or_thin(cuda, m, k, n):
    a, b = (
        np.random.default_rng(m).integers(-1, 2, (2, 3, *shape)).astype(np.float16)
        for shape in [(m, k), (k, n)]
    )
    turned = lambda x: mx.array(x.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
    want = a.astype(np.float32) @ b.astype(np.float32)
    for left in (mx.array(a), turned(a)):
        for right in (mx.array(b), turned(b)):
            same(left @ right, want)
    same(mx.array(a[:1]) @ mx.array(b), a[:1].astype(np.float32) @ b.astype(np.float32))


def test_the_libraries_of_the_cuda_extra_are_found_with_no_search_path(cuda):
    for package in (
        "nvidia-cuda-nvrtc",
        "nvidia-cublas",
        "nvidia-cudnn-cu13",
        "nvidia-cufft",
        "nvidia-cusolver",
    ):
        if not any(importlib.metadata.distributions(name=package)):
            pytest.skip(f"needs {package}")
    code = """
        x = mx.ones((8, 32, 32, 64), mx.bfloat16)
        y = mx.conv2d(x, x[:, :3, :3]).sum() + (x.reshape(512, -1) @ x.reshape(-1, 512)).sum()
        mx.eval(y, mx.fft.fft(x.astype(mx.float32)), mx.linalg.inv(mx.eye(64)))
        print(*{line.split()[-1] for line in open("/proc/self/maps")})
    """
    mapped = [Path(file) for file in python(code, LD_LIBRARY_PATH="", CUDA_HOME="", CUDA_PATH="").split()]
    for library in ("libnvrtc.so", "libcublasLt.so", "libcudnn.so", "libcufft.so", "libcusolver.so"):
        (file,) = (file for file in mapped if file.name.startswith(library))
        assert file.parents[2].name == "nvidia"


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_overlapping_launches_keep_their_order(cuda, rows, bits):
    def layer(seed, width):
        weight = (mx.random.normal((width, 512), key=mx.random.key(seed)) / 23).astype(mx.bfloat16)
        mx.eval(parts := mx.quantize(weight, bits=bits) if bits < 16 else [weight])
        return lambda x: mx.quantized_matmul(x, *parts, bits=bits) if bits < 16 else x @ parts[0].T

    layers = [layer(seed, width) for seed, width in enumerate([512, 4099, 77, 512, 512, 512])]

    def run(finish):
        x, kept = sample((rows, 512), "bfloat16"), []
        for _ in range(8):
            # Side by side, then each on the one before, in memory that the others have just left.
            results = [finish(layer(finish(x + shift / 8))) for shift, layer in enumerate(layers)]
            kept += [finish(result * 2) for result in results[1:]]
            x = finish(layers[4](finish(layers[3](results[0]))))
        return mx.concatenate([x, *kept], axis=1)

    one_by_one = run(lambda x: (mx.eval(x), x)[1])
    for _ in range(5):
        assert mx.array_equal(run(lambda x: x), one_by_one).item()


def test_one_kernel_with_two_sizes_of_shared_memory_in_one_evaluation(cuda):
    def operands(queries):
        return [mx.ones(shape, mx.bfloat16) for shape in [(1, 8, queries, 256), *[(1, 4, 64, 256)] * 2]]

    larger, smaller, others = operands(8), operands(6), [mx.zeros(size) for size in (8, 9000, 900000)]
    mx.eval(larger, smaller, others)
    # After these, launches are held back.
    total = sum(mx.cumsum(x)[-1] for x in others)
    for each in (larger, smaller):
        total += mx.fast.scaled_dot_product_attention(*each, scale=1.0).sum()
    assert total.item() == 8 * (8 + 6) * 256
