"""`unipool run`, `link` and `unlink`, which put unipool in the place of MLX.

The folder `running` joins the Python path under `run`, and `linked` that of a linked environment.
"""

import sys

from unipool._switch import link, run
from unipool._switch.common import Refusal

COMMANDS = {"run": run.run, "link": link.link, "unlink": link.unlink}


def main(name: str, arguments: list[str]) -> int:
    try:
        COMMANDS[name](arguments)
    except Refusal as refusal:
        print(f"unipool {name}: {refusal}", file=sys.stderr)
        return refusal.status
    return 0
