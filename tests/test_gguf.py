"""GGUF files that the `gguf` package wrote: every type that it decodes, nested metadata and shards."""

import io
import struct

import numpy as np
import pytest

import unipool.core as mx
from support import require, same


@pytest.fixture
def gguf():
    return require("gguf")


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_blocks(gguf, path, kind, blocks):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w.weight", blocks, raw_dtype=kind)
    finish(writer)
    return mx.load(path)


def test_every_type_that_the_package_decodes(gguf, tmp_path):
    decoded = []
    for kind in set(gguf.GGMLQuantizationType) - {
        gguf.GGMLQuantizationType[n] for n in ("F32", "F16", "BF16")
    }:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        # Enough to meet every vector of the largest codebook.
        blocks = np.random.default_rng(kind).integers(0, 256, (512, 2 * size), np.uint8)
        with np.errstate(all="ignore"):
            try:
                want = gguf.dequantize(blocks, kind)
            except NotImplementedError:
                if weights > 1:
                    with pytest.raises(RuntimeError, match=f"w.weight.*{kind.name}"):
                        load_blocks(gguf, tmp_path / "w.gguf", kind, blocks)
                continue
            arrays = load_blocks(gguf, tmp_path / "w.gguf", kind, blocks)
            if "w.scales" in arrays:
                scales, biases = (arrays[f"w.{part}"].astype(mx.float32) for part in ("scales", "biases"))
                got = mx.dequantize(arrays["w.weight"], scales, biases, 32, int(kind.name[1]))
                finite = np.isfinite(np.array(biases) + np.array(scales)).repeat(32, -1)
                np.testing.assert_allclose(np.array(got)[finite], want[finite], rtol=1e-6)
            elif kind.name.endswith("FP4"):
                assert arrays["w.weight"].dtype == mx.bfloat16
                same(arrays["w.weight"].astype(mx.float32), want)
            else:
                assert arrays["w.weight"].dtype == mx.float16
                same(arrays["w.weight"], want.astype(np.float16))
        decoded.append(kind)
    assert len(decoded) >= 23


def test_nested_metadata(gguf, tmp_path):
    nested = {"numbers": [[1, 2], [3]], "mixed": [["a", "é"], [[0.5], ["b"]]]}
    writer = gguf.GGUFWriter(path := tmp_path / "theirs.gguf", "test")
    for key, value in nested.items():
        writer.add_array(key, value)
    finish(writer)
    plain = lambda v: [*map(plain, v)] if isinstance(v, list) else v if isinstance(v, str) else v.tolist()
    _, metadata = mx.load(path, return_metadata=True)
    assert {key: plain(metadata[key]) for key in nested} == nested
    mx.save_gguf(ours := tmp_path / "ours.gguf", {}, metadata)
    assert ours.read_bytes() == path.read_bytes()


def test_bad_metadata_is_a_value_error():
    x, cycle = mx.ones(2), []
    cycle.append(cycle)
    deep = [x]
    for _ in range(40):
        deep = [deep]
    for value in (1, None, [1], [x, "a"], [x[0]], {"a": x}, x.astype(mx.float16), x * 1j, deep):
        with pytest.raises(ValueError, match="key"):
            mx.save_gguf(io.BytesIO(), {"x": x}, {"key": value})
    with pytest.raises(RecursionError):
        mx.save_gguf(io.BytesIO(), {"x": x}, {"key": cycle})


def test_endless_nesting_is_refused():
    header = b"GGUF" + struct.pack("<IQQQ1sI", 3, 0, 1, 1, b"k", 9)
    with pytest.raises(RuntimeError, match="nested"):
        mx.load(io.BytesIO(header + struct.pack("<IQ", 9, 1) * 100_000))


def test_a_big_endian_file_is_named(gguf, tmp_path):
    finish(gguf.GGUFWriter(path := tmp_path / "w.gguf", "test", endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(RuntimeError, match="big-endian"):
        mx.load(path)


@pytest.fixture
def shards(gguf, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "test", split_max_tensors=2)
    for number in range(5):
        writer.add_tensor(f"t{number}", np.full(3, number, np.float32))
    finish(writer)
    return [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_any_shard_brings_the_others(shards, tmp_path):
    for path, mmap in zip(shards, (False, True, False)):
        arrays, metadata = mx.load(path, return_metadata=True, mmap=mmap)
        assert {name: a.tolist() for name, a in arrays.items()} == {f"t{n}": [n] * 3 for n in range(5)}
        assert metadata == {"general.architecture": "test"}
    assert [*mx.load(shards[1], shards=False)] == ["t2", "t3"]
    # Joined by hand, with the keys of the first shard.
    mx.save_gguf(tmp_path / "joined", arrays, mx.load(shards[0], return_metadata=True, shards=False)[1])
    assert len(mx.load(tmp_path / "joined.gguf")) == 5


def test_a_part_of_a_model_is_never_taken_for_the_whole(shards, tmp_path):
    with pytest.raises(RuntimeError, match="shard 1 of 3"):
        mx.load(io.BytesIO(shards[0].read_bytes()))
    renamed = shards[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(RuntimeError, match="shard 2 of 3"):
        mx.load(renamed)
    with pytest.raises(RuntimeError, match=shards[1].name):
        mx.load(shards[0])
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(RuntimeError, match="not shard 2"):
        mx.load(shards[0])
