"""Loading and saving: which format is meant, and file objects."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import warnings
from typing import IO, Any, TypeGuard

from unipool import _unipool as core

_Path = str | os.PathLike[str]
_File = _Path | IO[bytes]


def _is_path(file: Any) -> TypeGuard[_Path]:
    return isinstance(file, (str, os.PathLike))


def _format_of(contents: bytes) -> str:
    marks = {b"\x93NUMPY": "npy", b"PK": "npz", b"GGUF": "gguf"}
    return next((format for mark, format in marks.items() if contents.startswith(mark)), "safetensors")


def load(
    file: Any,
    /,
    format: str | None = None,
    return_metadata: bool = False,
    *,
    mmap: bool = False,
    shards: bool = True,
    stream: Any = None,
) -> Any:
    """Reads an array from an npy file, or a dict of them from an npz, safetensors or gguf file.

    The `format` is by default the extension of the name. From a path, an array's bytes are read when it is
    evaluated; with `mmap` they are the file's own pages, so the file must not change while they are used.
    `return_metadata` gives a pair of the arrays and a dict. A GGUF file that is a shard brings the others
    with it, unless `shards` is false.
    """
    is_path = _is_path(file)
    if not is_path and (isinstance(file, io.TextIOBase) or not hasattr(file, "read")):
        raise ValueError(f"[load] expected a path or a binary file, not {type(file).__name__}")
    if mmap and not is_path:
        raise ValueError("[load] mmap needs a path")
    name = file if is_path else getattr(file, "name", None)
    if format is None and _is_path(name):
        format = os.path.splitext(os.fspath(name))[1][1:] or None
        if not is_path and format not in ("npy", "npz", "safetensors", "gguf"):
            format = None  # Its name may be that of an archive, so its contents decide.
    if format is None and is_path:
        raise ValueError(f"[load] {file} has no extension, so a format must be given")

    if is_path and format in ("npz", "gguf") and not os.path.exists(file):
        raise ValueError(f"[load] there is no file {file}")  # In MLX the other formats have another type.

    source: Any = file if is_path else file.read()
    format = format or _format_of(source)
    with contextlib.nullcontext() if stream is None else core.stream(stream):
        arrays, metadata, left_out = core._load(source, format, mmap, shards)
    if left_out:
        members = ", ".join(f"{member!r} ({contents})" for member, contents in left_out)
        warnings.warn(
            f"[load] left out of {name or 'the file'}, as no dtype holds them: {members}", stacklevel=2
        )
    if format == "npy" and not is_path and getattr(file, "seekable", bool)():
        # As with NumPy, arrays that were saved one after another are loaded one after another.
        field = 2 if source[6] == 1 else 4
        end = 8 + field + int.from_bytes(source[8 : 8 + field], "little") + arrays.nbytes
        file.seek(min(end - len(source), 0), os.SEEK_CUR)
    if return_metadata and metadata is None:
        raise ValueError(f"[load] the {format} format has no metadata")
    return (arrays, metadata) if return_metadata else arrays


def _with_extension(file: Any, extension: str) -> Any:
    return os.fspath(file).removesuffix(extension) + extension if _is_path(file) else file


def save(file: _File, arr: core.array) -> None:
    """Writes an array in the npy format. Every saver adds its extension to a path that lacks it."""
    core._save_npy(_with_extension(file, ".npy"), arr)


def _save_npz(file: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compressed: bool) -> None:
    unnamed = {f"arr_{number}": array for number, array in enumerate(args)}
    if clashes := unnamed.keys() & kwargs.keys():
        raise ValueError(f"[savez] {min(clashes)} is also the name of an array given by position")
    if _is_path(file) and not os.path.isdir(os.path.dirname(file) or "."):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.path.dirname(file))
    core._save_npz(_with_extension(file, ".npz"), {**unnamed, **kwargs}, compressed)


def savez(file: _File, /, *args: core.array, **kwargs: core.array) -> None:
    """Writes arrays in the npz format, under their keywords or as `arr_0`, `arr_1` and so on."""
    _save_npz(file, args, kwargs, compressed=False)


def savez_compressed(file: _File, /, *args: core.array, **kwargs: core.array) -> None:
    """Like `savez`, with compression."""
    _save_npz(file, args, kwargs, compressed=True)


def save_safetensors(
    file: _File, arrays: dict[str, core.array], metadata: dict[str, str] | None = None
) -> None:
    """Writes named arrays and texts in the safetensors format."""
    core._save_safetensors(
        _with_extension(file, ".safetensors"), arrays, {} if metadata is None else metadata
    )


def save_gguf(
    file: _File,
    arrays: dict[str, core.array],
    metadata: dict[str, core.array | str | list[Any]] | None = None,
) -> None:
    """Writes named arrays in the GGUF format. Metadata is numbers, vectors, strings and lists."""
    core._save_gguf(_with_extension(file, ".gguf"), arrays, {} if metadata is None else metadata)
