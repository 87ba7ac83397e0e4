"""Collectives on every back end that needs no special machine, and what happens when ranks misbehave."""

import contextlib
import copy
import json
import os
import pathlib
import pickle
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

import unipool.core as mx
from jobs import (
    COLLECTIVES,
    COMPLAINTS,
    FAULTS,
    LAYERS,
    TIMEOUT,
    assert_all_passed,
    assert_rank_1_is_blamed,
    environment,
    finish,
    free_ports,
    launch,
    mpi_environment,
    ring_hostfile,
    start_rank,
)
from support import python, same

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
MPIS = [slow("Open MPI"), slow("MPICH")]


def patience(fault):
    """A short time limit only where it is to run out, so that a busy machine fails no other test."""
    return {TIMEOUT: "3"} if fault in ("stalls", "never arrives") else {}


@pytest.fixture
def hosts(tmp_path):
    return ring_hostfile(tmp_path / "hosts.json", free_ports(2))


# One process


def test_a_program_that_is_started_alone_is_a_group_of_one():
    d, x = mx.distributed, mx.arange(4.0)
    world = d.init()
    for group in (
        world,
        world.split(3, 1),
        d.Group(),
        copy.deepcopy(world),
        pickle.loads(pickle.dumps(world)),
    ):
        assert (group.rank(), group.size()) == (0, 1)
    for op in (d.all_sum, d.all_max, d.all_min, d.all_gather, d.sum_scatter):
        same(op(x), x)
        same(op(x=3, group=world, stream=mx.cpu), 3)
        same(mx.grad(lambda x, op=op: op(x).sum())(x), [1] * 4)
    for refused in (lambda: d.send(x, 0), lambda: d.recv((1,), mx.int8, 1), lambda: d.recv_like(x, 1)):
        with pytest.raises(ValueError, match="(?i)rank"):
            refused()
    with pytest.raises(RuntimeError, match="strict"):
        d.init(strict=True)
    with pytest.raises(ValueError, match="gloo"):
        d.init(backend="gloo")
    assert d.is_available() and d.is_available("ring")
    assert python("print(mx.distributed.init().size())", PMI_SIZE="1", MLX_MPI_LIBNAME="/no/libmpi.so") == "1"


@pytest.mark.parametrize(
    "variables, complaint",
    [
        ({"MLX_HOSTFILE": "/no/such/file"}, "/no/such/file: No such file"),
        ({"MLX_HOSTFILE": '[["127.0.0.1:1"], ["127.0.0.1"]]'}, 'rank 1, "127.0.0.1" is not ip:port'),
        ({"MLX_HOSTFILE": '[["127.0.0.1:1"], ["127.0.0.1:1"]]'}, "rank 1, 127.0.0.1:1 is listed twice"),
        ({"MLX_HOSTFILE": '[["127.0.0.1:1"], []]'}, "rank 1, [] is not a list"),
        ({"MLX_HOSTFILE": '[["127.0.0.1:1"]]', "MLX_RANK": "1"}, "MLX_RANK=1: the job has only 1"),
        ({"MLX_HOSTFILE": '[["127.0.0.1:1"], ["127.0.0.1:2"]]', TIMEOUT: "soon"}, "number of seconds"),
        ({"MLX_WORLD_SIZE": "2"}, "NCCL also needs NCCL_HOST_IP"),
        ({"PMI_SIZE": "2", "MLX_MPI_LIBNAME": "/no/libmpi.so"}, "/no/libmpi.so"),
        (
            {
                "MLX_JACCL_COORDINATOR": "127.0.0.1:1",
                "MLX_IBV_DEVICES": '[[null,"a","b"],["a",null,null],["a","b",null]]',
            },
            "the link from rank 1 to rank 2 is missing",
        ),
    ],
)
def test_a_rank_with_bad_settings_never_goes_on_alone(variables, complaint):
    code = """
        try:
            mx.distributed.init()
        except RuntimeError as error:
            print(error)
    """
    assert complaint in python(code, **{"MLX_RANK": "0", **variables})


# The suite


