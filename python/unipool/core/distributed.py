"""Groups of processes. There is no transport between processes, so every program is a group of one."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

from unipool._unipool import Dtype, array

_BACKENDS = ("any", "mpi", "nccl", "ring", "jaccl")
# What launchers tell each process of a larger group.
_SIZE_VARIABLES = ("MLX_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_PEER_VARIABLES = ("MLX_HOSTFILE", "MLX_JACCL_COORDINATOR")


class Group:
    """The processes that take part in a collective operation."""

    def rank(self) -> int:
        """This process's number in the group."""
        return 0

    def size(self) -> int:
        """The number of processes in the group."""
        return 1

    def split(self, color: int, key: int = -1) -> "Group":
        """The group of the processes that pass the same `color`."""
        return Group()


def is_available(backend: str = "any") -> bool:
    """Whether `backend` can connect processes."""
    if backend not in _BACKENDS:
        raise ValueError(f"[distributed] The backend is one of {_BACKENDS}, not {backend!r}.")
    return False


def init(strict: bool = False, backend: str = "any", *, all_gather_factory: Any = None) -> Group:
    """The group of all processes. It raises if `strict`, or if a launcher has started several."""
    launched = [name for name in _SIZE_VARIABLES if os.environ.get(name, "1") != "1"]
    launched += [name for name in _PEER_VARIABLES if os.environ.get(name)]
    if not is_available(backend) and (strict or launched):
        asked = f"{launched[0]} is set" if launched else "strict=True"
        raise RuntimeError(f"[distributed] {asked}, but unipool has no backend that connects processes.")
    return Group()


def all_sum(x: array, *, group: Group | None = None, stream: Any = None) -> array:
    """The sum of every process's `x`."""
    if group is None:
        init()
    return array(x)


def all_max(x: array, *, group: Group | None = None, stream: Any = None) -> array:
    """The elementwise maximum of every process's `x`."""
    return all_sum(x, group=group)


def all_min(x: array, *, group: Group | None = None, stream: Any = None) -> array:
    """The elementwise minimum of every process's `x`."""
    return all_sum(x, group=group)


def all_gather(x: array, *, group: Group | None = None, stream: Any = None) -> array:
    """Every process's `x`, joined along the first axis."""
    return all_sum(x, group=group)


def sum_scatter(x: array, *, group: Group | None = None, stream: Any = None) -> array:
    """This process's share, along the first axis, of the sum of every process's `x`."""
    return all_sum(x, group=group)


def _no_peer(op: str, rank: int) -> NoReturn:
    raise ValueError(f"[{op}] A group of one has no other process, so none of rank {rank}.")


def send(x: array, dst: int, *, group: Group | None = None, stream: Any = None) -> array:
    """Sends `x` to the process of rank `dst`."""
    _no_peer("send", dst)


def recv(
    shape: Sequence[int], dtype: Dtype, src: int, *, group: Group | None = None, stream: Any = None
) -> array:
    """What the process of rank `src` sends."""
    _no_peer("recv", src)


def recv_like(x: array, src: int, *, group: Group | None = None, stream: Any = None) -> array:
    """`recv` with the shape and dtype of `x`."""
    _no_peer("recv_like", src)
