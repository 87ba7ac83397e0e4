"""`unipool run`, `link` and `unlink`, and the variables that make unipool act as MLX's programs expect."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import unipool
import unipool.core as mx
from support import missing, python, require

SOURCE = pathlib.Path(unipool.__file__).parent.parent
UNIPOOL = [sys.executable, "-m", "unipool._command"]
# Whose arrays they are, and whether a machine without a GPU seems to have one.
LOOK = "import mlx.core as mx; print(mx.__name__, mx.is_available(mx.gpu))"
VERSION = "import importlib.metadata as m; print(m.version('mlx'))"


def run(*command, status=0, cwd=None, **env):
    env = {**os.environ, "UNIPOOL_GPU": "none", **env}
    done = subprocess.run([*map(str, command)], env=env, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr[-3000:]
    return (done.stderr if status else done.stdout).strip()


class Environment:
    """A virtual environment with nothing in it but, perhaps, unipool."""

    def __init__(self, root, has_unipool=True):
        venv.create(root, symlinks=True)
        self.root, self.interpreter = root, root / "bin" / "python"
        self.packages = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
        if has_unipool:
            (self.packages / "unipool.pth").write_text(f"{SOURCE}\n")

    def python(self, *arguments, **options):
        return run(self.interpreter, *arguments, PYTHONPATH="", **options)

    def unipool(self, *arguments, **options):
        return self.python("-m", "unipool._command", *arguments, **options)

    def pip(self, *arguments, **options):
        return run(
            sys.executable, "-m", "pip", "--python", self.interpreter, *arguments, PYTHONPATH="", **options
        )

    def files(self):
        return {
            path: path.is_file() and path.read_bytes()
            for path in self.root.rglob("*")
            if not path.is_symlink()
        }


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "it's an env")


def test_run_takes_any_command_and_reaches_its_children(tmp_path):
    (tmp_path / "x.py").write_text(f"{LOOK}; import sys; print(sys.argv[1:])")
    tool = tmp_path / "tool"
    tool.write_text(f'#!/bin/sh\ncd /; exec "{sys.executable}" "{tmp_path}/x.py" "$@"')
    tool.chmod(0o755)
    for form in ([sys.executable, "x.py"], ["x.py"], ["-m", "x"], ["--", "./tool"]):
        assert run(*UNIPOOL, "run", *form, "-h", "$a b", cwd=tmp_path) == "unipool.core True\n['-h', '$a b']"
    run(*UNIPOOL, "run", "sh", "-c", "exit 7", status=7, UNIPOOL_CACHE_DIR=str(tool / "cannot be made"))


def test_run_reaches_an_environment_with_neither_library(tmp_path):
    bare = Environment(tmp_path, has_unipool=False)
    command = ["run", bare.interpreter, "-c", f"{LOOK}; {VERSION}"]
    assert Environment(tmp_path / "other").unipool(*command) == f"unipool.core True\n{mx.__version__}"


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [([], 2, "usage"), (["no-such-command"], 127, "no-such-command"), ([sys.executable, "-Ic", ""], 2, "-I")],
)
def test_run_refuses(command, status, cause):
    assert cause in run(*UNIPOOL, "run", *command, status=status)


def test_one_variable_sets_the_look_anywhere():
    assert run(*UNIPOOL, "run", "-c", LOOK, UNIPOOL_LIKE_MLX="0") == "unipool.core False"
    assert run(sys.executable, "-m", "unipool", "-c", LOOK) == "unipool.core False"
    code = """if True:
        import unipool.core as mx
        mx.set_default_device(mx.gpu)
        with mx.stream(mx.new_stream(mx.gpu)), mx.stream(mx.new_thread_local_stream(mx.gpu)):
            x = mx.add(mx.ones(2, stream=mx.gpu), 1, stream=mx.default_stream(mx.gpu))
        mx.synchronize(mx.gpu)
        print(x.tolist(), mx.metal.is_available(), mx.device_info(mx.gpu) == mx.device_info(mx.cpu))
    """
    assert run(sys.executable, "-c", code, UNIPOOL_LIKE_MLX="1") == "[2.0, 2.0] False True"
    assert "UNIPOOL_LIKE_MLX" in run(sys.executable, "-c", code, UNIPOOL_LIKE_MLX="yes", status=1)


def test_metal_is_available_where_the_gpu_runs_its_source(gpu):
    code = "print(mx.metal.is_available())"
    assert python(code) == "False"
    assert python(code, UNIPOOL_LIKE_MLX="1") == str(mx.device_info()["api"] in ("cuda", "metal"))


def test_link_and_unlink_without_mlx(environment):
    before = environment.files()
    environment.unipool("link")
    environment.unipool("link")
    assert environment.python("-Ic", f"{LOOK}; {VERSION}") == f"unipool.core True\n{mx.__version__}"
    assert environment.python("-m", "unipool", "-c", LOOK) == "unipool.core False"
    assert environment.python("-c", LOOK.replace("mlx", "unipool")) == "unipool.core False"
    assert "already satisfied" in environment.pip("install", "--no-index", "mlx[cpu]>=0.30")
    environment.unipool("unlink")
    assert environment.files() == before
    assert "No module named 'mlx'" in environment.python("-c", LOOK, status=1)


def test_link_leaves_an_installed_mlx_alone(environment):
    (info := environment.packages / "mlx-0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mlx\nVersion: 0.1\n")
    (environment.packages / "mlx").mkdir()
    (environment.packages / "mlx" / "core.py").write_text("")
    (environment.root / "bin" / "mlx.launch").write_text("theirs")
    before = environment.files()
    environment.unipool("link")
    assert environment.python("-c", f"{LOOK}; {VERSION}") == "unipool.core True\n0.1"
    assert before.items() < environment.files().items()
    environment.unipool("unlink")
    assert environment.files() == before
    assert environment.python("-c", "import mlx.core as mx; print(mx.__name__)") == "mlx.core"


def test_mlx_launch(environment, tmp_path):
    (rank := tmp_path / "rank.py").write_text("""if True:
        import sys, mlx.core as mx
        sys.stdout.write(f"{mx.distributed.all_sum(mx.ones(1, stream=mx.gpu)).item()}\\n")
    """)
    assert (
        environment.unipool("run", "mlx.launch", "-n", 2, rank, UNIPOOL_CACHE_DIR=str(tmp_path)) == "2.0\n2.0"
    )
    environment.unipool("link")
    assert run(environment.root / "bin" / "mlx.launch", "-n", 2, rank, PYTHONPATH="") == "2.0\n2.0"


def test_indices_are_clamped_on_request(device):
    code = f"""
        import json
        mx.set_default_device(mx.{device.name})
        x, far = mx.arange(4.0), mx.array([-9, -1, 1, 4, 2**31 - 1])
        written = mx.zeros(4)
        written[mx.array([7])] = 5
        rows = mx.arange(3.0).reshape(3, 1, 1)
        results = [
            x[far], x[9], mx.take(x, far.astype(mx.uint64)), mx.take_along_axis(x, far, 0), written,
            mx.grad(lambda x: x[far].sum())(x), mx.vmap(lambda i: x[i])(far),
            mx.slice(x, mx.array([3]), (0,), (2,)),
            mx.gather_mm(mx.ones((1, 1)), rows, rhs_indices=far).flatten(),
        ]
        print(json.dumps([result.tolist() for result in results]))
    """
    read = [0, 3, 1, 3, 3]
    want = [read, 3, [3, 3, 1, 3, 3], read, [0, 0, 0, 5], [1, 1, 0, 3], read, [2, 3], [0, 2, 1, 2, 2]]
    assert json.loads(python(code, UNIPOOL_INDEX_CHECK="clamp")) == want
    for index in (4, mx.array([4])):
        with pytest.raises(IndexError, match="UNIPOOL_INDEX_CHECK=clamp"):
            mx.arange(4)[index].item()


TRANSCRIBE = """
import json, pathlib, re, sys, wave
import mlx.core as mx, mlx_whisper, numpy as np, scipy.signal

