#!/usr/bin/env python3
"""Whole workloads as MLX's users run them, on published shapes with random weights. One JSON line each.

    workloads.py [--tiny] [NAME...]      (on unipool: `unipool run python workloads.py`)

`--tiny` shrinks every model, to try the script without a GPU. Each figure is from a second, warm run.
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from models import language_model

TINY = "--tiny" in sys.argv
Figures = dict[str, float]


def small(full: int, tiny: int) -> int:
    return tiny if TINY else full


def tokens(*shape: int) -> mx.array:
    return mx.random.randint(0, small(49000, 512), shape)


def generate(
    name: str,
    bits: int | None = None,
    mode: str = "affine",
    prompt: int = 2048,
    sampled: bool = False,
    **options: Any,
) -> Figures:
    model, prompt = language_model(name, bits, mode, TINY), small(prompt, 24)
    if sampled:
        options.update(
            sampler=make_sampler(temp=0.7, top_p=0.9, top_k=40),
            logits_processors=make_logits_processors(repetition_penalty=1.1),
        )
    for new in (small(16, 2), small(96, 4)):
        stamps = [time.perf_counter()]
        for _ in generate_step(tokens(prompt), model, max_tokens=new, **options):
            stamps.append(time.perf_counter())
    return {
        "prompt_tok_s": prompt / (stamps[1] - stamps[0]),
        "decode_tok_s": (len(stamps) - 2) / (stamps[-1] - stamps[1]),
    }


def serve(name: str, bits: int, users: int) -> Figures:
    """Continuous batching, as mlx-lm's server does it, of prompts of unequal lengths."""
    model, users = language_model(name, bits, tiny=TINY), small(users, 3)
    lengths = [small(256 + 16 * user, 8 + user) for user in range(users)]
    for new in (small(12, 4), small(64, 8)):
        generator = BatchGenerator(model, max_tokens=new, completion_batch_size=users)
        prompts = [tokens(length).tolist() for length in lengths]
        stamps, counts = [time.perf_counter()], []
        generator.insert(prompts)
        while responses := generator.next_generated():
            stamps.append(time.perf_counter())
            counts.append(len(responses))
        generator.close()
    full = [after - before for before, after, count in zip(stamps, stamps[1:], counts) if count == users]
    return {"decode_tok_s": users / statistics.median(full), "total_s": stamps[-1] - stamps[0]}


def milliseconds(step: Callable[[], None], runs: int = 8) -> Figures:
    times = []
    for _ in range(small(runs + 3, 2)):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return {"ms": statistics.median(times[small(3, 1) :]) * 1e3}


def train(
    model: nn.Module, loss: Callable[..., mx.array], optimizer: optim.Optimizer, *batch: mx.array
) -> Figures:
    state = [model.state, optimizer.state, mx.random.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def update(*batch: mx.array) -> mx.array:
        value, gradients = nn.value_and_grad(model, loss)(model, *batch)
        optimizer.update(model, gradients)
        return value

    return milliseconds(lambda: mx.eval(update(*batch), state))


def lora(name: str, bits: int, batch: int, length: int) -> Figures:
    model, length = language_model(name, bits, tiny=TINY), small(length, 16)
    model.freeze()
    linear_to_lora_layers(model, small(16, 2), {"rank": 8, "scale": 20.0, "dropout": 0.0})
    model.train()
    spans = mx.array([[0, length]] * batch)
    return train(model, lambda *a: default_loss(*a)[0], optim.Adam(1e-5), tokens(batch, length + 1), spans)


def encoder(width: int, layers: int, heads: int, batch: int, length: int, dtype: mx.Dtype) -> Figures:
    model = nn.TransformerEncoder(small(layers, 1), small(width, 8 * heads), heads, activation=nn.gelu)
    model.set_dtype(dtype)
    model.eval()
    x = mx.random.normal((batch, small(length, 16), small(width, 8 * heads)), dtype)
    return milliseconds(lambda: mx.eval(model(x, None)))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm(after),
            nn.ReLU(),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm(after),
        )
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def __call__(self, x: mx.array) -> mx.array:
        return nn.relu(self.path(x) + self.skip(x))


def classify(model: nn.Module, x: mx.array, labels: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(x), labels, reduction="mean")