@pytest.mark.parametrize("size", [2, 3, 4, slow(5)])
def test_ring(size):
    assert_all_passed(launch("-n", size, COLLECTIVES, "ring", size).stdout, size)


def test_ring_with_several_links_to_each_neighbour(tmp_path):
    hosts = [{"ssh": "localhost", "ips": ["127.0.0.1"] * count} for count in (1, 2, 0)]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    done = launch("--hostfile", tmp_path / "hosts.json", "--connections-per-ip", 2, COLLECTIVES, "ring", 3)
    assert_all_passed(done.stdout, 3)


@pytest.mark.slow
def test_ring_with_a_gpu_as_the_default_device(gpu):
    done = launch(
        "-n", 2, COLLECTIVES, "ring", 2, UNIPOOL_GPU=os.environ.get("UNIPOOL_GPU", ""), LARGE="300007"
    )
    assert_all_passed(done.stdout, 2)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("kind", MPIS)
def test_mpi(kind, size):
    done = launch("--backend", "mpi", "-n", size, COLLECTIVES, "mpi", size, **mpi_environment(kind))
    assert_all_passed(done.stdout, size)


@pytest.mark.parametrize("threads", [0, 3])
def test_a_lone_process_in_which_another_library_started_mpi(threads):
    report = "print(mx.distributed.init().size(), mx.distributed.all_sum(3).item(), flush=True)"
    code = f"""
        import ctypes, subprocess, sys
        mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
        mpi.MPI_Init_thread(None, None, {threads}, ctypes.byref(ctypes.c_int()))
        {report}
        subprocess.run([sys.executable, "-c", "import unipool.core as mx; {report}"], check=True)
        assert mx.distributed.init(backend="mpi").size() == 1
        assert mpi.MPI_Finalize() == 0
    """
    assert python(code, **mpi_environment("Open MPI")) == "1 3\n1 3"