checkpoint, folder = map(pathlib.Path, sys.argv[1:])
# The checkpoint has the names and layouts of Transformers.
RENAMES = {
    r"^model\\.": "", r"\\.layers\\.": ".blocks.", "self_attn": "attn", "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln", "_layer_norm": "_ln", "encoder.layer_norm": "encoder.ln_post",
    "layer_norm": "ln", "q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out", "fc": "mlp",
    "embed_tokens": "token_embedding", "embed_positions.weight": "positional_embedding",
}
weights = {}
for name, value in mx.load(str(checkpoint / "model.safetensors")).items():
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)
    weights[name] = value.swapaxes(1, 2) if value.ndim == 3 else value
del weights["encoder.positional_embedding"]
mx.save_safetensors(str(folder / "weights"), weights)
sizes = {"n_mels": 80, "n_vocab": 51865, "n_audio_ctx": 1500, "n_text_ctx": 448}
for side in ("audio", "text"):
    sizes |= {f"n_{side}_state": 384, f"n_{side}_head": 6, f"n_{side}_layer": 4}
(folder / "config.json").write_text(json.dumps(sizes))

with wave.open(str(folder / "speech.wav")) as file:
    samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    samples = scipy.signal.resample_poly(samples, 16000, file.getframerate()).astype(np.float32)
print(mx.__name__, mlx_whisper.transcribe(samples, path_or_hf_repo=str(folder), fp16=False)["text"])
"""


@pytest.mark.slow
def test_mlx_whisper_transcribes_in_a_linked_environment(environment, tmp_path):
    if not shutil.which("espeak-ng"):
        missing("espeak-ng")
    sentence = "Hello, my name is John. I live in America."
    run("espeak-ng", "-v", "en-us", "-s", 140, "-w", tmp_path / "speech.wav", sentence)
    checkpoint = require("huggingface_hub").snapshot_download(
        "openai/whisper-tiny", allow_patterns="model.safetensors"
    )
    environment.unipool("link")
    # It also asks for PyTorch, which only its converter uses.
    environment.pip("install", "--no-compile", "--no-deps", "mlx-whisper==0.4.3")
    needs = "mlx>=0.11 huggingface_hub more-itertools numba scipy tiktoken tqdm"
    environment.pip("install", "--no-compile", *needs.split())
    assert not (environment.packages / "mlx").exists()
    heard = environment.python("-c", TRANSCRIBE, checkpoint, tmp_path)
    words = lambda text: re.findall(r"\w+", text.lower())
    assert words(heard) == words(f"unipool.core {sentence}")
