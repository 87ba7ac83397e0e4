"""Unmodified mlx-lm, through the runner, against the same program on real MLX."""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import require

pytestmark = pytest.mark.slow

UNIPOOL = [sys.executable, "-m", "unipool"]
# On the CPU, MLX runs a C++ compiler for each compiled function, which takes minutes.
MLX = ["env", "MLX_DISABLE_COMPILE=1", sys.executable]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, mlx):
    require("mlx_lm")
    monkeypatch.setenv("UNIPOOL_GPU", "none")


@pytest.fixture(scope="module")
def model():
    hub = require("huggingface_hub")
    return hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )


def run(library, *arguments, text=""):
    done = subprocess.run(
        [*library, *map(str, arguments)], input=text, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


GREEDY = """
import sys, mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step

model, tokenizer = load(sys.argv[1])
model.set_dtype(mx.float32)
prompt = mx.array(tokenizer.encode("The capital of France is"))
print([int(token) for token, _ in generate_step(prompt, model, max_tokens=int(sys.argv[2]))])
"""


def test_greedy_generation_gives_the_tokens_of_mlx(model):
    assert run(UNIPOOL, "-c", GREEDY, model, 20) == run(MLX, "-c", GREEDY, model, 20)


@pytest.mark.parametrize("converter", [UNIPOOL, MLX], ids=["by unipool", "by MLX"])
def test_a_model_quantized_by_either_library_runs_in_both(converter, model, tmp_path):
    run(converter, "-m", "mlx_lm", "convert", "--hf-path", model, "--mlx-path", tmp_path / "small", "-q")
    assert run(UNIPOOL, "-c", GREEDY, tmp_path / "small", 6) == run(MLX, "-c", GREEDY, tmp_path / "small", 6)


def test_generate_and_chat_commands(model):
    question = "What is the capital of France?"
    assert "Paris" in run(
        UNIPOOL, "-m", "mlx_lm", "generate", "--model", model, "--prompt", question, "-m", 12
    )
    assert "Paris" in run(
        UNIPOOL, "-m", "mlx_lm", "chat", "--model", model, "-m", 12, text=f"{question}\nq\n"
    )


TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 4, "sliding_window_pattern": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {
        "n_ctx": 128,
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 128,
        "layer_norm_epsilon": 1e-5,
        "num_key_value_heads": 4,
    },
    "mamba": {
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
    "mamba2": {
        "num_heads": 4,
        "head_dim": 32,
        "state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-5,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, 100.0],
        "time_step_rank": 4,
    },
    "qwen3_moe": {**EXPERTS, "decoder_sparse_step": 1, "mlp_only_layers": [], "head_dim": 32},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 16},
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "q_lora_rank": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 32,
    },
    "qwen3_next": {
        **EXPERTS,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "shared_expert_intermediate_size": 64,
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.5,
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
    },
}
# A family, and the bits of its weights and of its cache.
VARIANTS = [(family, 0, 0) for family in FAMILIES]
VARIANTS += [("qwen3_moe", 4, 0), ("gpt_oss", 4, 0), ("deepseek_v3", 4, 0), ("qwen3_moe", 0, 8)]

# The first library to run this makes up the weights of each model, and the second loads them.
LOGITS = """
import importlib, json, os, sys, mlx.core as mx, mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

for config, path, bits, cache_bits in json.loads(sys.argv[1]):
    mx.random.seed(0)
    family = importlib.import_module("mlx_lm.models." + config["model_type"])
    model = family.Model(family.ModelArgs.from_dict(config))
    if bits:
        nn.quantize(model, 32, bits)
    model.load_weights(path) if os.path.exists(path) else model.save_weights(path)
    model.eval()
    cache, calls = make_prompt_cache(model), [mx.arange(70)[None], mx.array([[7]]), mx.array([[9]])]
    if cache_bits:
        cache = [each.to_quantized(32, cache_bits) for each in cache]
    print(json.dumps([model(tokens, cache=cache)[0, -1].tolist() for tokens in calls]))
"""


def test_tiny_models_of_other_families_give_the_logits_of_mlx(tmp_path):
    models = [
        ({**TINY, "model_type": family, **FAMILIES[family]}, str(tmp_path / f"{number}.safetensors"), *bits)
        for number, (family, *bits) in enumerate(VARIANTS)
    ]
    theirs, ours = (run(library, "-c", LOGITS, json.dumps(models)).splitlines() for library in (MLX, UNIPOOL))
    for variant, got, want in zip(VARIANTS, ours, theirs, strict=True):
        # A value that lies between two codes of a cache may be given either.
        tolerance = 2e-3 if variant[2] else 1e-4
        np.testing.assert_allclose(json.loads(got), json.loads(want), 1e-3, tolerance, err_msg=str(variant))


def test_lora_follows_the_losses_of_mlx_and_fuses(model, tmp_path):
    tiny, data = tmp_path / "tiny", tmp_path / "data"
    transformers = require("transformers")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(tiny)
    config = {**TINY, "model_type": "llama", "vocab_size": 49152}
    (tiny / "config.json").write_text(json.dumps(config))
    run(UNIPOOL, "-c", LOGITS, json.dumps([(config, str(tiny / "model.safetensors"), 0, 0)]))
    data.mkdir()
    for name in ("train", "valid"):
        (data / f"{name}.jsonl").write_text(
            "".join(f'{{"text": "{n} and one is {n + 1}."}}\n' for n in range(8))
        )
    losses = []
    for library in (MLX, UNIPOOL):
        options = "--train --iters 20 --batch-size 1 --num-layers 2 --steps-per-report 2"
        # At a much higher rate training is chaotic, and rounding alone parts the two runs.
        options += " --val-batches 1 --learning-rate 1e-4"
        log = run(
            library,
            "-m",
            "mlx_lm",
            "lora",
            "--model",
            tiny,
            "--data",
            data,
            "--adapter-path",
            tmp_path / "lora",
            *options.split(),
        )
        losses.append([float(loss) for loss in re.findall(r"(\d+\.\d+) [▼▲]", log)])
    assert len(losses[1]) == 10 and losses[1][-1] < losses[1][0]
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.01)
    run(
        UNIPOOL,
        "-m",
        "mlx_lm",
        "fuse",
        "--model",
        tiny,
        "--adapter-path",
        tmp_path / "lora",
        "--save-path",
        tmp_path / "fused",
    )
    assert run(UNIPOOL, "-c", GREEDY, tmp_path / "fused", 4) == run(MLX, "-c", GREEDY, tmp_path / "fused", 4)


def test_the_server_answers_concurrent_requests(model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        body = json.dumps({"messages": messages, "max_tokens": 12}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(120):
            try:
                with opener.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, timeout=300) as reply:
                    return json.load(reply)["choices"][0]["message"]["content"]
            except urllib.error.URLError:
                time.sleep(0.5)

    command = [
        *UNIPOOL,
        "-m",
        "mlx_lm",
        "server",
        "--model",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command) as server, ThreadPoolExecutor(2) as clients:
        try:
            france, italy = clients.map(ask, ["France", "Italy"])
        finally:
            server.kill()
    assert "Paris" in france and "Rome" in italy
