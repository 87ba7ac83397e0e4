"""MLX's names for its Metal back end, most of them older names for functions of `unipool.core`."""

from unipool._unipool import (
    _gpu_runs_metal,
    _like_mlx,
    clear_cache,
    device_info,
    get_active_memory,
    get_cache_memory,
    get_peak_memory,
    reset_peak_memory,
    set_cache_limit,
    set_memory_limit,
)
from unipool.core._extras import set_wired_limit

__all__ = [
    "clear_cache",
    "device_info",
    "get_active_memory",
    "get_cache_memory",
    "get_peak_memory",
    "is_available",
    "is_nax_available",
    "reset_peak_memory",
    "set_cache_limit",
    "set_memory_limit",
    "set_wired_limit",
    "start_capture",
    "stop_capture",
]


def is_available() -> bool:
    """Whether the GPU itself runs Metal source. Always false, unless `UNIPOOL_LIKE_MLX` is in effect."""
    return _like_mlx() and _gpu_runs_metal()


def is_nax_available() -> bool:
    """False: Apple's neural accelerators are not used."""
    return False


def start_capture(path: str) -> None:
    """Does nothing, as in MLX without Metal. `unipool.profile` writes a trace."""


def stop_capture() -> None:
    """Does nothing, as in MLX without Metal."""
