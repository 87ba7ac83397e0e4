"""`python -m unipool`: runs a program written for MLX, and its child processes, on unipool."""

import os
import sys

from unipool._switch.common import ALIAS, PACKAGE, ignores_environment, prepend

USAGE = """\
usage: python -m unipool [python option ...] (script.py | -m module | -c code) [argument ...]

Runs Python with `import mlx...` resolving to unipool, in that process and in its children.
An installed MLX is left untouched."""


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if sys.flags.ignore_environment or ignores_environment(arguments):
        print("python -m unipool works through PYTHONPATH, which -E and -I ignore", file=sys.stderr)
        return 2

    prepend("PYTHONPATH", ALIAS)
    if str(PACKAGE.parent) == os.getcwd():
        # Found through the working folder, which a script's path will lack.
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()

    # A fresh interpreter gives the program exactly the argv, path, tracebacks and exit status it expects.
    before = sys.orig_argv[1 : -len(arguments)]
    options = before[:-2] if before[-2:] == ["-m", "unipool"] else []
    os.execv(sys.executable, [sys.executable, *options, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
