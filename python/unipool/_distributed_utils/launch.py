"""Starts jobs from Python. Run as a module, it is `unipool launch`."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from unipool import _command
from unipool._distributed_utils.common import Host, Hostfile

_VALUES = ("cwd", "python", "starting_port", "connections_per_ip", "nccl_port")
_LISTS = ("env", "mpi_arg")


def _launch(
    backend: str,
    parser: argparse.ArgumentParser | None,
    hosts: Sequence[Host],
    args: argparse.Namespace,
    command: Sequence[str],
) -> None:
    """Runs `command` on the hosts, with the options in `args`. A job that fails raises `SystemExit`."""
    if backend == "jaccl" and getattr(args, "backend", None) == "jaccl-ring":
        backend = "jaccl-ring"
    options = [(name, getattr(args, name, None)) for name in _VALUES]
    options += [(name, value) for name in _LISTS for value in getattr(args, name, None) or ()]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options if value is not None]
    flags += ["--verbose"] * bool(getattr(args, "verbose", False))
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "hosts.json")
        with open(path, "w") as file:
            json.dump(Hostfile(list(hosts), backend).to_json(), file)
        # A process of its own, since the launcher takes over signals and standard input.
        launcher = [sys.executable, "-P", "-m", "unipool._command", "launch", "--hostfile", path]
        status = subprocess.call([*launcher, *flags, "--", *command])
    if status:
        sys.exit(status)


launch_ring = functools.partial(_launch, "ring")
launch_mpi = functools.partial(_launch, "mpi")
launch_nccl = functools.partial(_launch, "nccl")
launch_jaccl = functools.partial(_launch, "jaccl")


def main() -> int:
    return _command.run(["launch", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
