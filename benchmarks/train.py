#!/usr/bin/env python3
"""Milliseconds and peak memory of one bf16 AdamW step of a transformer the size of GPT-2, on the GPU.

    train.py unipool|mlx|torch|torch.compile [BATCH]

The step is compiled on unipool and MLX. PyTorch has its fused AdamW, and `torch.compile` compiles its loss.
All take the loss from bf16 logits.
"""

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

WIDTH, LAYERS, HEADS, VOCABULARY, LENGTH = 768, 12, 12, 50304, 1024

# One step, which returns its loss, and the peak bytes so far.
Trainer = tuple[Callable[[], float], Callable[[], int]]


def transformer(nn: Any, attend: Callable[..., Any], gelu: Callable[[Any], Any], positions: Any) -> Any:
    """The same model from either library's layers."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.before, self.between = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def __call__(self, x: Any) -> Any:
            normal = self.before(x)
            layers = (self.query, self.key, self.value)
            heads = (
                layer(normal).reshape(-1, LENGTH, HEADS, WIDTH // HEADS).swapaxes(1, 2) for layer in layers
            )
            x = x + self.out(attend(*heads).swapaxes(1, 2).reshape(x.shape))
            return x + self.down(gelu(self.up(self.between(x))))

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
            self.blocks, self.last = nn.Sequential(*(Block() for _ in range(LAYERS))), nn.LayerNorm(WIDTH)

        def __call__(self, tokens: Any) -> Any:
            return self.last(self.blocks(self.words(tokens) + self.places(positions))) @ self.words.weight.T

    return Model()


def with_mlx_api(library: str, batch: int, dtype: str = "bfloat16") -> Trainer:
    mx, nn, optimizers = (
        importlib.import_module(f"{library}.{part}") for part in ("core", "nn", "optimizers")
    )
    attend = partial(mx.fast.scaled_dot_product_attention, scale=(WIDTH // HEADS) ** -0.5, mask="causal")
    model, optimizer = transformer(nn, attend, nn.gelu_approx, mx.arange(LENGTH)), optimizers.AdamW(1e-4)
    model.set_dtype(getattr(mx, dtype))
    tokens, state = mx.random.randint(0, VOCABULARY, (batch, LENGTH + 1)), [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def update(tokens: Any) -> Any:
        loss_of = lambda: nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")
        loss, gradients = nn.value_and_grad(model, loss_of)()
        optimizer.update(model, gradients)
        return loss

    def step() -> float:
        loss = update(tokens)
        mx.eval(loss, state)
        return loss.item()

    return step, mx.get_peak_memory


def with_torch(batch: int, compiled: bool, dtype: str = "bfloat16", device: str = "cuda") -> Trainer:
    import torch
    import torch.nn.functional as F

    torch.set_default_device(device)
    attend, gelu = (
        partial(F.scaled_dot_product_attention, is_causal=True),
        partial(F.gelu, approximate="tanh"),
    )
    model = transformer(torch.nn, attend, gelu, torch.arange(LENGTH)).to(getattr(torch, dtype))
    for embedding in (model.words, model.places):
        torch.nn.init.normal_(embedding.weight, std=WIDTH**-0.5)
    optimizer, tokens = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        torch.randint(VOCABULARY, (batch, LENGTH + 1)),
    )

    @partial(torch.compile, disable=not compiled)
    def loss_of(tokens: Any) -> Any:
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def step() -> float:
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, torch.cuda.max_memory_allocated


def main(library: str, batch: str = "8") -> None:
    if library in ("torch", "torch.compile"):
        step, peak = with_torch(int(batch), library == "torch.compile")
    else:
        step, peak = with_mlx_api(library, int(batch))
    losses, times = [], []
    for _ in range(15):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    print(
        f"{library}: {statistics.median(times[5:]) * 1e3:.1f} ms a step, peak {peak() / 1e9:.2f} GB, "
        f"first step {times[0]:.1f} s, loss {losses[0]:.2f} to {losses[-1]:.2f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
