"""Exported functions and graphs: their calling forms, and where they are written."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import IO, Any, Self

from unipool import _unipool as core
from unipool.core._files import _File, _Path
from unipool.core._records import records


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Arrays may also come packed: as a tuple, a dict, or both."""
    positional: Any = args
    if (
        not kwargs
        and len(args) in (1, 2)
        and isinstance(args[-1], dict)
        and not isinstance(args[0], core.array)
    ):
        positional, kwargs = (args[0] if len(args) == 2 else ()), args[-1]
    elif not kwargs and len(args) == 1 and isinstance(args[0], (list, tuple)):
        positional = args[0]
    if not isinstance(positional, (list, tuple)) or not all(
        isinstance(value, core.array) for value in (*positional, *kwargs.values())
    ):
        raise ValueError("an exported function takes arrays, or a tuple of arrays and a dict of them")
    return positional, kwargs


class FunctionExporter:
    """Traces a function for each call that it gets, and writes the traces when closed. See `exporter`."""

    def __init__(self, file: _File, fun: Callable[..., Any], shapeless: bool, metadata: str | None) -> None:
        self._traces: Any = None
        if not isinstance(file, (str, bytes, os.PathLike)) and not hasattr(file, "write"):
            raise ValueError(f"[export_function] expected a path or a binary file, not {type(file).__name__}")
        self._file, self._fun = file, fun
        self._traces = core._Exporter(shapeless, metadata)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if self._traces is None:
            raise RuntimeError("[exporter] it has been closed")
        self._traces.trace(self._fun, *_arguments(args, kwargs))

    def close(self) -> None:
        """Writes the file."""
        traces, self._traces = self._traces, None
        if traces is not None:
            traces.save(self._file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        if kind is not None:
            self._traces = None  # Whatever file is there stays.
        self.close()

    def __del__(self) -> None:
        self.close()


def exporter(
    file: _File, fun: Callable[..., Any], *, shapeless: bool = False, metadata: str | None = None
) -> FunctionExporter:
    """Returns a context manager to call with each set of arguments that the file should serve."""
    return FunctionExporter(file, fun, shapeless, metadata)


def export_function(
    file_or_callback: _File | Callable[[dict[str, Any]], Any],
    fun: Callable[..., Any],
    /,
    *args: Any,
    shapeless: bool = False,
    metadata: str | None = None,
    **kwargs: Any,
) -> None:
    """Traces `fun` on arrays like these, and saves it with the arrays that it captures.

    The format is unipool's own; `import_function` reads it, and so does Rust. With `shapeless`, the trace
    serves other shapes of the same ranks. A callback, in the place of a file, is given a dict for the inputs,
    keywords, outputs and constants, and then one for each operation.
    """
    if callable(file_or_callback):
        if metadata is not None:
            raise ValueError(
                "[export_function] metadata can be saved only in a file, not given to a callback"
            )
        exported = io.BytesIO()
        # Records have the examples' shapes either way.
        export_function(exported, fun, *args, shapeless=False, metadata=None, **kwargs)
        for record in records(exported.getvalue()):
            file_or_callback(record)
        return
    with exporter(file_or_callback, fun, shapeless=shapeless, metadata=metadata) as trace:
        trace(*args, **kwargs)


def import_function(file: _Path, return_metadata: bool = False, *, allow_kernels: bool = False) -> Any:
    """Reads an exported function, which returns a tuple; with `return_metadata`, also its text.

    A file that holds custom kernels is refused without `allow_kernels`, since their code can do anything.
    """
    imported = core._Imported(file, allow_kernels)

    def function(*args: Any, **kwargs: Any) -> tuple[core.array, ...]:
        return imported.call(*_arguments(args, kwargs))

    return (function, imported.metadata()) if return_metadata else function


def export_to_dot(file: _Path | IO[str], /, *args: Any, **kwargs: core.array) -> None:
    """Writes the unevaluated graph behind the arrays for Graphviz. Keywords give arrays their names."""
    text = core._to_dot((args, kwargs), kwargs)
    if isinstance(file, (str, os.PathLike)):
        with open(file, "w", encoding="utf-8") as opened:
            opened.write(text)
    elif hasattr(file, "write"):
        file.write(text)
    else:
        raise ValueError(f"[export_to_dot] expected a path or a text file, not {type(file).__name__}")
