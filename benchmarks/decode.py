#!/usr/bin/env python3
"""Prompt and decode tokens a second of unmodified mlx-lm, on a published Llama shape with random weights.

    decode.py 135m|1b|8b cpu|gpu [BITS]

That runs it on MLX; `python -m unipool decode.py ...` runs it on unipool.
"""

import sys
import time
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

SHAPES = {
    "135m": (576, 30, 1536, 9, 3, 49152, True),
    "1b": (2048, 16, 8192, 32, 8, 128256, True),
    "8b": (4096, 32, 14336, 32, 8, 128256, False),
}


def configuration(shape: str) -> dict[str, Any]:
    hidden, layers, inner, heads, kv_heads, vocab, tied = SHAPES[shape]
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
    }


def build(shape: str, bits: str | None) -> nn.Module:
    from mlx_lm.models import llama

    model = llama.Model(llama.ModelArgs(**configuration(shape)))
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, group_size=64, bits=int(bits))
    for layer in model.layers:
        mx.eval(layer.parameters())
    mx.eval(model.parameters())
    return model


def main(shape: str, device: str, bits: str | None = None) -> None:
    mx.set_default_device(getattr(mx, device))
    # mlx-lm makes its stream, on the default device, when it is imported.
    from mlx_lm.generate import generate_step

    model, vocab = build(shape, bits), configuration(shape)["vocab_size"]
    size = sum(weight.nbytes for _, weight in tree_flatten(model.parameters()))
    prompt_length, new = (2048, 128) if device == "gpu" else (32, 16)
    for _ in range(2):
        stamps = [time.perf_counter()]
        for _ in generate_step(mx.random.randint(0, vocab, (prompt_length,)), model, max_tokens=new):
            stamps.append(time.perf_counter())
    prompt, decode = prompt_length / (stamps[1] - stamps[0]), (len(stamps) - 2) / (stamps[-1] - stamps[1])
    print(
        f"{shape} {f'{bits}-bit' if bits else 'bf16'} {device}: weights {size / 1e9:.2f} GB, "
        f"prompt {prompt:.0f} tok/s, decode {decode:.1f} tok/s"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
