"""Stands in for MLX when this folder's parent is on the path, as `python -m unipool` arranges.

MLX is a namespace package, so a regular package of the same name wins wherever MLX is installed.
"""

import pkgutil

from unipool._mlx_names import install

# Other distributions, such as mlx-data, keep their place in the namespace.
__path__ = pkgutil.extend_path(__path__, __name__)
install()
del install, pkgutil
