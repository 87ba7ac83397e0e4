"""The `unipool` console script, which is the Rust command behind a Python entry point."""

import signal
import sys

from unipool import _unipool


def main() -> int:
    # Python's own handler would hold an interrupt back until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _unipool._run_command(["unipool", *sys.argv[1:]])
