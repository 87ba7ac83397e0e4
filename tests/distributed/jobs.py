"""Starts jobs of several ranks, all on loopback, and checks what the programs in `ranks/` print."""

import functools
import inspect
import json
import os
import re
import socket
import subprocess
import sys

from support import TESTS, missing

LAUNCH = [sys.executable, "-m", "unipool._command", "launch"]
COLLECTIVES, FAULTS, LAYERS = (
    os.path.join(TESTS, "distributed", "ranks", f"{name}.py") for name in ("collectives", "faults", "layers")
)
TIMEOUT = "UNIPOOL_DISTRIBUTED_TIMEOUT"
# What the others must say about rank 1, for each thing that it does wrong.
COMPLAINTS = {
    "dies": "Lost rank 1",
    "is killed": "Lost rank 1",
    "exits": "Lost rank 1",
    "stalls": r"Timed out: .* for rank 1 in all_sum",
    "never arrives": r"Timed out: .* for rank 1 to",
    "dtype": "disagree on the dtype.*rank 1 runs all_sum of 12 bfloat16",
    "size": "disagree on the size.*rank 1 runs all_sum of 1000000 float16",
    "empty": "disagree on the size.*rank 1 runs all_sum of 0 float16",
    "operation": "disagree on the operation.*rank 1 runs all_max",
    "bad input": "On rank 1: the operands of all_sum failed.*out of range",
}


def environment(**changes):
    return {**os.environ, "UNIPOOL_GPU": "none", "UNIPOOL_THREADS": "1", TIMEOUT: "100", **changes}


def launch(*arguments, status=0, input="", command=LAUNCH, cwd=None, seconds=200, **env):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        env=environment(**env),
        input=input,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=seconds,
    )
    allowed = status if isinstance(status, range) else [status]
    assert done.returncode in allowed, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def ring_hostfile(path, ports):
    path.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    return path


def start_rank(hostfile, rank, *arguments, **env):
    """Starts one rank of a ring by hand. A single argument is code, with `mx` and `d` defined."""
    if len(arguments) == 1:
        arguments = ["-c", "import unipool.core as mx; d = mx.distributed\n" + inspect.cleandoc(arguments[0])]
    env = environment(MLX_HOSTFILE=str(hostfile), MLX_RANK=str(rank), **env)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-u", *arguments], env=env, stderr=subprocess.STDOUT, text=True, **pipes
    )


def finish(*processes):
    try:
        return [process.communicate(timeout=100)[0].strip() for process in processes]
    finally:
        for process in processes:
            process.kill()


@functools.cache
def mpi_environment(kind):
    """The variables under which `mpirun` is Open MPI's or MPICH's, and keeps to this machine."""
    for folder in os.get_exec_path():
        mpirun = os.path.join(folder, "mpirun")
        version = (
            os.path.exists(mpirun)
            and subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
        )
        if version and {"Open MPI": "Open MPI", "MPICH": "HYDRA"}[kind] in version:
            return {
                "PATH": folder + os.pathsep + os.environ["PATH"],
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
                "OMPI_MCA_btl": "self,vader",
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_oob_tcp_if_include": "lo",
                "OMPI_MCA_mpi_yield_when_idle": "1",
                "HYDRA_IFACE": "lo",
                "UCX_TLS": "self,sm",
            }
    missing(f"the mpirun of {kind}")


def assert_all_passed(output, size):
    assert sorted(re.findall(r"passed (\d+)", output)) == [str(rank) for rank in range(size)], output


def assert_rank_1_is_blamed(output, size, fault):
    outcomes = dict(re.findall(r"^rank (\d+): (.*)", output, re.MULTILINE))
    for rank in {*range(size)} - {1}:
        assert re.match(f"raised .*{COMPLAINTS[fault]}", outcomes.get(str(rank), "")), output
    assert outcomes.get("1", "raised").startswith("raised"), output
