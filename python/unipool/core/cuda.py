"""Facts about the CUDA back end."""

import os
import sys

from unipool import _unipool as core


def is_available() -> bool:
    """Whether the GPU runs on CUDA. This opens the GPU."""
    return core.device_info(core.gpu).get("api") == "cuda"


def get_arch_list() -> list[str]:
    """The architectures that kernels are compiled for: that of the GPU at hand, such as `sm_90`."""
    return [core.device_info(core.gpu)["architecture"]] if is_available() else []


def _library_folders() -> list[str]:
    """Where pip has put NVIDIA's libraries."""
    # Under `unipool run`, this package may be that of another environment than the interpreter's.
    entries = dict.fromkeys([*sys.path, os.path.dirname(os.path.dirname(os.path.dirname(__file__)))])
    roots = [
        os.path.join(entry, "nvidia") for entry in entries if isinstance(entry, str) and os.path.isabs(entry)
    ]
    folders = [
        os.path.join(root, name, "lib")
        for root in roots
        if os.path.isdir(root)
        for name in sorted(os.listdir(root), reverse=True)
    ]
    return [folder for folder in folders if os.path.isdir(folder)]


core._add_library_dirs(_library_folders())
