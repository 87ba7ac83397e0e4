"""`unipool run`: becomes a command whose Python processes, however deep, import unipool as `mlx`."""

import contextlib
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
from pathlib import Path

from unipool._switch.common import ALIAS, RUNNING, Refusal, ignores_environment, prepend
from unipool._switch.link import is_linked
from unipool._unipool import _cache_dir
from unipool.core._machine import LIKE_MLX

USAGE = """\
usage: unipool run COMMAND [argument ...]

Runs a command, such as `mlx_lm.generate`, `pytest` or `python x.py`, and its children on unipool.
`script.py`, `-m module` and `-c code` go to Python. An installed MLX is left untouched."""


def _own_commands() -> str:
    """The folder in which the user found `unipool`."""
    folder, name = os.path.split(os.path.abspath(sys.argv[0]))
    return folder if name == "unipool" else sysconfig.get_path("scripts")


def _offer_launcher(folder: Path) -> None:
    """Puts `mlx.launch` on the path. It is written here because an sdist keeps no file executable."""
    if not os.access(folder / "mlx.launch", os.X_OK):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write('#!/bin/sh\nexec "$_UNIPOOL_PYTHON" -P -m mlx._distributed_utils.launch "$@"\n')
        os.chmod(file.name, 0o755)
        os.replace(file.name, folder / "mlx.launch")
    os.environ["_UNIPOOL_PYTHON"] = sys.executable
    prepend("PATH", folder, default=os.defpath)


def _switch_environment() -> None:
    # An environment that has not been activated still offers its commands.
    if (commands := _own_commands()) not in os.get_exec_path():
        prepend("PATH", commands, default=os.defpath)
    if cache := _cache_dir():
        with contextlib.suppress(OSError):  # The cache may be read-only, and few commands need this.
            _offer_launcher(Path(cache, "commands").absolute())
    prepend("PYTHONPATH", ALIAS, RUNNING)
    os.environ[LIKE_MLX] = os.environ.get(LIKE_MLX) or "1"


def _is_for_python(first: str) -> bool:
    """Whether it is what follows `python`, rather than a command."""
    return first in ("-m", "-c") or first.endswith(".py") and not shutil.which(first)


def _would_miss_the_switch(command: list[str]) -> bool:
    """Whether it is a Python, or a script for one, that has been told to ignore PYTHONPATH."""
    with contextlib.suppress(OSError), open(shutil.which(command[0]) or "", "rb") as file:
        if file.read(2) == b"#!":
            command = os.fsdecode(file.readline(4096)).split() or command
    is_python = re.fullmatch(r"python[\d.]*", os.path.basename(command[0]))
    return bool(is_python) and ignores_environment(command[1:])


def run(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    command = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not command or not command[0]:
        raise Refusal(f"a command is needed\n{USAGE}")
    _switch_environment()
    if _is_for_python(command[0]):
        command = [sys.executable, *command]
    if _would_miss_the_switch(command) and not is_linked():
        raise Refusal(
            f"{command[0]} runs Python with -E or -I, which ignore the PYTHONPATH that this works through. "
            "Use `unipool link` in its environment."
        )
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as cause:
        status = 127 if isinstance(cause, FileNotFoundError) else 126
        raise Refusal(f"cannot start {command[0]}: {cause.strerror}", status) from None
