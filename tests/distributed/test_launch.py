"""`unipool launch`: here, through mpirun, and over ssh to a server on loopback that the tests start."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from jobs import COLLECTIVES, LAUNCH, assert_all_passed, environment, free_ports, launch, mpi_environment
from support import missing
from unipool._distributed_utils.common import Host, Hostfile

AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "$HOME",
    "`id`",
    "$(id)",
    "a;b",
    "*",
    "\\",
    "",
    "\n",
    "é",
    ":",
    "-n",
    "--",
]


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The options that send two ranks through a server which admits only this test's key."""
    sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    if not (sshd and shutil.which("ssh")):
        missing("sshd and ssh")
    folder, (port,) = tmp_path_factory.mktemp("ssh"), free_ports(1)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    passed = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "UNIPOOL_GPU": "none"}
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nAuthenticationMethods publickey\nDisableForwarding yes\n"
        f"SetEnv {' '.join(f'{name}={json.dumps(value)}' for name, value in passed.items())}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"Host *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nUserKnownHostsFile {folder}/known\n"
    )
    (folder / "hosts.json").write_text(
        json.dumps([{"ssh": name, "ips": ["127.0.0.1"]} for name in ("one", "two")])
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen([sshd, "-D", "-e", "-f", folder / "server"], stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: is_listening(port))
            yield lambda: [
                "--hostfile",
                folder / "hosts.json",
                f"--ssh-arg=-F{folder}/client",
                "-p",
                two_free_ports(),
            ]
        finally:
            server.terminate()


@pytest.fixture(
    params=["here", "ssh", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("Open MPI", "MPICH"))]
)
def two_ranks(request, monkeypatch):
    if request.param == "ssh":
        return request.getfixturevalue("ssh")()
    if request.param == "here":
        return ["-n", 2]
    for name, value in mpi_environment(request.param).items():
        monkeypatch.setenv(name, value)
    return ["-n", 2, "--backend", "mpi"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def two_free_ports():
    while True:
        (port,) = free_ports(1)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()
    return state != "" and not state.startswith("Z")


def script(folder, code):
    (folder / "my script.py").write_text(f"import json, os, signal, subprocess, sys, time\n{code}")
    return folder / "my script.py"


def test_arguments_variables_and_folder_arrive_as_typed(two_ranks, tmp_path):
    (tmp_path / "it's $here").mkdir()
    program = script(
        tmp_path, "print(json.dumps([sys.argv[1:], os.environ['A'], os.environ['B'], os.getcwd()]))"
    )
    options = ["--env", "A=" + " ".join(AWKWARD), "--env", "B", "--cwd", tmp_path / "it's $here"]
    done = launch(*two_ranks, *options, program.name, *AWKWARD, cwd=tmp_path, B="x=y")
    want = [AWKWARD, " ".join(AWKWARD), "x=y", str(tmp_path / "it's $here")]
    assert [json.loads(line) for line in done.stdout.splitlines()] == [want] * 2


def test_every_rank_imports_unipool_as_mlx(two_ranks):
    code = "import mlx.core as mx, unipool; print(mx is unipool.core, mx.distributed.all_sum(1).item())"
    assert launch(*two_ranks, sys.executable, "-c", code).stdout == "True 2\n" * 2


def test_the_suite_passes_over_ssh(ssh):
    assert_all_passed(launch(*ssh(), "--env", "LARGE=1000", COLLECTIVES, "ring", 2).stdout, 2)


def test_the_secret_is_shared_new_and_on_no_command_line(two_ranks, tmp_path):
    code = """
import unipool.core as mx
mx.distributed.init()
secret = os.environ["UNIPOOL_JOB_SECRET"]
print(secret, secret in subprocess.check_output(["ps", "axww", "-o", "args"], text=True, errors="replace"))
"""
    first, second = (launch(*two_ranks, "--verbose", script(tmp_path, code)) for _ in range(2))
    (line,) = set(first.stdout.splitlines())
    secret, is_shown = line.split()
    assert len(secret) == 64 and is_shown == "False" and secret not in first.stderr + second.stdout


# Each rank starts a child, and under Linux one in a session of its own, and prints all their numbers.
FAMILY = """
import unipool.core as mx
rank = mx.distributed.init().rank()
sleeper = [sys.executable, "-c", "import time; time.sleep(120)"]
family = [subprocess.Popen(sleeper, start_new_session=apart) for apart in (False, sys.platform == "linux")]
print(os.getpid(), *[child.pid for child in family], flush=True)
mx.eval(mx.distributed.all_sum(1))
"""


@pytest.mark.parametrize(
    "ending, status", [("sys.exit(7)", 7), ("os.kill(os.getpid(), signal.SIGKILL)", 137)]
)
def test_a_failure_stops_all_and_gives_its_status(two_ranks, ending, status, tmp_path, request):
    program = script(tmp_path, f"{FAMILY}if rank == 1:\n    {ending}\ntime.sleep(120)")
    # For a rank that a signal has killed, MPICH's mpirun has no settled status.
    is_unsettled = status > 128 and "MPICH" in request.node.name
    done = launch(*two_ranks, program, status=range(1, 256) if is_unsettled else status, seconds=60)
    pids = [pid for line in done.stdout.splitlines() if line[:1].isdigit() for pid in line.split()]
    assert len(pids) == 6 and not any(map(is_alive, pids))
    assert f"ended with status {status}" in done.stderr and ("mpi" in two_ranks or "rank 1" in done.stderr)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_the_end_of_the_launcher_leaves_no_process(two_ranks, stop, tmp_path):
    program = script(tmp_path, f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\n{FAMILY}time.sleep(120)")
    command = [*LAUNCH, *map(str, two_ranks), program]
    with subprocess.Popen(
        command, env=environment(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as launcher:
        pids = [pid for _ in range(2) for pid in launcher.stdout.readline().split()]
        assert len(pids) == 6 and all(map(is_alive, pids))
        launcher.send_signal(stop)
        status = launcher.wait(60)
    if stop == signal.SIGINT:
        assert status == 130 and not any(map(is_alive, pids))
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("two_ranks", ["here", "ssh"], indirect=True)
def test_input_reaches_every_rank_and_output_comes_back(two_ranks, tmp_path):
    assert launch(*two_ranks, "sh", "-c", "cat; echo gone >&2", input="a\nb\n").stderr == "gone\n" * 2
    # Rank 1 never reads, which must not hold up rank 0.
    program = script(tmp_path, "import mlx.core as mx\nd = mx.distributed\n")
    program.write_text(
        program.read_text() + "print(d.all_sum(0 if d.init().rank() else len(sys.stdin.read())).item())"
    )
    assert launch(*two_ranks, program, input="x" * 3_000_000).stdout == "3000000\n" * 2


def test_lines_of_different_ranks_do_not_mix(tmp_path):
    program = script(tmp_path, "for _ in range(2000): print(*os.environ['MLX_RANK'] * 20)")
    lines = launch("-n", 3, program).stdout.splitlines()
    # The start of a line is shown if its rank is held up before the end.
    assert sum(len(set(line.split())) == 1 for line in lines) > 5900


def test_ranks_get_the_variables_of_mlx(tmp_path):
    code = """
names = sorted(name for name in os.environ if name.startswith(("MLX_", "NCCL_H", "NCCL_P", "CUDA_V")))
read = lambda value: json.load(open(value)) if value.endswith(".json") else value
shown = {name: read(os.environ[name]) for name in names}
shown.pop("MLX_ENABLE_TF32", None)
if shown.pop("MLX_RANK") == "1": print(json.dumps(shown))
"""
    seen = lambda *options, **env: json.loads(launch(*options, script(tmp_path, code), **env).stdout)
    ring = seen("-n", 2, "-p", 5000, "--connections-per-ip", 2, MLX_WORLD_SIZE="9", CUDA_VISIBLE_DEVICES="0")
    assert ring == {
        "MLX_HOSTFILE": [["127.0.0.1:5000", "127.0.0.1:5001"], ["127.0.0.1:5002", "127.0.0.1:5003"]],
        "CUDA_VISIBLE_DEVICES": "0",
    }
    nccl = seen("-n", 2, "--backend", "nccl", "--nccl-port", 6000, CUDA_VISIBLE_DEVICES="4,6")
    assert nccl == {
        "MLX_WORLD_SIZE": "2",
        "NCCL_HOST_IP": "127.0.0.1",
        "NCCL_PORT": "6000",
        "CUDA_VISIBLE_DEVICES": "6",
    }
    hosts = [Host(0, "localhost", [], [None, "a"]), Host(1, "localhost", [], ["b", None])]
    (tmp_path / "hosts.json").write_text(json.dumps(Hostfile(hosts, "jaccl-ring", ["MLX_X=1"]).to_json()))
    assert Hostfile.from_file(tmp_path / "hosts.json") == Hostfile(hosts, "jaccl-ring", ["MLX_X=1"])
    assert seen("--hostfile", tmp_path / "hosts.json", "-p", 7000, CUDA_VISIBLE_DEVICES="0") == {
        "MLX_IBV_DEVICES": [[None, "a"], ["b", None]],
        "MLX_JACCL_COORDINATOR": "127.0.0.1:7000",
        "MLX_JACCL_RING": "1",
        "MLX_X": "1",
        "CUDA_VISIBLE_DEVICES": "0",
    }


def test_the_launcher_answers_to_the_module_of_mlx():
    command = [sys.executable, "-m", "unipool", "-m", "mlx._distributed_utils.launch"]
    code = "import mlx.core as mx; print(mx.distributed.init(strict=True).size())"
    assert launch("--repeat-hosts", 2, "--", "-c", code, command=command).stdout == "2\n2\n"
    assert launch("--", "-c", code, command=command).stdout == "1\n"
    assert launch("--print-python", command=command).stdout.strip() == sys.executable


def test_a_program_that_is_not_there():
    assert "no-such-program" in launch("-n", 2, "no-such-program", status=127).stderr


LOCAL = {"ssh": "localhost"}


@pytest.mark.parametrize(
    "contents, complaint",
    [
        ("", "not JSON"),
        ('[{"ssh": "localhost"},\n]', "line 2"),
        ([], "no hosts"),
        ([["127.0.0.1:5000"]], 'host 0: ["127.0.0.1:5000"] is not like'),
        ([LOCAL, {"ips": []}], 'host 1: {"ips":[]} has no "ssh"'),
        ([LOCAL, {**LOCAL, "ips": ["127.0.0"]}], 'host 1 (localhost): "127.0.0" in "ips"'),
        ([LOCAL, {"ssh": "-V"}], 'host 1 (-V): "-V" is not the name of a host'),
        ([LOCAL, {"ssh": "nameless.invalid"}], "host 1 (nameless.invalid) needs an IP address"),
        (
            [LOCAL, {"ssh": "far.invalid", "ips": ["192.0.2.1"]}],
            "host 0 (localhost) would listen on loopback",
        ),
        ({"hosts": [LOCAL], "backend": "gloo"}, '"backend" is "gloo"'),
        ({"hosts": [LOCAL], "envs": [{"A": 1}]}, '{"A":1} in "envs"'),
        ({"hosts": [LOCAL, LOCAL], "backend": "jaccl"}, "devices of rank 0 must be a list of 2"),
        (
            {"hosts": [{**LOCAL, "rdma": [None, "a"]}, {**LOCAL, "rdma": [None, None]}], "backend": "jaccl"},
            "the link from rank 1 to rank 0 is missing",
        ),
    ],
)
def test_a_bad_hostfile_is_refused_before_anything_starts(contents, complaint, tmp_path):
    (tmp_path / "hosts.json").write_text(contents if isinstance(contents, str) else json.dumps(contents))
    done = launch("--hostfile", tmp_path / "hosts.json", "echo", "started", status=2)
    assert "hosts.json: " in done.stderr and complaint in done.stderr and not done.stdout


def test_input_that_a_rank_reads_late_is_kept_out_of_memory(tmp_path):
    (tmp_path / "rank.py").write_text("""if True:
        import os, sys, time
        while os.environ["MLX_RANK"] == "1" and not os.path.exists("read"):
            time.sleep(0.02)
        print(sum(map(len, iter(lambda: sys.stdin.buffer.read(1 << 20), b""))))
        open("read", "w")
    """)
    measure = """if True:
        import resource, subprocess, sys
        subprocess.run(["sh", "-c", 'head -c 200000000 /dev/zero | "$@"', "sh", *sys.argv[1:]], check=True)
        unit = 1 if sys.platform == "darwin" else 1024
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
    """
    done = launch("-n", 2, "rank.py", command=[sys.executable, "-c", measure, *LAUNCH], cwd=tmp_path)
    first, second, peak = map(int, done.stdout.split())
    assert first == second == 200_000_000 and peak < 100_000_000
