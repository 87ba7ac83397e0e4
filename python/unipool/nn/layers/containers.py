"""Layers made of other layers."""

from collections.abc import Callable
from typing import Any

from unipool.nn.layers.base import Module


class Sequential(Module):
    """Calls modules or plain functions in turn, each on the result of the last."""

    def __init__(self, *modules: Callable[[Any], Any]) -> None:
        super().__init__()
        self.layers = list(modules)

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
