#!/usr/bin/env python3
"""Seconds from starting mlx-lm, with no compiled kernels, to the first token of the 1B 4-bit model.

    first_token.py

The model has random weights, and is loaded from a folder that this writes first.
"""

import os
import subprocess
import sys
import tempfile
import time

SAVE = """
import json, sys, mlx.core as mx
from models import configuration, language_model

language_model("llama_1b", 4).save_weights(sys.argv[1] + "/model.safetensors")
with open(sys.argv[1] + "/config.json", "w") as file:
    json.dump({**configuration("llama_1b"), "quantization": {"group_size": 64, "bits": 4}}, file)
"""
GENERATE = """
import pathlib, sys, mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

print("imported", flush=True)
model, _ = load_model(pathlib.Path(sys.argv[1]))
next(generate_step(mx.arange(2048), model))
print("first token", flush=True)
"""

with tempfile.TemporaryDirectory() as folder:
    python, here = [sys.executable, "-m", "unipool", "-c"], os.path.dirname(os.path.abspath(__file__))
    subprocess.run([*python, SAVE, folder], cwd=here, check=True)
    settings, start = {**os.environ, "UNIPOOL_CACHE_DIR": folder + "/kernels"}, time.perf_counter()
    with subprocess.Popen(
        [*python, GENERATE, folder], env=settings, stdout=subprocess.PIPE, text=True
    ) as child:
        for line in child.stdout:
            print(f"{line.strip()} after {time.perf_counter() - start:.1f} s")
