"""Models with random weights at real shapes, for timing and compiling where no checkpoint can be had."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.route import Route
from jaxinfer.models.config import Config
from jaxinfer.models.families import read_family
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import build_params
from jaxinfer.quant.arrays import Weight
from jaxinfer.quant.formats import FORMATS
from jaxinfer.quant.rounding import round_to_nearest


def _shape(
    family: str, vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any
) -> Config:
    return read_family(
        {
            "model_type": family,
            "vocab_size": vocab,
            "hidden_size": hidden,
            "intermediate_size": mlp,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "max_position_embeddings": 131_072,
        }
        | more
    )[1]


def _delta(key_heads: int, heads: int, size: int) -> dict[str, int]:
    sizes = {"num_key_heads": key_heads, "num_value_heads": heads, "key_head_dim": size, "value_head_dim": size}
    return {f"linear_{key}": value for key, value in (sizes | {"conv_kernel_dim": 4}).items()}


_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN4 = {
    "eos_token_id": 0,
    "ple_layer_ids": [1],
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_compress_ratio": 4,
}
_TINY_SPARSE = _QWEN4 | _EXPERTS | _delta(1, 3, 32) | {"head_dim": 32, "full_attention_interval": 2, "hc_lowrank": 32}
_TINY_SPARSE |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "ngram_vocab_size_base": 50}
_TINY_SPARSE |= {"indexer_head_dim": 32, "indexer_budget": 16}
_FLASH_NEXT = _QWEN4 | _delta(16, 48, 128) | {"ple_layer_ids": [2], "indexer_head_dim": 128, "indexer_budget": 2048}
_FLASH_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "max_position_embeddings": 262_144}
_FLASH_NEXT |= {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
_DEEPSEEK_V3 = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_DEEPSEEK_V3 |= {"v_head_dim": 128, "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_shared_experts": 1}
_DEEPSEEK_V3 |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
SHAPES = {
    "tiny": _shape("llama", 131, 96, 160, 2, 3, 1),
    "tiny-hybrid": _shape("qwen3_5", 131, 96, 160, 2, 3, 1, head_dim=32, full_attention_interval=2, **_delta(1, 3, 32)),
    "tiny-experts": _shape("gpt_oss", 131, 96, 72, 2, 3, 1, sliding_window=20, **_EXPERTS),
    "tiny-sparse": _shape("qwen4_exp", 131, 96, 0, 2, 3, 1, **_TINY_SPARSE),
    "Llama-3.2-1B": _shape("llama", 128_256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),
    "Llama-3.1-8B": _shape("llama", 128_256, 4096, 14_336, 32, 32, 8),
    "Mixtral-8x7B": _shape("mixtral", 32_000, 4096, 14_336, 32, 32, 8, max_position_embeddings=32_768, **_EXPERTS),
    "Qwen3.5-27B": _shape(
        "qwen3_5", 248_320, 5120, 17_408, 64, 24, 4, max_position_embeddings=262_144, **_delta(16, 48, 128)
    ),
    "Qwen3.8-Flash-Next": _shape("qwen4_exp", 248_320, 2560, 0, 48, 24, 2, **_FLASH_NEXT),
    "DeepSeek-V3": _shape("deepseek_v3", 129_280, 7168, 18_432, 61, 128, 128, **_DEEPSEEK_V3),
}
_DISTINCT_ROWS = 1021  # of a quantized matrix; the rows repeat, as rounding billions of weights takes minutes


def random_model(config: Config, route: Route, dtype: str, quant: str | None, kv_dtype: str | None = None) -> Model:
    """Builds a model with random weights on the device, the same each time.

    With `quant`, the route must read weights unpacked.
    """
    key_indices = itertools.count()

    def make(spec: WeightSpec) -> Weight:
        if spec.inputs is None:
            return jnp.ones(spec.shape, jnp.float32)
        key = jax.random.fold_in(jax.random.key(0), next(key_indices))
        rows = spec.shape[0]
        if kind := spec.format(FORMATS[quant] if quant else None):
            quantized = round_to_nearest(_random_matrix(key, (min(rows, _DISTINCT_ROWS), spec.inputs), dtype), kind)
            return _select_rows(quantized, jnp.arange(rows) % _DISTINCT_ROWS)
        return _random_matrix(key, spec.shape, "float32" if spec.exact else dtype)

    return Model(build_params(config, make), config, route, dtype, (), config.vocab_size, kv_dtype)


_select_rows = jax.jit(Route().select_rows)


@functools.partial(jax.jit, static_argnames=["shape", "dtype"])
def _random_matrix(key: Array, shape: tuple[int, int], dtype: str) -> Array:
    bound = (3 / shape[1]) ** 0.5  # keeps the variance of what it multiplies
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)
