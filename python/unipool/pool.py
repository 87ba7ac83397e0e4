"""The memory pool: its counters, and its storage modes "shared", "managed" and "private"."""

from unipool._unipool import _pool

stats = _pool.stats
reset_stats = _pool.reset_stats
default_storage_mode = _pool.default_storage_mode
set_default_storage_mode = _pool.set_default_storage_mode
storage_mode = _pool.storage_mode
with_storage_mode = _pool.with_storage_mode
