"""Ctrl-C ends every long call, and reaches the program exactly once."""

import pytest

from support import python

# The signal comes after so much CPU time, which a busy machine does not stretch.
PRELUDE = """
        import contextlib, io, os, signal, numpy as np
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        @contextlib.contextmanager
        def interrupted():
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
                yield
                raise AssertionError("it was swallowed")
            except KeyboardInterrupt:
                pass
"""
READS = [
    "np.array(y)",
    "np.asarray([y, y])",
    "np.float32(y)",
    "np.ones(3) + y",
    "np.sum([y])",
    "np.arange(3)[y]",
    "np.zeros(y)",
    "np.from_dlpack(y)",
    "np.array(half)",
    "memoryview(y)",
    "bytes(y)",
    "[1, 2][y]",
    "mx.ones(3)[:y]",
    "mx.ones(y)",
]


def test_an_interrupted_read_raises_once():
    code = f"""{PRELUDE}
        with mx.stream(mx.new_stream(mx.cpu)):
            y = mx.sin(mx.arange(2**22)[:, None] / mx.arange(1.0, 2**22)).sum().astype(mx.int32)
            half = y.astype(mx.bfloat16)
        for read in {READS}:
            with interrupted():
                eval(read)
            assert np.array(mx.array([1, 2])).tolist() == [1, 2]
        os._exit(0)
    """
    python(code, UNIPOOL_GPU="none")


@pytest.mark.parametrize(
    "long",
    [
        "mx.conv2d(*[ones(1, 500, 500, 1)] * 2, padding=250)",
        "mx.conv_transpose1d(*[ones(1, 2**17, 1)] * 2)",
        "mx.fast.scaled_dot_product_attention(*[ones(1, 1, 2**16, 4)] * 3, scale=1.0)",
        "mx.gather_mm(ones(1, 1, 2**18), ones(1, 2**18, 1), *[ones(2**18).astype(mx.uint32) * 0] * 2)",
        "mx.linalg.eigvals(mx.random.normal((512, 512)))",
    ],
)
def test_a_long_routine_on_small_operands_leaves_the_caller_free(long):
    code = f"""{PRELUDE}
        ones = lambda *shape: mx.array(np.ones(shape, np.float32))
        result = {long}
        with interrupted():
            mx.eval(result)
        with interrupted():
            mx.synchronize()
        os._exit(0)
    """
    python(code, UNIPOOL_GPU="none")


def test_an_interrupted_save_stops_and_leaves_the_old_file(tmp_path):
    code = f"""{PRELUDE}
        path, x = {str(tmp_path / "x.npz")!r}, mx.random.normal((2**24,))
        mx.savez(path, x=x[:3])
        mx.eval(x)
        for arrays in ([x], x.split(512)):
            with interrupted():
                mx.savez_compressed(path, *arrays)
        with interrupted():
            mx.savez_compressed(file := io.BytesIO(), x)
        print(mx.load(path)["x"].shape, os.listdir(os.path.dirname(path)), file.tell() < x.nbytes / 2)
    """
    assert python(code, UNIPOOL_GPU="none") == "(3,) ['x.npz'] True"
