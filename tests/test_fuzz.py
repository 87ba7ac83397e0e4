"""Seeded odd input to every public function and parser. Any error will do, but no crash, hang or panic."""

import io
import json
import os
import pathlib
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

import unipool.core as mx
from support import isolated, same
from test_files import SAVERS

MODULES = (
    "mx mx.array mx.fast mx.fft mx.linalg mx.random mx.distributed nn nn.losses nn.init optimizers pool utils"
)
EDGES = [0, 1, 2, 3, 64, 65, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1]


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES.split())
def test_odd_arguments(module, tmp_path):
    command = [sys.executable, pathlib.Path(__file__).parent / "support/odd_arguments.py", module]
    settings = {**os.environ, "UNIPOOL_GPU": "none", "UNIPOOL_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=1200)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-2000:]
    assert int(done.stderr.split()[-2]) > 0


def survives(action):
    """Whether it ends without an error, which must not tell of a bug."""
    try:
        action()
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        assert "internal error" not in str(error).lower()
        return False
    return True


def evaluate_small(arrays):
    mx.eval([array for array in arrays if array.size < 1 << 20])


@isolated
def test_einsum_agrees_with_numpy_on_whatever_both_accept():
    draw, accepted = random.Random(0), 0
    term = lambda: "".join(
        draw.choices([*"iijjkkA", "...", ".", " ", "-", "é", "1"], [9] * 8 + [1] * 5, k=draw.randrange(4))
    )
    for _ in range(4000):
        terms = [term() for _ in range(draw.randrange(1, 4))]
        subscripts = ",".join(terms) + draw.choice(["", "", "->" + term()])
        ranks = [sum(map(str.isalpha, text)) + ("..." in text) * draw.randrange(3) for text in terms]
        shapes = [draw.choices([3, 1, 0], [20, 2, 1], k=rank) for rank in ranks]
        operands, results = (
            [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 5 for shape in shapes],
            [],
        )
        if survives(lambda: results.append(np.array(mx.einsum(subscripts, *map(mx.array, operands))))):  # noqa: B023
            if survives(lambda: results.append(np.einsum(subscripts, *operands))):  # noqa: B023
                same(mx.array(results[0]), results[1], rtol=1e-5)
                accepted += 1
    assert accepted > 500


def mutated(draw, whole):
    data, place = bytearray(whole), draw.randrange(len(whole))
    number = draw.choice(EDGES)
    replacement = draw.choice(
        [
            number.to_bytes(8, "little"),
            (number % 2**32).to_bytes(4, "little"),
            str(number).encode(),
            draw.randbytes(1),
            b"",
        ]
    )
    data[place : place + draw.choice([len(replacement), len(replacement), 1, 5])] = replacement
    return bytes(data)


@isolated
def test_files_with_changed_headers(tmp_path):
    draw, x, files = random.Random(0), mx.arange(64.0).reshape(2, 32), {}
    for kind, save in SAVERS.items():
        save(mx, path := tmp_path / f"x.{kind}", x)
        files[path] = path.read_bytes()
    packed = dict(zip(["w.weight", "w.scales", "w.biases"], mx.quantize(x.astype(mx.float16), 32)))
    mx.save_gguf(
        path := tmp_path / "packed.gguf", packed, {"words": ["a", "bc"], "numbers": mx.arange(3), "text": "d"}
    )
    files[path] = path.read_bytes()

    def load(path, data):
        loaded = mx.load(io.BytesIO(data), format=path.suffix[1:])
        evaluate_small(loaded.values() if isinstance(loaded, dict) else [loaded])

    for path, whole in files.items():
        outcomes = [survives(lambda: load(path, mutated(draw, mutated(draw, whole)))) for _ in range(1500)]  # noqa: B023
        assert survives(lambda: load(path, whole)) and not all(outcomes)  # noqa: B023


def everything(x, index):
    image, heads = x.reshape(1, 2, 4, 8), x.reshape(1, 2, 2, 16)
    written = x.at[index].add(1)
    written[:, 2:5] = 3
    return [
        mx.sort(written[::-1, index].cumsum(0)),
        mx.concatenate([x, x.T.reshape(2, 32)]).mean(1).view(mx.int16),
        mx.as_strided(x, (3, 3), (2, 1), 1) @ mx.eye(3),
        mx.conv2d(image, image[:, :, :2], padding=1),
        mx.partition(mx.fft.irfft(mx.fft.rfft(x)), 3),
        mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=1.0, mask="causal"),
        mx.quantized_matmul(x, *mx.quantize(x, 32), group_size=32),
        mx.gather_mm(image[0], image[0].mT, index),
        mx.linalg.inv(x[:, :2]),
        mx.random.uniform(key=index.astype(mx.uint32)),
    ]


def with_one_change(draw, tree):
    """JSON with one value replaced, by an edge, by nothing, or by another part of it."""
    places = []

    def visit(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []:
            places.append((node, key))
            visit(node[key])

    visit(tree)
    (holder, key), (other, other_key) = draw.choices(places, k=2)
    if isinstance(holder[key], bool):
        holder[key] = not holder[key]
    elif isinstance(holder[key], int):
        holder[key] = draw.choice(
            [*EDGES, -1, holder[key] + 1, holder[key] - 1, holder[key] * 2] + [holder[key] + 1] * 6
        )
    else:
        holder[key] = json.loads(
            json.dumps(draw.choice([other[other_key], [], None, "F64", "C64", "Bool", "U8"]))
        )
    return json.dumps(tree).encode()


@pytest.mark.slow
@isolated
def test_exported_functions_with_changed_graphs(tmp_path):
    draw, path, inputs = (
        random.Random(0),
        tmp_path / "part.fn",
        [mx.arange(64.0).reshape(2, 32), mx.array([1, 0])],
    )
    outcomes = []
    for part in range(len(everything(*inputs))):
        mx.export_function(str(path), lambda *inputs, part=part: everything(*inputs)[part], *inputs)
        whole = path.read_bytes()
        (length,) = struct.unpack_from("<Q", whole, 12)
        for _ in range(400):
            # With the right checksum, so that the change gets as far as the graph.
            header = with_one_change(draw, json.loads(whole[24 : 24 + length]))
            path.write_bytes(
                whole[:12]
                + struct.pack("<QI", len(header), zlib.crc32(header))
                + header
                + whole[24 + length :]
            )
            outcomes.append(survives(lambda: evaluate_small(mx.import_function(str(path))(*inputs))))
    assert 100 < sum(outcomes) < len(outcomes)
