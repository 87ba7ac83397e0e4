"""A job whose rank 1 misbehaves in the way named. The others print "rank N: " and what they get."""

import os
import signal
import sys
import time

import unipool.core as mx

backend, fault = sys.argv[1:]
d = mx.distributed
rank = int(
    next(os.environ[name] for name in ("MLX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK") if name in os.environ)
)
is_culprit = rank == 1


def operation():
    if is_culprit and fault == "never arrives":
        sys.exit()
    world = d.init(strict=True, backend=backend)
    x = mx.ones(12, mx.float16)
    assert d.all_sum(x).sum().item() == 12 * world.size()
    if not is_culprit:
        return d.all_sum(x)
    match fault:
        case "dies":
            # With a status of zero, so that the launcher leaves the others to find out.
            os._exit(0)
        case "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exits":
            sys.exit()
        case "stalls":
            time.sleep(2 * float(os.environ["UNIPOOL_DISTRIBUTED_TIMEOUT"]))
            sys.exit()
        case "dtype":
            return d.all_sum(x.astype(mx.bfloat16))
        case "size":
            return d.all_sum(mx.ones(1_000_000, mx.float16))
        case "empty":
            return d.all_sum(x[:0])
        case "operation":
            return d.all_max(x)
        case "bad input":
            return d.all_sum(x[mx.arange(12) + 1])


try:
    outcome = f"returned {operation().tolist()}"
except (RuntimeError, IndexError) as error:
    outcome = f"raised {error}"
    try:
        outcome = f"went on {d.all_sum(mx.ones(12, mx.float16)).tolist()}"
    except RuntimeError:
        assert mx.ones(3).sum().item() == 3
os.write(1, f"rank {rank}: {outcome}\n".encode())
