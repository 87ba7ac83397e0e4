"""`all_sum` of float32 on loopback: unipool's ring, MLX's ring and Open MPI over TCP, in turns.

    python benchmarks/collectives.py [RANKS ...]

It prints milliseconds: the median of a job's calls, each with the wait for its result, and of the jobs the
best. Open MPI is called directly, on buffers that it reuses. A peer that is not installed is left out.
"""

import ctypes
import importlib.util
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

CALLS = {4 << 10: 1000, 1 << 20: 100, 64 << 20: 12}
JOBS = 3
# By Debian's name for it if possible, since the tests' MPICH may come first on the path.
MPIRUN = shutil.which("mpirun.openmpi") or "mpirun"
Prepare = Callable[[int], Callable[[], object]]


def array_library(name: str) -> tuple[int, Prepare]:
    mx = importlib.import_module(f"{name}.core")
    mx.set_default_device(mx.cpu)
    world = mx.distributed.init(strict=True, backend="ring")

    def prepare(size: int) -> Callable[[], object]:
        x = mx.contiguous(mx.arange(size // 4) % 7).astype(mx.float32)
        assert mx.array_equal(mx.distributed.all_sum(x), x * world.size())
        return lambda: mx.eval(mx.distributed.all_sum(x))

    return world.rank(), prepare


def open_mpi() -> tuple[int, Prepare]:
    import atexit

    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    constants = [
        ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))
        for name in ("float", "op_sum", "comm_world")
    ]
    mpi.MPI_Init(None, None)
    atexit.register(mpi.MPI_Finalize)

    def prepare(size: int) -> Callable[[], object]:
        x, total = (ctypes.create_string_buffer(b"\0\0\x80\x3f" * (size // 4), size) for _ in range(2))
        return lambda: mpi.MPI_Allreduce(x, total, size // 4, *constants)

    return int(os.environ["OMPI_COMM_WORLD_RANK"]), prepare


def measure(contender: str) -> None:
    """One rank's part."""
    rank, prepare = open_mpi() if contender == "openmpi" else array_library(contender)
    medians = []
    for size, calls in CALLS.items():
        call, times = prepare(size), []
        for _ in range(calls + 2):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(1e3 * statistics.median(times[2:]))
    if rank == 0:
        print(json.dumps(medians))


def run_job(contender: str, ranks: int) -> list[float]:
    command = [sys.executable, __file__, "--rank-of", contender]
    if contender == "openmpi":
        options = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl tcp,self"
        options += " --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
        return json.loads(
            subprocess.check_output([MPIRUN, "-n", str(ranks), *options.split(), *command], timeout=300)
        )
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(ranks)]
    hosts = [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in listeners]
    for listener in listeners:
        listener.close()
    with tempfile.NamedTemporaryFile("w", suffix=".json") as hostfile:
        json.dump(hosts, hostfile)
        hostfile.flush()
        env = {**os.environ, "MLX_HOSTFILE": hostfile.name, "UNIPOOL_GPU": "none"}
        job = [
            subprocess.Popen(command, env={**env, "MLX_RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank in range(ranks)
        ]
        try:
            return json.loads([process.communicate(timeout=300)[0] for process in job][0])
        finally:
            for process in job:
                process.kill()


def has_open_mpi() -> bool:
    try:
        return b"open-mpi" in subprocess.check_output([MPIRUN, "--version"])
    except OSError:
        return False


def main(counts: list[int]) -> None:
    contenders = ["unipool"] + ["mlx"] * bool(importlib.util.find_spec("mlx")) + ["openmpi"] * has_open_mpi()
    print(f"{'ranks':>5} {'KiB':>6}", *(f"{name:>9}" for name in contenders))
    for ranks in counts:
        rounds = [[run_job(name, ranks) for name in contenders] for _ in range(JOBS)]
        for row, size in enumerate(CALLS):
            best = [min(job[row] for job in jobs) for jobs in zip(*rounds)]
            print(f"{ranks:5} {size >> 10:6}", *(f"{value:9.3f}" for value in best), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank-of"]:
        measure(sys.argv[2])
    else:
        main([int(count) for count in sys.argv[1:]] or [2, 4])
