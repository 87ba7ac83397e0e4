# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import Dtype, _Stream, array

class Group:
    'The processes that take part in a collective operation.'
    def __copy__(self) -> array: ...
    def __deepcopy__(self, _memo: Any) -> Group: ...
    def __init__(self) -> None: 'The processes that take part in a collective operation.'
    def rank(self) -> int: "This process's number in the group."
    def size(self) -> int: 'The number of processes in the group.'
    def split(self, color: int, key: int = -1) -> Group: 'The group of the processes that pass the same `color`, ordered by `key`; a negative one stands for the rank in this group. All members must call it.'
def all_gather(x: Any, *, group: Group | None = None, stream: _Stream | None = None) -> array: "Every process's `x`, joined along the first axis."
def all_max(x: Any, *, group: Group | None = None, stream: _Stream | None = None) -> array: "The elementwise maximum of every process's `x`."
def all_min(x: Any, *, group: Group | None = None, stream: _Stream | None = None) -> array: "The elementwise minimum of every process's `x`."
def all_sum(x: Any, *, group: Group | None = None, stream: _Stream | None = None) -> array: "The sum of every process's `x`."
def init(strict: bool = False, backend: str = 'any', *, all_gather_factory: Any = None) -> Group: 'The group of all processes, which the first call connects: through "ring", "mpi", "nccl" or "jaccl", or with "any" through the one that the launcher has prepared. A program that was started alone is a group of one, unless `strict` makes that an error. For "jaccl", `all_gather_factory(rank, size)` may supply `f(src, n_bytes)`, which gathers the bytes that set up the links.'
def is_available(backend: str = 'any') -> bool: 'Whether the library of `backend` can be loaded. `init(strict=True)` tells whether there is a job to join.'
def recv(shape: int | Sequence[int], dtype: Dtype, src: int, *, group: Group | None = None, stream: _Stream | None = None) -> array: 'What the process of rank `src` sends.'
def recv_like(x: Any, src: int, *, group: Group | None = None, stream: _Stream | None = None) -> array: '`recv` with the shape and dtype of `x`.'
def send(x: Any, dst: int, *, group: Group | None = None, stream: _Stream | None = None) -> array: '`x` itself, whose evaluation sends it to the process of rank `dst`.'
def sum_scatter(x: Any, *, group: Group | None = None, stream: _Stream | None = None) -> array: "This process's share, along the first axis, of the sum of every process's `x`."
