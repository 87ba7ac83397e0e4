"""Stands in for MLX in an environment where `unipool link` has put this folder's parent on the path."""

from unipool._mlx_names import install
from unipool.core._machine import choose_look

__path__ = install(__path__)
choose_look(like_mlx_by_default=True)
del choose_look, install
