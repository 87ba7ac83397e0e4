"""Integer settings by the names of their environment variables. `MLX_ENABLE_TF32` is the one that acts."""

import os
import threading
from typing import Any

from unipool import _unipool as core

_TF32 = "MLX_ENABLE_TF32"
_values: dict[str, int] = {}


class _Scoped(threading.local):
    def __init__(self) -> None:
        self.values: dict[str, int] = {}


_scoped = _Scoped()


def get(name: str, default_value: int) -> int:
    """The setting from this thread's `scoped_update`, else `update`, the environment, or the default."""
    if name in _scoped.values or name in _values:
        return _scoped.values.get(name, _values.get(name, 0))
    text = os.environ.get(name, "")
    try:
        return int(text) if text else default_value
    except ValueError:
        raise ValueError(f"[config] {name} must be an integer, not {text!r}") from None


def update(name: str, value: int) -> None:
    """Changes a setting for the process."""
    _values[name] = value
    if name == _TF32:
        core.set_tf32(bool(value))


class ScopedUpdate:
    """Changes settings for a `with` block: what `get` gives this thread, and TF32 for the process."""

    def __init__(self, **configs: int) -> None:
        self._configs = configs
        self._before: list[tuple[dict[str, int], bool]] = []

    def __enter__(self) -> None:
        self._before.append((_scoped.values, core.tf32()))
        _scoped.values = {**_scoped.values, **self._configs}
        if _TF32 in self._configs:
            core.set_tf32(bool(self._configs[_TF32]))

    def __exit__(self, *exception: Any) -> None:
        _scoped.values, tf32 = self._before.pop()
        if _TF32 in self._configs:
            core.set_tf32(tf32)


def scoped_update(**configs: int) -> ScopedUpdate:
    """Returns a `ScopedUpdate`."""
    return ScopedUpdate(**configs)