@pytest.mark.parametrize("kind", MPIS)
def test_plain_mpirun(kind):
    code = "import unipool.core as mx; print(f'passed {mx.distributed.all_sum(1).item() - 2}\\n', end='')"
    env = {**mpi_environment(kind), "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    assert launch("-n", 2, sys.executable, "-c", code, command=["mpirun"], **env).stdout == "passed 0\n" * 2


@pytest.mark.parametrize("size", [2, slow(3)])
def test_sharded_layers_agree_with_whole_ones(size):
    assert_all_passed(launch("-n", size, LAYERS).stdout, size)


def launch_nccl(*arguments, size=2, **env):
    if not (mx.cuda.is_available() and mx.distributed.is_available("nccl")):
        pytest.skip("needs CUDA and NCCL")
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env.update(UNIPOOL_GPU="cuda", CUDA_VISIBLE_DEVICES=gpu, NCCL_IB_DISABLE="1")
    # Ranks can share one GPU if they pass for different machines.
    command = ["sh", "-c", 'NCCL_HOSTID=rank-$MLX_RANK exec "$@"', "sh", sys.executable]
    return launch("--backend", "nccl", "-n", size, *command, *arguments, **env).stdout


@pytest.mark.parametrize("size", [2, slow(3)])
def test_nccl(size, gpu):
    assert_all_passed(launch_nccl(COLLECTIVES, "nccl", size, size=size), size)


def test_sharded_layers_on_nccl(gpu):
    assert_all_passed(launch_nccl(LAYERS), 2)


# Ranks that misbehave


@pytest.mark.parametrize("fault", COMPLAINTS)
@pytest.mark.parametrize("size", [2, slow(5)])
def test_every_rank_of_a_ring_names_the_culprit(size, fault, tmp_path):
    hosts = ring_hostfile(tmp_path / "hosts.json", free_ports(size))
    outputs = finish(
        *[start_rank(hosts, rank, FAULTS, "ring", fault, **patience(fault)) for rank in range(size)]
    )
    assert_rank_1_is_blamed("\n".join(outputs), size, fault)


@pytest.mark.parametrize("fault", ["exits", "stalls", "dtype", "size", "operation", "bad input"])
@pytest.mark.parametrize("kind", MPIS)
def test_every_rank_of_an_mpi_job_names_the_culprit(kind, fault):
    limit = {TIMEOUT: "5"} if fault == "stalls" else {}
    done = launch("--backend", "mpi", "-n", 3, FAULTS, "mpi", fault, **mpi_environment(kind), **limit)
    assert_rank_1_is_blamed(done.stdout, 3, fault)


@pytest.mark.parametrize(
    "fault", ["dies", "stalls", "never arrives", "dtype", "size", "operation", "bad input"]
)
def test_an_nccl_rank_names_the_culprit(fault, gpu):
    limit = {TIMEOUT: "12"} if patience(fault) else {}
    assert_rank_1_is_blamed(launch_nccl(FAULTS, "nccl", fault, **limit), 2, fault)


@pytest.mark.parametrize("seconds", [0.05, 0.2, 0.5])
def test_ranks_that_give_up_on_joining_nccl_exit_cleanly(seconds, gpu):
    code = f"""if True:
        import os, time, unipool.core as mx
        mx.eval(mx.ones(3) + 1)
        os.environ["{TIMEOUT}"] = "{seconds}"
        # Both set out at once, so that the time runs out in NCCL and not before.
        time.sleep(4 - time.time() % 4)
        try:
            mx.distributed.init(strict=True, backend="nccl")
        except RuntimeError as error:
            print(error)
        print("went on")
    """
    assert launch_nccl("-c", code).count("went on") == 2


def test_an_nccl_kernel_whose_peer_dies_is_ended(gpu):
    code = """if True:
        import os, time, unipool.core as mx
        d, x = mx.distributed, mx.ones(1 << 28)
        mx.eval(x, d.all_sum(x[:10]))
        total = d.all_sum(x)
        mx.async_eval(total)
        if d.init().rank() == 1:
            # It runs once the kernel has been queued, long before a gigabyte has passed through a socket.
            while mx.get_active_memory() < 2 * x.nbytes:
                pass
            time.sleep(0.02)
            os._exit(0)
        try:
            print("returned", total.sum().item())
        except RuntimeError as error:
            print(error, mx.ones(3).sum().item())
    """
    output = launch_nccl("-c", code)
    assert "Lost rank 1" in output and output.endswith("3.0\n"), output


def test_ranks_that_pass_different_half_types_get_no_sum(hosts):
    code = """
        x = mx.ones(4, [mx.bfloat16, mx.float16][d.init(strict=True, backend="ring").rank()])
        print(d.all_sum(x))
    """
    for output in finish(start_rank(hosts, 0, code), start_rank(hosts, 1, code)):
        assert "RuntimeError" in output and "disagree on the dtype" in output and "array(" not in output


def test_the_fork_of_a_rank_computes_but_leaves_the_job_alone(hosts):
    code = """
        import os, sys
        x = d.all_sum(mx.ones(2), group=d.init(strict=True, backend="ring"))
        mx.eval(x)
        if os.fork() == 0:
            print("child", (x + 1).tolist(), flush=True)
            sys.exit(d.all_sum(x).tolist())
        os.wait()
        print("parent", d.all_sum(x).tolist())
    """
    for output in finish(start_rank(hosts, 0, code), start_rank(hosts, 1, code)):
        assert "child [3.0, 3.0]" in output and "cannot be part of a job" in output
        assert "parent [4.0, 4.0]" in output


def test_ranks_that_wait_for_each_other_time_out(hosts):
    code = "mx.eval(d.recv((1,), mx.int8, 1 - d.init().rank()))"
    for output in finish(*[start_rank(hosts, rank, code, **{TIMEOUT: "3"}) for rank in (0, 1)]):
        assert "which waited too" in output


@pytest.mark.parametrize("waiting_in", ["d.init()", "mx.eval(d.all_sum(1))"])
def test_an_interrupt_ends_a_wait_and_then_the_process(waiting_in, hosts):
    code = f"""
        import signal, threading, _thread
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {"d.init()" * (waiting_in != "d.init()")}
        threading.Timer(0.3, _thread.interrupt_main).start()
        {waiting_in}
    """
    idle = start_rank(
        hosts, 1, "input()" if waiting_in == "d.init()" else "d.init(); input()", **{TIMEOUT: "0"}
    )
    waiting = start_rank(hosts, 0, code, **{TIMEOUT: "0"})
    assert finish(waiting)[0].endswith("KeyboardInterrupt") and waiting.returncode == -signal.SIGINT
    finish(idle)


# Overlap, memory and strangers


def test_work_goes_on_while_a_collective_waits(hosts):
    code = """
        d.init()
        total = d.all_sum(mx.ones(3), stream=mx.new_stream(mx.cpu))
        mx.async_eval(total)
        print((mx.ones((64, 64)) @ mx.ones((64, 64))).sum().item())
        print(total.tolist())
    """
    early, late = (
        start_rank(hosts, 0, code),
        start_rank(hosts, 1, "d.init(); input(); mx.eval(d.all_sum(mx.ones(3)))"),
    )
    assert early.stdout.readline() == "262144.0\n"
    late.stdin.write("\n")
    assert finish(late, early) == ["", "[2.0, 2.0, 2.0]"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 6])
