#!/usr/bin/env python3
"""What the Python thread spends to record a graph and drop it, with nothing evaluated: the common calls, and
one decode step of unmodified mlx-lm. The models have their published depths, and small widths.

    recording.py [NAME...]

That runs it on MLX; `python -m unipool recording.py ...` runs it on unipool. Each figure is the least of
several runs, in the thread's CPU time.
"""

import copy
import importlib
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

# Prepares that many repeats, and returns what runs them.
Case = Callable[[int], Callable[[], Any]]

CALLS = {
    "multiply_add": "x * x + x",
    "add_number": "1.0 + x",
    "exp": "mx.exp(x)",
    "sum": "x.sum(axis=-1)",
    "astype": "x.astype(mx.float16)",
    "shape": "x.shape",
    "reshape_transpose": "x.reshape(1, 1, 2, -1).transpose(0, 2, 1, 3)",
    "slice": "keys[..., :7, :]",
    "assign": "(+keys)[..., 7:8, :] = heads",
    "new_axis": "x[:, 0, None]",
    "concatenate": "mx.concatenate([x, x], axis=1)",
    "module_entry": "linear.weight",
    "module_attribute": "norm.eps",
    "linear": "linear(x)",
    "linear_bias": "biased(x)",
    "quantized_linear": "quantized(x)",
    "rms_norm": "norm(x)",
    "rope": "rope(heads, offset=7)",
    "attention": "mx.fast.scaled_dot_product_attention(heads, keys, keys, scale=0.125, mask=None)",
    "gelu": "nn.gelu_approx(x)",
    "compiled": "compiled(x, x)",
}
COMMON = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 512}
HEADS = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {**HEADS, "num_hidden_layers": 16},
    "gemma3_text": {},
    "qwen3_moe": {
        **HEADS,
        "num_hidden_layers": 48,
        "num_experts": 16,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 64,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
        "norm_topk_prob": True,
    },
    "qwen3_5": {
        **HEADS,
        "num_hidden_layers": 32,
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    "mamba2": {
        "num_hidden_layers": 48,
        "num_heads": 2,
        "state_size": 16,
        "layer_norm_epsilon": 1e-5,
        "conv_kernel": 4,
        "n_groups": 1,
        "use_bias": False,
        "use_conv_bias": True,
        "tie_word_embeddings": True,
        "time_step_limit": (0.0, 1e4),
        "time_step_rank": "auto",
    },
}


def call(statement: str) -> Case:
    names = {
        "x": mx.ones((1, 1, 128)),
        "heads": mx.ones((1, 2, 1, 64)),
        "keys": mx.ones((1, 2, 16, 64)),
        "linear": nn.Linear(128, 128, bias=False),
        "biased": nn.Linear(128, 128),
        "quantized": nn.QuantizedLinear(128, 128, bias=False),
        "norm": nn.RMSNorm(128),
        "rope": nn.RoPE(64),
    }
    mx.eval(names)
    compiled = mx.compile(lambda gate, x: nn.silu(gate) * x, shapeless=True)
    timer = timeit.Timer(statement, globals={**names, "mx": mx, "nn": nn, "compiled": compiled})
    return lambda count: partial(timer.timeit, count)


def decode_step(family: str, bits: int | None = None) -> Case:
    from mlx_lm.models.cache import make_prompt_cache

    module = importlib.import_module(f"mlx_lm.models.{family}")
    model = module.Model(module.ModelArgs.from_dict({**COMMON, **MODELS[family], "model_type": family}))
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, bits=bits)
    model.eval()
    token, filled = mx.array([[1]]), make_prompt_cache(model)
    for prompt in (mx.array([[1, 2, 3]]), token):
        mx.eval(model.parameters(), model(prompt, cache=filled), [vars(layer) for layer in filled])

    def fork(layer: Any) -> Any:
        """A step changes the cache's arrays in place, so each gets its own names for them."""
        layer = copy.copy(layer)
        vars(layer).update(tree_map(lambda x: x[...] if isinstance(x, mx.array) else x, vars(layer)))
        return layer

    def prepare(count: int) -> Callable[[], None]:
        caches = [[fork(layer) for layer in filled] for _ in range(count)]

        def run() -> None:
            while caches:
                model(token, cache=caches.pop())

        return run

    return prepare


# How to make each case, and its repeats in one run.
CASES: dict[str, tuple[Callable[[], Case], int]] = {
    **{name: (partial(call, statement), 2000) for name, statement in CALLS.items()},
    **{family: (partial(decode_step, family), 4) for family in MODELS},
    **{f"{family}_4bit": (partial(decode_step, family, 4), 4) for family in ("llama", "qwen3_moe")},
}


def seconds(run: Callable[[], Any]) -> float:
    start = time.thread_time()
    run()
    return time.thread_time() - start


def main() -> None:
    for name in sys.argv[1:] or CASES:
        make, count = CASES[name]
        prepare = make()
        least = min(seconds(prepare(count)) for _ in range(25))
        print(f"{name:20}{least / count * 1e6:10.3f} us")


if __name__ == "__main__":
    main()
