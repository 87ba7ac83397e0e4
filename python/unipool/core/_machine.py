"""Whether the machine looks as MLX's programs expect, which were written for a Mac and its GPU."""

import os

from unipool import _unipool as core

LIKE_MLX = "UNIPOOL_LIKE_MLX"


def choose_look(like_mlx_by_default: bool) -> None:
    choice = os.environ.get(LIKE_MLX, "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"{LIKE_MLX} must be 1 or 0, not {choice!r}")
    core._set_like_mlx(choice == "1" if choice else like_mlx_by_default)


choose_look(like_mlx_by_default=False)
