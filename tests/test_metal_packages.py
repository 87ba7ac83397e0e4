"""Unmodified packages that have only Metal kernels for some of their work, against plain formulas.

Each check runs in a process of its own, in which `mlx` is unipool.
"""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import unipool.core
from support import missing
from unipool import pool


def bitnet():
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.models import bitnet
    from mlx_lm.models.bitlinear_layers import BitLinear

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = bitnet.Model(
        bitnet.ModelArgs("bitnet", num_hidden_layers=2, rms_norm_eps=1e-5, vocab_size=50, **sizes)
    )
    random = np.random.default_rng(0)
    for _, layer in tree_flatten(model.leaf_modules(), is_leaf=lambda node: isinstance(node, BitLinear)):
        if isinstance(layer, BitLinear):
            codes = random.integers(0, 3, (4, *layer.weight.shape))
            layer.weight = mx.array(sum(codes[k] << 2 * k for k in range(4)).astype(np.uint8))
            layer.weight_scale = mx.array([0.1])
            layer.plain = mx.array((np.concatenate(codes) - 1) * 0.1, mx.float32)
    tokens = mx.array([[3, 1, 4, 1, 5]])
    logits = np.array(model(tokens))
    BitLinear.__call__ = lambda layer, x: x @ layer.plain.T
    np.testing.assert_allclose(logits, model(tokens), atol=1e-4)


def token_masks():
    import llguidance.mlx
    import mlx.core as mx
    import outlines_core.kernels.mlx

    random = np.random.default_rng(0)
    mask = random.integers(-(2**31), 2**31, (2, 31), np.int32)
    # The vocabulary is no multiple of a threadgroup, and longer than the mask.
    allowed = np.unpackbits(mask.view(np.uint8), 1, count=1000, bitorder="little")
    logits = mx.array(random.normal(size=(2, 1000)), mx.bfloat16)
    for package in (llguidance.mlx, outlines_core.kernels.mlx):
        masked = package.apply_token_bitmask(logits, mask)
        assert masked.dtype == logits.dtype
        expected = np.where(allowed, logits.astype(mx.float32), -np.inf)
        np.testing.assert_array_equal(masked.astype(mx.float32), expected)


def spectra():
    import mlx.core as mx
    from mlx_spectro import SpectralTransform

    size, hop = 256, 64
    signal = np.random.default_rng(0).normal(size=(2, 2048)).astype(np.float32)
    window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size)
    places = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(2048), size // 2, "reflect"), size)[
        ::hop
    ]
    transform = SpectralTransform(size, hop)
    spectrum = transform.stft(mx.array(signal), output_layout="bnf")
    np.testing.assert_allclose(spectrum, np.fft.rfft(signal[:, places] * window), atol=1e-4)
    np.testing.assert_allclose(transform.istft(spectrum, length=2048, input_layout="bnf"), signal, atol=1e-5)
    # The sum of the constant terms counts each sample with the windows that cover it.
    gradient = mx.grad(lambda x: transform.differentiable_stft(x)[..., 0].real.sum())(mx.array(signal))
    np.testing.assert_allclose(
        gradient[0], np.bincount(places.ravel(), np.resize(window, places.size)), atol=1e-4
    )


@pytest.mark.parametrize(
    ("check", "packages"),
    [
        pytest.param("bitnet", ["mlx_lm"], marks=pytest.mark.slow),
        ("token_masks", ["llguidance", "outlines_core"]),
        ("spectra", ["mlx_spectro"]),
    ],
)
def test_a_package(check, packages, device, monkeypatch):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            missing(package)
    if device == unipool.core.cpu:
        monkeypatch.setenv("UNIPOOL_GPU", "none")
    elif unipool.core.device_info()["api"] == "vulkan":
        pytest.skip("the CPU would run the kernels again")
    monkeypatch.setenv("SPEC_MLX_AUTOTUNE", "0")
    command = [sys.executable, "-m", "unipool", __file__, check]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    # On the CPU nothing else is compiled, so this shows that a package did not fall back to plain operations.
    assert pool.stats()["compilations"] > 0