def resnet18_train() -> Figures:
    widths, batch = (64, 64, 64, 128, 128, 256, 256, 512, 512), small(128, 2)
    model = nn.Sequential(
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.BatchNorm(64),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths, widths[1:]),
        lambda x: x.mean(axis=(1, 2)),
        nn.Linear(512, 1000),
    )
    images = mx.random.normal((batch, small(224, 32), small(224, 32), 3))
    return train(model, classify, optim.SGD(0.01, 0.9), images, mx.random.randint(0, 1000, (batch,)))


def lstm_train() -> Figures:
    model = nn.Sequential(nn.LSTM(256, 512), lambda states: states[0][:, -1], nn.Linear(512, 10))
    return train(
        model,
        classify,
        optim.Adam(1e-3),
        mx.random.normal((64, small(200, 4), 256)),
        mx.random.randint(0, 10, (64,)),
    )


def vocoder() -> Figures:
    """The upsampling stack of a text-to-speech model, for ten seconds of sound."""
    layers, width = [], 512
    for factor in (8, 8, 2, 2):
        layers += [nn.ConvTranspose1d(width, width // 2, 2 * factor, factor, factor // 2), nn.LeakyReLU(0.1)]
        width //= 2
        for size, dilation in ((3, 1), (7, 3), (11, 5)):
            layers += [nn.Conv1d(width, width, size, 1, dilation * (size // 2), dilation), nn.LeakyReLU(0.1)]
    model, x = nn.Sequential(*layers), mx.random.normal((1, small(860, 4), 512))
    return milliseconds(lambda: mx.eval(model(x)))


WORKLOADS = {
    "llama_135m_bf16": partial(generate, "llama_135m"),
    "llama_1b_bf16": partial(generate, "llama_1b"),
    "llama_1b_4bit": partial(generate, "llama_1b", 4),
    "llama_1b_4bit_sampled": partial(generate, "llama_1b", 4, sampled=True),
    "llama_8b_bf16": partial(generate, "llama_8b"),
    "llama_8b_4bit": partial(generate, "llama_8b", 4),
    "llama_8b_4bit_32k": partial(generate, "llama_8b", 4, prompt=32768),
    "llama_8b_4bit_32k_kv8": partial(generate, "llama_8b", 4, prompt=32768, kv_bits=8, quantized_kv_start=0),
    "gemma3_1b_bf16": partial(generate, "gemma3_1b"),
    "qwen3_30b_a3b_4bit": partial(generate, "qwen3_30b_a3b", 4),
    "gpt_oss_20b_mxfp4": partial(generate, "gpt_oss_20b", 4, "mxfp4"),
    "qwen3_5_4b_4bit": partial(generate, "qwen3_5_4b", 4),
    "mamba2_1b_bf16": partial(generate, "mamba2_1b"),
    "serve_llama_8b_4bit": partial(serve, "llama_8b", 4, 32),
    "serve_qwen3_30b_a3b_4bit": partial(serve, "qwen3_30b_a3b", 4, 32),
    "qlora_llama_8b": partial(lora, "llama_8b", 4, 4, 1024),
    "whisper_large_encoder": partial(encoder, 1280, 32, 20, 1, 1500, mx.float16),
    "bert_base_float32": partial(encoder, 768, 12, 12, 32, 512, mx.float32),
    "resnet18_train": resnet18_train,
    "lstm_train": lstm_train,
    "vocoder": vocoder,
}


def main(workloads: dict[str, Callable[[], Figures]]) -> None:
    for name in [word for word in sys.argv[1:] if word != "--tiny"] or workloads:
        mx.reset_peak_memory()
        start = time.perf_counter()
        try:
            figures = {key: round(value, 2) for key, value in workloads[name]().items()}
        except Exception as error:
            figures = {"error": f"{type(error).__name__}: {error}"[:300]}
        figures.update(
            peak_gb=round(mx.get_peak_memory() / 1e9, 2), took_s=round(time.perf_counter() - start, 1)
        )
        print(json.dumps({"name": name, **figures}), flush=True)
        gc.collect()
        mx.clear_cache()


if __name__ == "__main__":
    main(WORKLOADS)
