"""`python -m unipool`: runs a program written for MLX, and its child processes, on unipool."""

import os
import re
import sys

USAGE = """\
usage: python -m unipool [python option ...] (script.py | -m module | -c code) [argument ...]

Runs Python with `import mlx...` resolving to unipool, in that process and in its children.
An installed MLX is left untouched."""


def _ignores_environment(arguments: list[str]) -> bool:
    """Whether Python would find -E or -I among its own options."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word in ("-", "--"):
            break
        # Flags run together until one that takes a value, which is the rest of the word or the next.
        flags, takes_value, value = re.split("([cmWX]|$)", word, maxsplit=1)
        if not word.startswith("--") and {"E", "I"} & set(flags):
            return True
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(words, None)
    return False


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    if sys.flags.ignore_environment or _ignores_environment(arguments):
        print("python -m unipool works through PYTHONPATH, which -E and -I ignore", file=sys.stderr)
        return 2

    package = os.path.dirname(os.path.abspath(__file__))
    path = [os.path.join(package, "_alias"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if os.path.dirname(package) == os.getcwd():
        path.append(os.getcwd())  # Found through the working folder, which a script's path will lack.
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, path)))

    # A fresh interpreter gives the program exactly the argv, path, tracebacks and exit status it expects.
    before = sys.orig_argv[1 : -len(arguments)]
    options = before[:-2] if before[-2:] == ["-m", "unipool"] else []
    os.execv(sys.executable, [sys.executable, *options, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
