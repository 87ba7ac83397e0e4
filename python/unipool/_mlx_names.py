"""Makes `mlx.x.y` another name for the module object `unipool.x.y`."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_PACKAGES = ("core", "nn", "optimizers", "utils", "_distributed_utils")


class _Alias(Loader):
    def __init__(self, target: ModuleSpec) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns whatever is in sys.modules afterwards, and leaves its attributes alone.
        sys.modules[module.__name__] = importlib.import_module(self._target.name)
        _present_types_as_mlx()

    def get_code(self, name: str) -> CodeType | None:
        """Serves `python -m mlx.x.y`."""
        get_code = getattr(self._target.loader, "get_code", None)
        return get_code and get_code(self._target.name)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        if root != "mlx" or rest.partition(".")[0] not in _PACKAGES:
            return None
        ours = importlib.util.find_spec(f"unipool.{rest}")
        if ours is None:
            raise ModuleNotFoundError(f"No module named {name!r} in unipool", name=name)
        spec = ModuleSpec(name, _Alias(ours), origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec


def _present_types_as_mlx() -> None:
    """Libraries recognise MLX's arrays by the name of their type, and pickles record that name."""
    core = sys.modules.get("unipool.core")
    if core is not None:
        core.array.__module__ = "mlx.core"


def install(path: list[str]) -> list[str]:
    """Resolves later imports of MLX's modules to unipool's, and returns the package's whole path."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    # Other distributions, such as mlx-data, keep their place in the namespace.
    return pkgutil.extend_path(path, "mlx")
