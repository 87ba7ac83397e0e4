"""`unipool link` and `unlink`: make `import mlx` mean unipool in one Python environment, and undo that.

A `.pth` file adds a folder with a regular package `mlx`, which wins over MLX's namespace package. Where MLX
is not installed, a stand-in for its distribution is, so that installers leave it out.
"""

import argparse
import contextlib
import csv
import importlib.machinery
import io
import os
import shlex
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from unipool._switch.common import LINKED, PACKAGE, RUNNING, Refusal

_PTH = "unipool-link.pth"
_INSTALLER = b"unipool link\n"
_LAUNCHER_MARK = b"#!/bin/sh\n# Written by `unipool link`.\n"


def _folder(kind: str) -> Path:
    """Where this environment has its packages (`purelib`) or its commands (`scripts`)."""
    is_users = site.ENABLE_USER_SITE and PACKAGE.parent == Path(site.getusersitepackages())
    return Path(sysconfig.get_path(kind, sysconfig.get_preferred_scheme("user" if is_users else "prefix")))


def is_linked() -> bool:
    return str(LINKED) in sys.path


def _starts_with(file: Path, mark: bytes) -> bool:
    return file.is_file() and file.read_bytes().startswith(mark)


def _own_path() -> list[str]:
    """The folders that this environment imports from, whatever the variables and the working folder."""
    passing = [os.getcwd(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return [str(_folder("purelib")), *(entry for entry in sys.path if entry not in [*passing, str(LINKED)])]


def _stand_in() -> dict[Path, bytes]:
    """The files of the distribution `mlx`. Their record lets an installer replace them with MLX's own."""
    (model,) = RUNNING.glob("mlx-*.dist-info")
    info, launcher = _folder("purelib") / model.name, _folder("scripts") / "mlx.launch"
    files = {info / "INSTALLER": _INSTALLER, info / "METADATA": (model / "METADATA").read_bytes()}
    if not os.path.lexists(launcher):
        line = f'exec {shlex.quote(sys.executable)} -P -m mlx._distributed_utils.launch "$@"\n'
        files[launcher] = _LAUNCHER_MARK + os.fsencode(line)
    record = io.StringIO()
    csv.writer(record).writerows((os.path.relpath(f, info.parent), "", "") for f in [*files, info / "RECORD"])
    return {**files, info / "RECORD": record.getvalue().encode()}


def _remove() -> bool:
    """Removes all that `link` wrote and that has not been replaced since. Returns whether there was any."""
    packages, launcher = _folder("purelib"), _folder("scripts") / "mlx.launch"
    infos = [
        info for info in packages.glob("mlx-*.dist-info") if _starts_with(info / "INSTALLER", _INSTALLER)
    ]
    files = [launcher] * _starts_with(launcher, _LAUNCHER_MARK)
    files += [*(file for info in infos for file in info.iterdir()), *packages.glob(_PTH)]
    for file in files:
        file.unlink()
    for info in infos:
        info.rmdir()
    return bool(files)


def _write() -> None:
    # Imported late, since it would slow down every `unipool run`.
    from importlib.metadata import distributions

    packages = _folder("purelib")
    has_mlx = any(True for _ in distributions(name="mlx", path=_own_path()))
    files = {} if has_mlx else _stand_in()
    # A relative path stays right when the environment is moved.
    folder = LINKED.relative_to(packages) if LINKED.is_relative_to(packages) else LINKED
    files[packages / _PTH] = os.fsencode(folder) + b"\n"
    for file, contents in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(contents)
        if contents.startswith(_LAUNCHER_MARK):
            file.chmod(0o755)


@contextlib.contextmanager
def _changing_files() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise Refusal(f"cannot change {cause.filename or sys.prefix}: {cause.strerror}", 1) from None


def link(arguments: list[str]) -> None:
    about = "Makes `import mlx` mean unipool in this Python environment. An installed MLX is left untouched."
    argparse.ArgumentParser("unipool link", description=about).parse_args(arguments)
    rival = importlib.machinery.PathFinder.find_spec("mlx", _own_path())
    if rival and rival.origin:
        raise Refusal(
            f"{rival.origin} would be imported as `mlx` all the same. Remove it, or use `unipool run`.", 1
        )
    with _changing_files():
        _remove()
        try:
            _write()
        except BaseException:
            _remove()
            raise
    print(f"`import mlx` now gives unipool in {sys.prefix}. `unipool unlink` undoes that.")


def unlink(arguments: list[str]) -> None:
    argparse.ArgumentParser("unipool unlink", description="Undoes `unipool link`.").parse_args(arguments)
    with _changing_files():
        print(f"{sys.prefix} is no longer linked." if _remove() else f"{sys.prefix} is not linked.")
