# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import _Stream, array

def default_storage_mode() -> str: 'The mode that results get: the one that was set, else "managed" beside a discrete GPU, else "shared".'
def reset_stats() -> None: 'Sets the counters of `stats` to zero.'
def set_default_storage_mode(mode: str | None) -> None: 'Sets the mode of results that are evaluated from now on; `None` leaves it to the hardware.'
def stats() -> Any: 'The counters since the start or `reset_stats`. Work counts when it starts, so evaluate first. They are `kernels`, `cpu_fallbacks`, `compilations`, `plans`, `allocated_bytes`, `copied_bytes`, and its parts by cause: `snapshot_bytes`, `export_bytes`, `upload_bytes` and `download_bytes`.'
def storage_mode(a: array) -> str: 'The mode of the bytes behind an array, which this evaluates.'
def with_storage_mode(a: array, /, mode: str, *, stream: _Stream | None = None) -> array: 'A copy of `a` that is kept in `mode`: "shared", "managed" or "private".'
