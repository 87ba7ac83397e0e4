"""Seeing what the planner will do, and what the processors did."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from unipool import _unipool


def explain(*arrays: Any) -> None:
    """Prints the plan for arrays or trees of them: each kernel, its processor, why, and the bytes it moves.

    Nothing is evaluated.
    """
    print(_unipool._explain(arrays).rstrip())


@contextlib.contextmanager
def profile(path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Records the kernels, waits and copies of a `with` block, and prints where the time went.

    The trace goes to `path`, for Perfetto. Meanwhile each GPU kernel is waited for, to time it.
    """
    profiler = _unipool._Profiler()
    try:
        yield
    finally:
        summary = profiler.finish(path)
    print(summary.rstrip())
