"""The Rust examples, against mlx-lm on real MLX and against formulas."""

import http.server
import json
import os
import pathlib
import re
import shutil
import subprocess
import threading

import numpy as np
import pytest

from support import TESTS, missing, require
from test_mlx_lm import LOGITS, MLX, TINY, model, run  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow

GREEDY = """
import sys, mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step

model, tokenizer = load(sys.argv[1])
model.set_dtype(mx.float32)
text, count, raw = sys.argv[2], int(sys.argv[3]), "--raw" in sys.argv
message = [{"role": "user", "content": text}]
prompt = tokenizer.encode(text) if raw else tokenizer.apply_chat_template(message, add_generation_prompt=True)
print(prompt)
print([int(token) for token, _ in generate_step(mx.array(prompt), model, max_tokens=count)])
"""


def example(name, *arguments, **env):
    program = pathlib.Path(TESTS).parent / "target" / "release" / "examples" / name
    if not program.exists():
        missing("cargo build --release --examples")
    env = {**os.environ, "UNIPOOL_GPU": "none", **env}
    return subprocess.run(
        [program, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=600
    )


def check_tokens(folder, text, count, *flags):
    require("mlx_lm")
    options = ["--model", folder, "--max-tokens", count, "--float32", "--ids", "--runs", 1, *flags]
    ours = example("generate", text, *options)
    assert ours.stdout == run(MLX, "-c", GREEDY, folder, text, count, *flags), ours.stderr


@pytest.fixture
def tiny(model, tmp_path):  # noqa: F811
    """Makes the folder of a small model with random weights."""

    def make(**settings):
        folder = tmp_path / "tiny"
        folder.mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(f"{model}/{name}", folder)
        config = {**TINY, "model_type": "llama", "vocab_size": 49152, **settings}
        (folder / "config.json").write_text(json.dumps(config))
        run(MLX, "-c", LOGITS, json.dumps([(config, str(folder / "model.safetensors"), 0, 0)]))
        return folder

    return make


def test_greedy_generation_gives_the_tokens_of_mlx(model):  # noqa: F811
    check_tokens(model, "The capital of France is", 20, "--raw")


def test_a_folder_quantized_by_mlx_gives_its_tokens(model, tmp_path):  # noqa: F811
    run(MLX, "-m", "mlx_lm", "convert", "--hf-path", model, "--mlx-path", tmp_path / "small", "-q")
    check_tokens(tmp_path / "small", "The capital of France is", 6, "--raw")


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    "settings",
    [{"rope_scaling": LLAMA3, "attention_bias": True}, {"model_type": "qwen2"}, {"model_type": "qwen3"}],
    ids=["llama3", "qwen2", "qwen3"],
)
def test_related_models_and_the_chat_template_give_the_tokens_of_mlx(settings, tiny):
    folder = tiny(tie_word_embeddings=False, **settings)
    # For Qwen2, transformers splits runs of spaces by that model's rule, not by this borrowed tokenizer's.
    spaces = " " if settings.get("model_type") == "qwen2" else "\n\n  "
    check_tokens(folder, f"Don't say {{{{ 1234.5 }}}} in 日本語,{spaces}naïve 🦀!", 12)


def test_it_streams_an_answer_from_the_default_model():
    done = example("generate", "What is the capital of France?", "--max-tokens", 12)
    assert "Paris" in done.stdout, done.stderr
    assert re.search(r"tokens/s, .* \d+% of the CPU's memory bandwidth", done.stderr)


def test_a_tokenizer_file_neither_pads_nor_cuts_the_prompt(tiny):
    folder = tiny(tie_word_embeddings=False)
    options = [
        "The capital of France is",
        "--raw",
        "--model",
        folder,
        "--max-tokens",
        8,
        "--ids",
        "--runs",
        1,
    ]
    plain, path = example("generate", *options).stdout, folder / "tokenizer.json"
    assert plain
    tokenizer = require("tokenizers").Tokenizer.from_file(str(path))
    tokenizer.enable_padding(length=16)
    tokenizer.enable_truncation(2)
    tokenizer.save(str(path))
    assert example("generate", *options).stdout == plain


def test_the_hub_is_cached_and_a_broken_download_is_not(tiny, tmp_path):
    folder, requests, broken = tiny(), [], {"model.safetensors"}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            requests.append((name, self.headers["Authorization"]))
            listing = {"sha": "abc", "siblings": [{"rfilename": name} for name in os.listdir(folder)]}
            body = json.dumps(listing).encode() if name == "main" else (folder / name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if name in broken else body)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": "made-up"}

        def generate(**more):
            requests.clear()
            return example(
                "generate", "Hello", "--model", "some/model", "--max-tokens", 1, "--ids", **env, **more
            )

        try:
            assert "cannot fetch model.safetensors" in generate().stderr
            broken.clear()
            first = generate()
            assert first.returncode == 0 and ("model.safetensors", "Bearer made-up") in requests
            assert generate().stdout == first.stdout and len(requests) == 1
            assert generate(HF_HUB_OFFLINE="1").stdout == first.stdout and not requests
        finally:
            server.shutdown()

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
    refused = example("generate", "Hello", "--model", folder)
    assert refused.returncode == 1 and "Missing: model.layers.2.input_layernorm.weight" in refused.stderr


