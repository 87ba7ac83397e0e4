"""The `unipool` console script. All but the switch is the Rust command behind a Python entry point."""

import os
import signal
import sys

from unipool import _switch, _unipool
from unipool._switch.common import ALIAS
from unipool._switch.link import is_linked
from unipool.core._machine import LIKE_MLX


def run(arguments: list[str]) -> int:
    if arguments and arguments[0] in _switch.COMMANDS:
        return _switch.main(arguments[0], arguments[1:])
    if is_linked():
        os.environ.setdefault(LIKE_MLX, "1")  # For the ranks of a job, on any host.
    # Python's own handler would hold an interrupt back until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _unipool._run_command(["unipool", *arguments], sys.executable, ALIAS)


def main() -> int:
    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
