#!/usr/bin/env python3
"""Tokens a second on the CPU: the Rust example, mlx-lm on unipool and on MLX, and llama.cpp, in turns.

    cpu_models.py [--prompt TOKENS] [--rounds N] [--folder PATH] [--example PATH] [RUNNER ...]

The model has the shape of SmolLM2-135M and random weights: bf16, and 4 bits in groups of 64 or Q4_1. Each
figure is the best of its rounds. It needs `cargo build --release --example generate`, and the packages `gguf`
and `llama-cpp-python`, the latter built from source for this processor.
"""

import argparse
import ctypes
import importlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NEW = 64
FEATURES, HIDDEN, LAYERS, HEADS, GROUPS, VOCABULARY = 576, 1536, 30, 9, 3, 49152
CONFIG = {
    "model_type": "llama",
    "hidden_size": FEATURES,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
# Each letter is a token.
TOKENIZER = {
    "added_tokens": [],
    "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []},
}
SHARED = FEATURES // HEADS * GROUPS
# A layer's weights: the name in safetensors, the name in GGUF, and the shape.
LAYER = [
    ("input_layernorm", "attn_norm", (FEATURES,)),
    ("self_attn.q_proj", "attn_q", (FEATURES, FEATURES)),
    ("self_attn.k_proj", "attn_k", (SHARED, FEATURES)),
    ("self_attn.v_proj", "attn_v", (SHARED, FEATURES)),
    ("self_attn.o_proj", "attn_output", (FEATURES, FEATURES)),
    ("post_attention_layernorm", "ffn_norm", (FEATURES,)),
    ("mlp.gate_proj", "ffn_gate", (HIDDEN, FEATURES)),
    ("mlp.up_proj", "ffn_up", (HIDDEN, FEATURES)),
    ("mlp.down_proj", "ffn_down", (FEATURES, HIDDEN)),
]
WEIGHTS = [("embed_tokens", "token_embd", (VOCABULARY, FEATURES)), ("norm", "output_norm", (FEATURES,))] + [
    (f"layers.{layer}.{name}", f"blk.{layer}.{short}", shape)
    for layer in range(LAYERS)
    for name, short, shape in LAYER
]
Rates = tuple[float, float]


def write_models(folder: Path, with_gguf: bool) -> None:
    import numpy as np

    import unipool.core as mx

    mx.set_default_device(mx.cpu)
    values = [mx.random.normal(shape) * 0.02 if shape[1:] else mx.ones(shape) for _, _, shape in WEIGHTS]
    for kind in ("bf16", "4-bit"):
        (folder / kind).mkdir(parents=True)
        arrays = {}
        for (name, _, _), value in zip(WEIGHTS, values):
            value = value.astype(mx.bfloat16)
            parts = mx.quantize(value, 64, 4) if kind == "4-bit" and value.ndim == 2 else [value]
            arrays |= {
                f"model.{name}.{part}": array for part, array in zip(("weight", "scales", "biases"), parts)
            }
        mx.save_safetensors(str(folder / kind / "model.safetensors"), arrays)
        quantization = {"quantization": {"group_size": 64, "bits": 4}} if kind == "4-bit" else {}
        (folder / kind / "config.json").write_text(json.dumps(CONFIG | quantization))
        (folder / kind / "tokenizer.json").write_text(json.dumps(TOKENIZER))
        if with_gguf:
            write_gguf(folder / kind / "model.gguf", [np.array(value) for value in values], kind)


def write_gguf(path: Path, values: list[Any], kind: str) -> None:
    gguf = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(8192)
    writer.add_embedding_length(FEATURES)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(GROUPS)
    writer.add_layer_norm_rms_eps(1e-5)
    for (_, name, _), value in zip(WEIGHTS, values):
        stored = gguf.GGMLQuantizationType["F32" if value.ndim == 1 else "BF16" if kind == "bf16" else "Q4_1"]
        writer.add_tensor(f"{name}.weight", gguf.quants.quantize(value, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(stamps: list[float], prompt: int) -> Rates:
    return prompt / (stamps[1] - stamps[0]), (len(stamps) - 2) / (stamps[-1] - stamps[1])


def time_mlx_lm(folder: Path, runs: list[tuple[int, int]]) -> Rates:
    mx = importlib.import_module("mlx.core")
    mx.set_default_device(mx.cpu)
    generate_step = importlib.import_module("mlx_lm.generate").generate_step
    model, _ = importlib.import_module("mlx_lm.utils").load_model(folder)
    for prompt, new in runs:
        stamps = [time.perf_counter()]
        for _ in generate_step(mx.zeros(prompt, mx.int32), model, max_tokens=new):
            stamps.append(time.perf_counter())
    return rates(stamps, prompt)


def time_llama_cpp(folder: Path, prompt: int) -> Rates:
    llama = importlib.import_module("llama_cpp")
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(folder / "model.gguf"), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = prompt + NEW
    settings.n_threads = settings.n_threads_batch = threads()
    context = llama.llama_init_from_model(model, settings)
    tokens = (ctypes.c_int32 * prompt)()
    for new in (2, NEW):
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        stamps = [time.perf_counter()]
        for count in [prompt] + [1] * (new - 1):
            if llama.llama_decode(context, llama.llama_batch_get_one(tokens, count)) != 0:
                raise RuntimeError("llama_decode failed")
            llama.llama_get_logits(context)
            stamps.append(time.perf_counter())
    return rates(stamps, prompt)


def threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("UNIPOOL_THREADS") or cores or 1)


def measure(runner: str, folder: Path, example: str, prompt: int) -> Rates:
    """Each runner gets a process of its own, and times its second run."""
    rust = [example, "a" * prompt, "--model", str(folder), "--max-tokens", str(NEW), "--runs", "2", "--ids"]
    through = ["-m", "unipool"] if runner == "mlx-lm" else []
    python = [sys.executable, *through, __file__, runner, "--time", str(folder), "--prompt", str(prompt)]
    command = rust if runner == "rust" else python
    done = subprocess.run(command, env=os.environ | {"UNIPOOL_GPU": "none"}, capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{runner} ended with status {done.returncode}: {done.stderr[-500:]}", file=sys.stderr)
        return math.nan, math.nan
    first, second = re.findall(r"([\d.]+) tokens/s", done.stderr)[-2:]
    return float(first), float(second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runners", nargs="*", default=["rust", "mlx-lm", "llama.cpp", "mlx"])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the models between runs")
    parser.add_argument(
        "--example", default=str(Path(__file__).parents[1] / "target/release/examples/generate")
    )
    parser.add_argument("--time", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        # MLX itself takes minutes for the whole length.
        runs = {"mlx-lm": [(options.prompt, 2), (options.prompt, NEW)], "mlx": [(2, 2), (16, 4)]}.get(
            options.runners[0]
        )
        for rate in time_mlx_lm(options.time, runs) if runs else time_llama_cpp(options.time, options.prompt):
            print(f"{rate:.2f} tokens/s", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary, "models")
        if not folder.exists():
            write_models(folder, "llama.cpp" in options.runners)
        for kind in ("bf16", "4-bit") if options.rounds else ():
            seen: dict[str, list[Rates]] = {runner: [] for runner in options.runners}
            for turn in range(options.rounds):
                for runner in (runner for runner in seen if turn == 0 or runner != "mlx"):
                    seen[runner].append(measure(runner, folder / kind, options.example, options.prompt))
            for runner, figures in seen.items():
                prompt, decode = map(max, zip(*figures))
                print(
                    f"{threads()} threads, {kind:5} {runner:9} prompt {prompt:7.1f}, decode {decode:6.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