def test_a_download_resumes_after_a_stall_and_keeps_its_token_when_redirected(tiny, tmp_path):
    folder, starts, over = tiny(), [], threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            if self.headers["Authorization"] != "Bearer made-up":
                return self.send_error(401)
            if not self.path.startswith("/moved/"):
                self.send_response(307)
                self.send_header("Location", f"/moved/{name}")
                return self.end_headers()
            listing = {"sha": "abc", "siblings": [{"rfilename": name} for name in os.listdir(folder)]}
            body = json.dumps(listing).encode() if name == "main" else (folder / name).read_bytes()
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body) - start))
            self.end_headers()
            if name == "model.safetensors":
                starts.append(start)
                if len(starts) <= 2:  # The first run gets 1,000 bytes, and then nothing.
                    self.wfile.write(body[start:1000])
                    return over.wait(60)
            self.wfile.write(body[start:])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": "made-up", "HF_HUB_DOWNLOAD_TIMEOUT": "3"}
        try:
            runs = [example("generate", "Hi", "--model", "a/b", "--max-tokens", 1, **env) for _ in range(2)]
        finally:
            over.set()
            server.shutdown()
    assert "timeout" in runs[0].stderr and runs[1].returncode == 0, runs
    assert starts == [0, 1000, 1000]
    fetched = tmp_path / "models--a--b/snapshots/abc/model.safetensors"
    assert fetched.read_bytes() == (folder / "model.safetensors").read_bytes()


def test_the_gpt_learns_and_resumes_where_it_paused(tmp_path):
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs, naïvely. " * 20)

    def train(name, *flags):
        done = example("gpt", tmp_path / "text", "--checkpoint", tmp_path / name, "--steps", 60, *flags)
        assert done.returncode == 0, done.stderr
        return done

    whole = train("whole")
    assert float(re.search(r"step 60: loss (\S+)", whole.stderr)[1]) < 0.5
    train("parts", "--pause-at", 25)
    assert "resuming at step 25" in train("parts").stderr
    assert (tmp_path / "parts").read_bytes() == (tmp_path / "whole").read_bytes()
    refused = example("gpt", tmp_path / "text", "--checkpoint", tmp_path / "text")
    assert refused.returncode == 1 and (tmp_path / "text").read_text().startswith("Pack")


def bert(weights, tokens):
    from scipy.special import erf, softmax

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    rows = {"word": tokens, "position": slice(len(tokens)), "token_type": 0}
    x = sum(weights[f"embeddings.{kind}_embeddings.weight"][rows[kind]].astype(float) for kind in rows)
    x = norm("embeddings", x)
    for at in (f"encoder.layer.{layer}" for layer in range(6)):
        parts = (linear(f"{at}.attention.self.{part}", x) for part in ("query", "key", "value"))
        q, k, v = (part.reshape(-1, 12, 32).swapaxes(0, 1) for part in parts)
        mixed = (softmax(q @ k.mT / 32**0.5, -1) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(f"{at}.attention.output", x + linear(f"{at}.attention.output.dense", mixed))
        wide = linear(f"{at}.intermediate.dense", x)
        x = norm(f"{at}.output", x + linear(f"{at}.output.dense", wide * (1 + erf(wide / 2**0.5)) / 2))
    return x.mean(0) / np.linalg.norm(x.mean(0))


def test_sentence_embeddings_are_those_of_the_formulas():
    fetch = require("huggingface_hub").hf_hub_download
    sentences = [
        "A cat sleeps.",
        "",
        "Naïve CAFÉ-goers don't read 日本語 🦀, 1234.5!",
        "unbelievably long " * 200,
    ]
    done = example("embed", *sentences)
    assert "sentence 4 is cut" in done.stderr, done.stderr
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = require("tokenizers").Tokenizer.from_file(fetch(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    weights = require("safetensors.numpy").load_file(fetch(name, "model.safetensors"))
    expected = [bert(weights, tokenizer.encode(sentence).ids) for sentence in sentences]
    np.testing.assert_allclose([json.loads(line) for line in done.stdout.splitlines()], expected, atol=2e-6)


def test_the_training_loss_falls():
    printed = example("train").stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 5
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 90


def test_the_first_programs_give_their_values():
    *_, doubled, tripled, before, total, after = example("first_programs").stdout.splitlines()
    assert "[2, 4, 6, 8]" in doubled and "[3, 6, 9, 12]" in tripled
    assert (before[-3:], total, after[-3:]) == (": 0", "10", ": 1")


def test_one_pool_copies_nothing_on_the_cpu():
    rows = [line.split() for line in example("one_pool").stdout.splitlines()[-3:]]
    assert [(row[-4], row[-1]) for row in rows] == [(str(1 << 28), "0")] * 3
