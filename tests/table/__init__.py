"""The table of operations: expressions that are run over dtypes, on every back end and on real MLX."""

from table import arithmetic, indexing, reductions, shapes

ROWS = [row for module in (arithmetic, reductions, shapes, indexing) for row in module.ROWS]
INVALID = [line for module in (arithmetic, reductions, shapes, indexing) for line in module.INVALID]
