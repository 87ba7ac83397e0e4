"""What a token costs when unmodified mlx-lm decodes, by the pool's counters."""

import importlib.util
import json
import subprocess
import sys

import pytest

import unipool.core as mx
from support import is_software, missing

PROGRAM = """
import json, sys, mlx.core as mx, mlx.nn as nn
from mlx.utils import tree_flatten
from unipool import pool

mx.set_default_device(getattr(mx, sys.argv[1]))
from mlx_lm.generate import generate_step
from mlx_lm.models import cache, llama

sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}
heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
model = llama.Model(llama.ModelArgs(model_type="llama", rms_norm_eps=1e-5, **sizes, **heads))
model.set_dtype(mx.bfloat16)
if sys.argv[2] == "4-bit":
    nn.quantize(model)
# As from a checkpoint, so that the weights start on the host.
model.save_weights(sys.argv[3])
model.load_weights(sys.argv[3])
layers, active = cache.make_prompt_cache(model), []
for count, _ in enumerate(generate_step(mx.arange(260), model, max_tokens=50, prompt_cache=layers)):
    if count == 5:
        pool.reset_stats()
    active.append(mx.get_active_memory())
weights = sum(weight.nbytes for _, weight in tree_flatten(model.parameters()))
keys = layers[0].keys.nbytes
print(json.dumps({**pool.stats(), "active": max(active[5:]), "held": weights + 4 * keys, "keys": keys}))
"""
TOKENS = 45


@pytest.fixture(autouse=True)
def mlx_lm_is_installed():
    # Importing it here would need MLX too. Only the programs do, on unipool.
    if not importlib.util.find_spec("mlx_lm"):
        missing("mlx_lm")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bfloat16", "4-bit"])
def test_a_token_updates_the_cache_in_place_and_the_weights_exist_once(weights, device, tmp_path):
    arguments = ["cpu" if device == mx.cpu else "gpu", weights, str(tmp_path / "weights.safetensors")]
    command = [sys.executable, "-m", "unipool", "-c", PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    stats = json.loads(done.stdout)
    assert stats["compilations"] == stats["cpu_fallbacks"] == 0
    assert stats["copied_bytes"] <= 16 * TOKENS, "only the tokens themselves"
    assert stats["allocated_bytes"] < TOKENS * stats["keys"] / 2, "less than any copy of a cache"
    assert stats["held"] <= stats["active"] <= 1.15 * stats["held"]


COUNTS = """
import importlib, json, sys, mlx.core as mx, mlx.nn as nn
from unipool import pool

mx.set_default_device(getattr(mx, sys.argv[1]))
from mlx_lm.generate import generate_step
from mlx_lm.models import cache

def model_of(family, layers, bits):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": layers, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = module.Model(module.ModelArgs(model_type=family, rms_norm_eps=1e-5, **sizes, **heads))
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, bits=bits)
    mx.eval(model.parameters())
    return model

def decode(model, tokens, **options):
    for count, _ in enumerate(generate_step(mx.arange(5), model, max_tokens=tokens, **options)):
        if count in (0, tokens // 2, tokens - 1):
            mx.synchronize(generate_step.__globals__["generation_stream"])
            yield {**pool.stats(), "active": mx.get_active_memory()}
"""


def counted(device, code):
    command = [sys.executable, "-m", "unipool", "-c", COUNTS + code, "cpu" if device == mx.cpu else "gpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_decoder_layer_is_five_kernels_and_a_hundred_tokens_need_few_plans(device):
    code = """
runs = [(family, bits) for family in ("llama", "qwen2") for bits in (None, 4)]
print(json.dumps([[list(decode(model_of(family, n, bits), 101)) for n in (1, 2)] for family, bits in runs]))
"""
    for shallow, deep in counted(device, code):
        kernels = [(last["kernels"] - middle["kernels"]) / 50 for _, middle, last in (shallow, deep)]
        assert kernels[1] - kernels[0] == 5
        assert deep[-1]["plans"] - deep[0]["plans"] <= 4


@pytest.mark.slow
@pytest.mark.usefixtures("exact_memory")
def test_memory_is_flat_over_ten_thousand_tokens(device):
    tokens = 1000 if is_software(device) else 10_000
    code = f"""
from support import resident_memory

counts = decode(model_of("llama", 1, 4), {tokens}, prompt_cache=[cache.RotatingKVCache(64)])
print(json.dumps([dict(stats, resident=resident_memory()) for stats in counts]))
"""
    _, middle, last = counted(device, code)
    assert last["plans"] == middle["plans"]
    assert last["active"] == middle["active"] and last["resident"] - middle["resident"] < 2**22
