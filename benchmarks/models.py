"""Language models of mlx-lm in published shapes, with random weights."""

import importlib
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

DENSE = dict(rms_norm_eps=1e-5, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256)
MODELS = {
    "llama_135m": (
        "llama",
        dict(
            DENSE,
            hidden_size=576,
            num_hidden_layers=30,
            intermediate_size=1536,
            num_attention_heads=9,
            num_key_value_heads=3,
            vocab_size=49152,
            tie_word_embeddings=True,
        ),
    ),
    "llama_1b": (
        "llama",
        dict(DENSE, hidden_size=2048, num_hidden_layers=16, intermediate_size=8192, tie_word_embeddings=True),
    ),
    "llama_8b": (
        "llama",
        dict(
            DENSE, hidden_size=4096, num_hidden_layers=32, intermediate_size=14336, tie_word_embeddings=False
        ),
    ),
    "gemma3_1b": ("gemma3_text", {}),
    "qwen3_30b_a3b": (
        "qwen3_moe",
        dict(
            hidden_size=2048,
            num_hidden_layers=48,
            intermediate_size=6144,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            decoder_sparse_step=1,
            mlp_only_layers=[],
            rms_norm_eps=1e-6,
            vocab_size=151936,
            rope_theta=1e6,
            tie_word_embeddings=False,
            max_position_embeddings=40960,
            norm_topk_prob=True,
        ),
    ),
    "gpt_oss_20b": ("gpt_oss", dict(num_hidden_layers=24, num_local_experts=32)),
    "qwen3_5_4b": (
        "qwen3_5",
        dict(
            hidden_size=2560,
            intermediate_size=9216,
            num_hidden_layers=32,
            num_attention_heads=16,
            num_key_value_heads=4,
            head_dim=256,
            linear_num_value_heads=32,
            linear_num_key_heads=16,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            vocab_size=248320,
            tie_word_embeddings=True,
        ),
    ),
    "mamba2_1b": (
        "mamba2",
        dict(
            num_heads=64,
            head_dim=64,
            vocab_size=50288,
            hidden_size=2048,
            intermediate_size=4096,
            state_size=128,
            num_hidden_layers=48,
            layer_norm_epsilon=1e-5,
            conv_kernel=4,
            n_groups=1,
            use_bias=False,
            use_conv_bias=True,
            tie_word_embeddings=True,
            time_step_limit=(0.0, 1e4),
            time_step_rank="auto",
        ),
    ),
}
SHRUNK = dict(num_hidden_layers=6, head_dim=64, hidden_size=128, vocab_size=512, moe_intermediate_size=64)


def configuration(name: str, tiny: bool = False) -> dict[str, Any]:
    family, config = MODELS[name]
    shrunk = dict(SHRUNK, **({} if family == "mamba2" else {"intermediate_size": 128}))
    return dict(config, model_type=family, **(shrunk if tiny else {}))


def language_model(name: str, bits: int | None = None, mode: str = "affine", tiny: bool = False) -> nn.Module:
    config = configuration(name, tiny)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, group_size=32 if mode == "mxfp4" else 64, bits=bits, mode=mode)
    for _, weight in tree_flatten(model.parameters()):
        mx.eval(weight)
    model.eval()
    return model
