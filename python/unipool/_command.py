"""The `unipool` console script, which is the Rust command behind a Python entry point."""

import os
import signal
import sys

from unipool import _unipool


def run(arguments: list[str]) -> int:
    # Python's own handler would hold an interrupt back until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    alias = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_alias")
    return _unipool._run_command(["unipool", *arguments], sys.executable, alias)


def main() -> int:
    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
