#!/bin/sh
# MLX's launcher, under `unipool run`.
exec "$_UNIPOOL_PYTHON" -P -m mlx._distributed_utils.launch "$@"
