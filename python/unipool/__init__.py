"""Arrays and machine learning on one pool of memory. `unipool.core` holds the array library."""

from unipool import core, pool
from unipool._inspect import explain, profile
from unipool._unipool import _version as __version__