def test_extra_memory_does_not_grow_with_the_ranks(size):
    code = """if True:
        import resource, sys, unipool.core as mx
        d, x = mx.distributed, mx.ones(12 << 20)
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 * (sys.platform != "darwin")
        mx.eval(x, d.all_sum(1))
        before, results = peak(), [d.all_sum(x), d.sum_scatter(x)]
        mx.eval(results)
        print(peak() - before - sum(result.nbytes for result in results))
    """
    extras = [int(line) for line in launch("-n", size, "--", "-c", code).stdout.split()]
    assert len(extras) == size and max(extras) < 10 << 20


def connect(port):
    for _ in range(2000):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), timeout=30)
        time.sleep(0.02)
    raise TimeoutError


def test_strangers_and_ranks_of_other_jobs_are_turned_away(tmp_path):
    ports = free_ports(2)
    hosts, code = (
        ring_hostfile(tmp_path / "hosts.json", ports),
        "print(d.all_sum(d.init().rank() + 1).item())",
    )
    ours, generator = {"UNIPOOL_JOB_SECRET": "ours"}, random.Random(0)
    second = start_rank(hosts, 1, code, **ours)
    with contextlib.ExitStack() as open_connections:
        for _ in range(100):
            open_connections.enter_context(connect(ports[1]))
        for length in (0, 1, 59, 60, 61, 5000):
            with connect(ports[1]) as stranger:
                stranger.sendall(generator.randbytes(length))
        for secret in ("theirs", ""):
            assert "turned rank 0 away" in finish(start_rank(hosts, 0, code, UNIPOOL_JOB_SECRET=secret))[0]
        assert finish(start_rank(hosts, 0, code, **ours), second) == ["3", "3"]


def test_jobs_without_secrets_do_not_mix(tmp_path):
    first, shared, other = free_ports(3)
    hosts, code = ring_hostfile(tmp_path / "hosts.json", [first, shared]), "print(d.all_sum(1).item())"
    second = start_rank(hosts, 1, code)
    assert (
        "turned rank 0 away"
        in finish(start_rank(ring_hostfile(tmp_path / "other.json", [other, shared]), 0, code))[0]
    )
    assert finish(start_rank(hosts, 0, code), second) == ["2", "2"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_local_job_listens_on_loopback_alone():
    code = """if True:
        import glob, os, unipool.core as mx
        mx.distributed.init()
        own = {os.readlink(path) for path in glob.glob("/proc/self/fd/*") if os.path.exists(path)}
        rows = [line.split() for table in glob.glob("/proc/net/tcp*") for line in open(table)]
        print([row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own])
    """
    assert launch("-n", 3, "--", "-c", code).stdout == "['0100007F']\n" * 3


def test_a_rust_program_runs_under_the_launcher():
    release = pathlib.Path(__file__).parents[2] / "target/release"
    if not (release / "examples/distributed").exists():
        pytest.skip("needs the examples, which scripts/test builds")
    command = [release / "unipool", "launch", "-n", "3", release / "examples/distributed"]
    output = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=100, check=True
    )
    assert sorted(output.stdout.splitlines()) == [f"rank {rank} of 3: the slope is 3.00" for rank in range(3)]
