#!/usr/bin/env python3
"""Milliseconds of a `float32` training step of small models on the CPU, against eager PyTorch.

The two take turns, and a figure is the fastest step. With `--one-thread` it is the CPU time of one
thread, which other work on the machine disturbs less.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import train

Step = Callable[[], float]

train.WIDTH, train.LAYERS, train.HEADS, train.VOCABULARY, train.LENGTH = 256, 4, 4, 8192, 256
WIDTHS = (32, 32, 32, 64, 64, 128, 128, 256, 256)


def resnet(nn: Any, channels: int) -> Any:
    """The layers of ResNet-18 at half its width, from either library."""

    def conv(before: int, after: int, size: int, stride: int) -> Any:
        norm = nn.BatchNorm2d if channels == 1 else nn.BatchNorm
        return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), norm(after))

    class Residual(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            stride, self.relu = after // before, nn.ReLU()
            self.path = nn.Sequential(conv(before, after, 3, stride), nn.ReLU(), conv(after, after, 3, 1))
            self.skip = conv(before, after, 1, stride) if stride > 1 else nn.Identity()

        def __call__(self, x: Any) -> Any:
            return self.relu(self.path(x) + self.skip(x))

    class Head(nn.Linear):
        def __call__(self, x: Any) -> Any:
            return super().__call__(x.mean((2, 3) if channels == 1 else (1, 2)))

    stem = [conv(3, WIDTHS[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *map(Residual, WIDTHS, WIDTHS[1:]), Head(WIDTHS[-1], 10))


def with_unipool(name: str) -> Step:
    import unipool.core as mx
    from unipool import nn, optimizers

    mx.set_default_device(mx.cpu)
    if name == "gpt2":
        return train.with_mlx_api("unipool", 4, "float32")[0]
    if name == "resnet":
        model, optimizer, shape = resnet(nn, -1), optimizers.SGD(0.01, 0.9), (16, 112, 112, 3)
    else:
        model = nn.Sequential(nn.LSTM(128, 256), lambda states: states[0][:, -1], nn.Linear(256, 10))
        optimizer, shape = optimizers.Adam(1e-3), (32, 100, 128)
    x, labels = mx.random.normal(shape), mx.random.randint(0, 10, shape[:1])
    state = [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def update(x: mx.array, labels: mx.array) -> mx.array:
        loss, gradients = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(x), labels).mean())()
        optimizer.update(model, gradients)
        return loss

    def step() -> float:
        loss = update(x, labels)
        mx.eval(loss, state)
        return loss.item()

    return step


def with_torch(name: str) -> Step:
    import torch
    from torch import nn

    if name == "gpt2":
        return train.with_torch(4, False, "float32", "cpu")[0]
    if name == "resnet":
        forward = model = resnet(nn, 1).to(memory_format=torch.channels_last)
        x = torch.randn(16, 3, 112, 112).to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    else:
        model = nn.ModuleList([nn.LSTM(128, 256, batch_first=True), nn.Linear(256, 10)])
        forward, x = lambda x: model[1](model[0](x)[0][:, -1]), torch.randn(32, 100, 128)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    labels = torch.randint(10, x.shape[:1])

    def step() -> float:
        loss = nn.functional.cross_entropy(forward(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["gpt2", "resnet", "lstm"])
    parser.add_argument("--one-thread", action="store_true")
    options = parser.parse_args()
    if options.one_thread:
        os.environ.update(UNIPOOL_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    clock = time.process_time if options.one_thread else time.perf_counter

    def fastest(step: Step) -> float:
        # The other library's threads stop spinning meanwhile.
        time.sleep(0.05)
        marks = [clock(), *((step(), clock())[1] for _ in range(2))]
        return 1e3 * min(marks[1] - marks[0], marks[2] - marks[1])

    for name in options.names:
        steps = (with_unipool(name), with_torch(name))
        ours, theirs = map(min, zip(*([fastest(step) for step in steps] for _ in range(4)), strict=True))
        print(
            f"{name}: unipool {ours:.1f} ms, PyTorch {theirs:.1f} ms, ratio {ours / theirs:.2f}", flush=True
        )


if __name__ == "__main__":
    main()
