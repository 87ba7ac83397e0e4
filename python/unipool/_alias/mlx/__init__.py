"""Stands in for MLX when this folder's parent is on the path, as under `unipool run` and `python -m unipool`.

MLX is a namespace package, so a regular package of the same name wins wherever MLX is installed.
"""


def _import_unipool():
    """A child may be the Python of another environment, which gets the unipool that this file is part of."""
    import importlib.util
    import os
    import sys

    if "unipool" not in sys.modules:
        package = os.path.dirname(os.path.dirname(__path__[0]))
        spec = importlib.util.spec_from_file_location("unipool", os.path.join(package, "__init__.py"))
        sys.modules["unipool"] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules["unipool"])
        except BaseException:
            del sys.modules["unipool"]
            raise
    return importlib.import_module("unipool._mlx_names")


__path__ = _import_unipool().install(__path__)
del _import_unipool
