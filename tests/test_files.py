"""Files of arrays, exchanged with NumPy, safetensors, gguf and MLX; and files that are damaged."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import unipool.core as mx
from support import require, same
from table.rows import ALL
from unipool import pool

SAVERS = {
    "npy": lambda core, file, x: core.save(file, x),
    "npz": lambda core, file, x: core.savez(file, x=x),
    "compressed.npz": lambda core, file, x: core.savez_compressed(file, x=x),
    "safetensors": lambda core, file, x: core.save_safetensors(file, {"x": x}),
    "gguf": lambda core, file, x: core.save_gguf(file, {"x": x}),
}
GGUF_TYPES = ("float32", "float16", "int8", "int16", "int32")
each_format = pytest.mark.parametrize("kind", SAVERS)


def only(loaded):
    return loaded["x"] if isinstance(loaded, dict) else loaded


def sample(core, dtype):
    return core.arange(6).reshape(2, 3).astype(getattr(core, dtype)).T


@each_format
def test_round_trip(device, tmp_path, kind):
    for dtype in GGUF_TYPES if kind == "gguf" else ALL:
        x, path, memory = sample(mx, dtype), tmp_path / f"x.{kind}", io.BytesIO()
        SAVERS[kind](mx, path, x)
        SAVERS[kind](mx, memory, x)
        memory.seek(0)
        with open(path, "rb") as opened:
            for loaded in (mx.load(path), mx.load(str(path), mmap=True), mx.load(opened), mx.load(memory)):
                assert only(loaded).dtype == x.dtype
                same(only(loaded), x)
    assert os.listdir(tmp_path) == [f"x.{kind}"]


@each_format
def test_exchange_with_mlx(mlx, tmp_path, kind):
    for dtype in GGUF_TYPES if kind == "gguf" else set(ALL) - {"float64"}:
        for writer, reader in ((mx, mlx.core), (mlx.core, mx)):
            SAVERS[kind](writer, path := str(tmp_path / f"x.{kind}"), sample(writer, dtype))
            loaded = only(reader.load(path))
            assert (loaded.dtype, loaded.tolist()) == (getattr(reader, dtype), sample(mx, dtype).tolist())


def test_numpy_variants(tmp_path):
    grid = np.arange(6).reshape(2, 3) / 4
    variants = {"swapped": grid.astype(">f4"), "columns": np.asfortranarray(grid, "f4"), "wide": grid}
    variants |= {"scalar": np.float32(2), "empty": np.zeros((0, 2), "i2")}
    np.savez_compressed(tmp_path / "all.npz", **variants)
    for name, values in variants.items():
        np.save(tmp_path / "one.npy", values)
        same(mx.load(tmp_path / "one.npy"), values)
        same(mx.load(tmp_path / "all.npz")[name], values)
    mx.savez(tmp_path / "ours", mx.array(grid), file=mx.ones(1))
    assert {name: a.tolist() for name, a in np.load(tmp_path / "ours.npz").items()} == {
        "arr_0": grid.tolist(),
        "file": [1],
    }


def test_arrays_in_one_file_object():
    file = io.BytesIO()
    for value in (1, 2):
        mx.save(file, mx.full(3, value))
    file.seek(0)
    assert [mx.load(file).tolist() for _ in range(2)] == [[1] * 3, [2] * 3]


def test_safetensors_package(tmp_path):
    package, path = require("safetensors.numpy"), tmp_path / "w.safetensors"
    package.save_file({"w": np.eye(2, dtype="f2")}, path, {'a"': "é\n"})
    arrays, metadata = mx.load(path, return_metadata=True)
    assert metadata == {'a"': "é\n"}
    mx.save_safetensors(path, {'b"\\': arrays["w"] * 2}, metadata)
    assert package.load_file(path)['b"\\'].tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    ("dtype", "shape", "loaded"),
    [("F4", [2, 6], (2, 3)), ("F4", [4, 3], (6,)), ("F6_E2M3", [2, 4], (2, 3)), ("F8_E8M0", [3, 2], (3, 2))],
)
def test_small_floats_in_safetensors_load_as_bytes(dtype, shape, loaded):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, 6]}}).encode()
    x = mx.load(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(range(6))))["x"]
    assert x.dtype == mx.uint8
    same(x, np.arange(6).reshape(loaded))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_that_no_dtype_holds_are_named(tmp_path, save):
    others = {
        "strings": np.array(["a", "bc"]),
        "Python objects": np.array({}),
        "datetime64": np.array("2020-01-01", "M8[D]"),
        "records": np.zeros(2, [("shape", "f4")]),
        "complex128": np.ones(2, complex),
    }
    save(path := tmp_path / "a.npz", *others.values(), x=np.arange(3))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.warns(UserWarning, match="a.npz.*notes.txt") as caught:
        assert {name: a.tolist() for name, a in mx.load(path).items()} == {"x": [0, 1, 2]}
    for number, (kind, values) in enumerate(others.items()):
        assert f"'arr_{number}' ({kind})" in str(caught[0].message)
        np.save(tmp_path / "one.npy", values)
        with pytest.raises(RuntimeError, match=kind):
            mx.load(tmp_path / "one.npy")


def test_gguf_package(tmp_path):
    gguf, path = require("gguf"), tmp_path / "w.gguf"
    values = np.random.default_rng(0).normal(size=(2, 64)).astype("f4")
    kind = gguf.GGMLQuantizationType.Q5_0
    packed = gguf.quantize(values, kind)
    writer = gguf.GGUFWriter(path, "test")
    writer.add_array("words", ["a", "é"])
    writer.add_uint32("count", 7)
    writer.add_tensor("w", packed, raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    arrays, metadata = mx.load(path, return_metadata=True)
    same(arrays["w"], gguf.dequantize(packed, kind), rtol=1e-3)
    assert (metadata["words"], metadata["count"].item()) == (["a", "é"], 7)

    mx.save_gguf(tmp_path / "ours", {"w": mx.array(values)}, metadata)
    reader = gguf.GGUFReader(tmp_path / "ours.gguf")
    assert reader.tensors[0].data.tolist() == values.tolist() and reader.fields["words"].contents() == [
        "a",
        "é",
    ]


@pytest.mark.parametrize("mmap", [False, True])
def test_loading_is_lazy_and_mapping_allocates_nothing(tmp_path, mmap):
    mx.save_safetensors(path := tmp_path / "w.safetensors", {"a": mx.ones(1 << 20), "b": mx.ones(1 << 20)})
    pool.reset_stats()
    arrays = mx.load(path, mmap=mmap)
    assert pool.stats()["allocated_bytes"] == 0
    mx.eval(arrays["a"])
    assert pool.stats()["allocated_bytes"] == (0 if mmap else 4 << 20)


@pytest.mark.parametrize("count", [5000, 1 << 20])
def test_file_rewritten_after_load(tmp_path, count):
    np.save(path := tmp_path / "batch.npy", np.full(count, 1, np.int32))
    loaded = mx.load(path)
    np.save(path, np.full(count, 2, np.int32))
    try:
        assert loaded.sum().item() == count
    except RuntimeError as error:
        assert "changed" in str(error) and "batch.npy" in str(error)


@each_format
def test_saving_over_the_source_loses_nothing(tmp_path, kind):
    SAVERS[kind](mx, path := tmp_path / f"x.{kind}", mx.ones(1 << 20))
    SAVERS[kind](mx, path, only(mx.load(path)) + 1)
    with pytest.raises(IndexError):
        SAVERS[kind](mx, path, mx.ones(2)[mx.array([5])])
    assert only(mx.load(path)).sum().item() == 2 << 20 and len(os.listdir(tmp_path)) == 1


@each_format
def test_damaged_files(tmp_path, kind):
    SAVERS[kind](mx, path := tmp_path / f"x.{kind}", mx.random.uniform(shape=(500,)))
    whole = path.read_bytes()
    for length in (0, 5, 20, 100, len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises((RuntimeError, ValueError), match=path.name):
            mx.eval(mx.load(path))
    for place in range(150):
        path.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            mx.eval(mx.load(path))
        except (RuntimeError, ValueError) as error:
            assert "internal error" not in str(error)


def test_a_writer_s_error_comes_through():
    class Full(io.RawIOBase):
        def write(self, _):
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        mx.save(Full(), mx.ones(2))


@pytest.mark.parametrize(
    "code",
    """load(3) load('none') load('none.other') load('none.npy') load('none.npz') load('none.gguf')
    load('none.safetensors') save(3,x) save('none/x',x) savez('none/x',x) savez('x',x,arr_0=x)
    save_safetensors('x',{'x':x},{'a':1}) save_gguf('x',{'x':x>0}) save_gguf('x',{'x':x},{'m':x[None]})
    save_gguf('x',{'x':x},{'m':x[:0]}) save_gguf('x',{'x':x},{'m':x*1j})
    import_function('none') export_to_dot(3,x)""".split(),
)
def test_errors_are_those_of_mlx(mlx, tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception) as theirs:
        eval(code, {**vars(mlx.core), "x": mlx.core.ones(2)})
    with pytest.raises(theirs.type):
        eval(code, {**vars(mx), "x": mx.ones(2)})


def test_console_script():
    code = "import sys; from unipool._command import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "info" in done.stdout


def test_a_file_object_with_an_archives_name_is_known_by_its_contents(tmp_path):
    with gzip.open(tmp_path / "x.npy.gz", "wb") as file:
        mx.save(file, mx.arange(3))
    with gzip.open(tmp_path / "x.npy.gz") as file:
        same(mx.load(file), [0, 1, 2])


@pytest.mark.parametrize("size", [100, 3_000_000])
def test_a_changed_bit_in_an_npz_file_is_noticed(tmp_path, size):
    np.savez(path := tmp_path / "a.npz", x=np.arange(size, dtype=np.int32))
    same(mx.load(path)["x"], np.arange(size))
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    with pytest.raises(RuntimeError, match="checksum"):
        mx.load(path)["x"].sum().item()


def test_a_save_goes_through_links_to_a_file_that_is_not_there_yet(tmp_path):
    (tmp_path / "first.npy").symlink_to("second.npy")
    (tmp_path / "second.npy").symlink_to("real.npy")
    mx.save(tmp_path / "first.npy", mx.ones(2))
    assert (tmp_path / "first.npy").is_symlink() and (tmp_path / "second.npy").is_symlink()
    same(mx.load(tmp_path / "real.npy"), [1, 1])
    (tmp_path / "loop.npy").symlink_to("loop.npy")
    with pytest.raises(RuntimeError, match="loop.npy"):
        mx.save(tmp_path / "loop.npy", mx.ones(2))
