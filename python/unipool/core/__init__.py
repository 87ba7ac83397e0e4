"""Lazy arrays in one pool of memory that CPU and GPU share, with the names and behaviour of `mlx.core`."""

import math as _math

from unipool._unipool import *
from unipool._unipool import linalg as _linalg
from unipool.core import _machine, config, cuda, metal
from unipool.core._control import cond, scan, while_loop
from unipool.core._export import FunctionExporter, export_function, export_to_dot, exporter, import_function
from unipool.core._extras import (
    ArrayLike,
    PrintOptions,
    __array_namespace_info__,
    get_printoptions,
    printoptions,
    set_printoptions,
    set_wired_limit,
)
from unipool.core._files import load, save, save_gguf, save_safetensors, savez, savez_compressed
from unipool.core._transforms import checkpoint, compile, custom_function, grad, value_and_grad, vmap

# Programs test this for MLX's features, so it is the release of MLX that this module follows.
__version__ = "0.32.5"
__array_api_version__ = "2025.12"

matrix_norm = _linalg.norm

e = _math.e
euler_gamma = 0.5772156649015329
inf = _math.inf
nan = _math.nan
newaxis = None
pi = _math.pi
