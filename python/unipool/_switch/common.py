"""What the ways of switching to unipool share."""

import os
import re
from pathlib import Path

PACKAGE = Path(os.path.abspath(__file__)).parent.parent
# Each of these two holds a package `mlx`. The second also makes the machine look as MLX's programs expect.
ALIAS = PACKAGE / "_alias"
LINKED = PACKAGE / "_switch" / "linked"
# MLX's metadata.
RUNNING = PACKAGE / "_switch" / "running"


class Refusal(Exception):
    """Ends a command with a message and an exit status."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def prepend(variable: str, *folders: str | Path, default: str = "") -> None:
    """Puts folders at the front of a search path."""
    entries = [*map(str, folders), *os.environ.get(variable, default).split(os.pathsep)]
    os.environ[variable] = os.pathsep.join(dict.fromkeys(filter(None, entries)))


def ignores_environment(arguments: list[str]) -> bool:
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
