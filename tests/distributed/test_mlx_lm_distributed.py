"""Unmodified mlx-lm on two ranks, against itself on one."""

import json
import sys

import numpy as np
import pytest

import unipool.core as mx
from jobs import launch
from support import require
from test_mlx_lm import TINY

pytestmark = pytest.mark.slow

MAKE = """
import json, sys, mlx.core as mx
from mlx_lm.models import qwen2
from mlx_lm.utils import save_model
from tokenizers import Tokenizer, models

folder, config = sys.argv[1], json.loads(sys.argv[2])
letters = Tokenizer(models.BPE({chr(33 + n): n for n in range(94)}, []))
letters.save(folder + "/tokenizer.json")
settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "~"}
json.dump(settings, open(folder + "/tokenizer_config.json", "w"))
json.dump(config, open(folder + "/config.json", "w"))
mx.random.seed(0)
save_model(folder, qwen2.Model(qwen2.ModelArgs.from_dict(config)))
"""

GENERATE = """
import json, sys, mlx.core as mx, mlx.nn as nn
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model, sharded_load
from pathlib import Path

world, results = mx.distributed.init(), {}

def generate(model):
    steps = list(generate_step(mx.arange(1, 9), model, max_tokens=12))
    return [[int(token) for token, _ in steps], steps[-1][1].tolist()]

whole = lambda: load_model(Path(sys.argv[1]))[0]
results["whole"] = generate(whole())
results["tensor"] = generate(sharded_load(sys.argv[1], tensor_group=world)[0])
results["pipeline"] = generate(sharded_load(sys.argv[1], pipeline_group=world)[0])
small = whole()
nn.quantize(small, 32, 4)
results["quantized"] = generate(small)
small.shard(world)
results["quantized tensor"] = generate(small)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    require("mlx_lm")
    folder = tmp_path_factory.mktemp("model")
    launch(
        "--", "-c", MAKE, folder, json.dumps({**TINY, "model_type": "qwen2", "tie_word_embeddings": False})
    )
    return folder


def test_generation_on_two_ranks_gives_the_tokens_of_one(model):
    first, second = map(json.loads, launch("-n", 2, "--", "-c", GENERATE, model).stdout.splitlines())
    assert first == second and len(set(first["whole"][0])) > 3
    for divided, whole in [("tensor", "whole"), ("pipeline", "whole"), ("quantized tensor", "quantized")]:
        assert first[divided][0] == first[whole][0]
        np.testing.assert_allclose(first[divided][1], first[whole][1], atol=1e-4)


def test_lora_on_two_ranks_learns_what_it_does_on_one(model, tmp_path):
    # With texts of one length, the mean of two ranks' means is the mean of the batch.
    lines = [
        json.dumps({"text": "".join(chr(97 + (n * 7 + at * 3) % 26) for at in range(9))}) for n in range(16)
    ]
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    options = "--train --iters 12 --batch-size 4 --num-layers 2 --val-batches 1"
    options += " --learning-rate 1e-3 --optimizer sgd"
    for size in (1, 2):
        paths = ["--model", model, "--data", tmp_path, "--adapter-path", tmp_path / f"on-{size}"]
        launch("-n", size, sys.executable, "-m", "mlx_lm", "lora", *paths, *options.split())
    one, two = (mx.load(str(tmp_path / f"on-{size}/adapters.safetensors")) for size in (1, 2))
    assert one.keys() == two.keys()
    for name, weight in one.items():
        scale = mx.abs(weight).max().item()
        assert scale > 0
        np.testing.assert_allclose(two[name], weight, atol=1e-4 * scale)


def test_share_starts_a_job_of_its_own(model, tmp_path):
    # It fixes its first port, which may be taken; without one the launcher finds free ports.
    code = """if True:
        import mlx_lm.share as share
        start = share.launch_ring
        share.launch_ring = lambda parser, hosts, args, command: start(
            parser, hosts, type(args)(**{**vars(args), "starting_port": None}), command
        )
        share.main()
    """
    (tmp_path / "hosts.json").write_text(json.dumps({"backend": "ring", "hosts": [{"ssh": "127.0.0.1"}] * 2}))
    paths = [
        "--hostfile",
        tmp_path / "hosts.json",
        "--path",
        model,
        "--dst",
        tmp_path / "copy",
        "--tmpdir",
        tmp_path,
    ]
    launch("-c", code, *paths, command=[sys.executable, "-m", "unipool"])
    contents = lambda folder: {file.name: file.read_bytes() for file in folder.iterdir()}
    assert contents(tmp_path / "copy") == contents(model)
