"""A tiny Llama on the GPU, against the CPU: decoding and a step of training, from one copy of its weights."""

import numpy as np
import pytest

import unipool.core as mx
from support import same
from unipool import nn, optimizers, pool
from unipool.utils import tree_flatten

WIDTH, HEADS, GROUPS, DEPTH, VOCABULARY = 256, 4, 2, 64, 4096
TEXT = np.random.default_rng(0).permutation(VOCABULARY)[:25].tolist()
PROMPT = 12


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        linear = lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False)
        self.q, self.k, self.v = (linear(WIDTH, heads * DEPTH) for heads in (HEADS, GROUPS, GROUPS))
        self.out, self.down = linear(WIDTH, WIDTH), linear(2 * WIDTH, WIDTH)
        self.gate, self.up = linear(WIDTH, 2 * WIDTH), linear(WIDTH, 2 * WIDTH)
        self.norms, self.rope = [nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)], nn.RoPE(DEPTH)

    def __call__(self, x, cache, start):
        h, end = self.norms[0](x), start + x.shape[1]
        q, k, v = (
            part(h).reshape(1, x.shape[1], -1, DEPTH).swapaxes(1, 2) for part in (self.q, self.k, self.v)
        )
        cache[0][:, :, start:end], cache[1][:, :, start:end] = self.rope(k, offset=start), v
        seen = [part[:, :, :end] for part in cache]
        h = mx.fast.scaled_dot_product_attention(
            self.rope(q, offset=start), *seen, scale=DEPTH**-0.5, mask="causal"
        )
        x = x + self.out(h.swapaxes(1, 2).reshape(x.shape))
        h = self.norms[1](x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.layers = [Layer(), Layer()]

    def new_caches(self):
        shape = (1, GROUPS, len(TEXT), DEPTH)
        return [[mx.zeros(shape, self.norm.weight.dtype) for _ in "kv"] for _ in self.layers]

    def __call__(self, tokens, caches, start=0):
        x = self.embedding(tokens)[None]
        for layer, cache in zip(self.layers, caches):
            x = layer(x, cache, start)
        return self.embedding.as_linear(self.norm(x))[0]


def loss(model, text):
    return mx.fast.cross_entropy(model(text[:-1], model.new_caches()), text[1:]).mean()


def train(model, text, optimizer):
    value, gradients = nn.value_and_grad(model, loss)(model, text)
    optimizer.update(model, gradients)
    mx.eval(value, model.parameters())
    return value.item(), dict(tree_flatten(gradients))


def decode(model):
    caches, tokens, start, chosen = model.new_caches(), mx.array(TEXT[:PROMPT]), 0, []
    while len(chosen) < len(TEXT) - PROMPT:
        tokens, start = mx.argmax(model(tokens, caches, start)[-1:], -1), start + tokens.size
        chosen.append(tokens.item())
    return chosen


def in_format(model, bits):
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, bits=bits)
    return model


@pytest.fixture(scope="module")
def trained():
    """Weights that know the text, so that no choice of a token is a near tie."""
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        model, optimizer = Llama(), optimizers.Adam(1e-3)
        for _ in range(12):
            train(model, mx.array(TEXT), optimizer)
    return model.parameters()


@pytest.mark.parametrize("mmap", [False, True], ids=["read", "mapped"])
@pytest.mark.parametrize("bits", [None, 4], ids=["bf16", "4-bit"])
def test_a_llama_decodes_and_trains_as_on_the_cpu(gpu, trained, bits, mmap, tmp_path):
    path = str(tmp_path / "llama.safetensors")
    with mx.stream(mx.cpu):
        in_format(Llama().update(trained), bits).save_weights(path)
        weights, models = mx.load(path, mmap=mmap), [in_format(Llama(), bits) for _ in range(2)]
        on_cpu, on_gpu = (model.load_weights(list(weights.items())) for model in models)
        mx.eval(weights)
    size, unseen = sum(weight.nbytes for weight in weights.values()), mx.array(TEXT[::-1])

    pool.reset_stats()
    with mx.stream(mx.cpu):
        assert decode(on_cpu) == TEXT[PROMPT:]
        wanted, wanted_gradients = train(on_cpu, unseen, optimizers.SGD(0.1))
    assert decode(on_gpu) == TEXT[PROMPT:]
    before, gradients = train(on_gpu, unseen, optimizers.SGD(0.1))
    assert loss(on_gpu, unseen).item() < before
    stats = pool.stats()
    assert stats["cpu_fallbacks"] == 0
    # A card with memory of its own gets the weights once. What else is copied is tokens and constants.
    uploaded = 0 if mx.device_info(mx.gpu)["unified_memory"] else size
    assert stats["copied_bytes"] < uploaded + 8192

    assert before == pytest.approx(wanted, rel=0.01)
    for name, gradient in wanted_gradients.items():
        same(
            gradients[name].astype(mx.float32),
            gradient.astype(mx.float32),
            atol=0.05 * mx.abs(gradient).max().item(),
        )
