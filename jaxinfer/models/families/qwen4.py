"""Qwen4's text model: Qwen3.5's, with hyper-connections, sparse attention, and in some layers n-gram embeddings."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Block, Config
from jaxinfer.models.families import qwen3_5
from jaxinfer.models.families.common import Family, update_blocks
from jaxinfer.models.hyper_connections import Streams
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.mixers.delta_net import DeltaNet
from jaxinfer.models.mixers.indexer import Indexer
from jaxinfer.models.mixers.sparse_attention import SparseAttention
from jaxinfer.models.ngrams import MOST_HEAD_ROWS, MOST_TOKENS, Ngrams
from jaxinfer.models.settings import Settings

_SPARSE_TYPES = ("full_attention", "indexed_attention", "qwen_sparse_attention")  # by the release of transformers
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MOST_NGRAM_HEADS = 256  # of all layers; finding their primes takes time

_DEFAULTS = {"hc_count": 4, "hc_lowrank": 320}
_INDEXER_DEFAULTS = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_NAMES = {
    "final_norm": ["model.hyper_connection_mixer.hc_norm.weight"],
    "final_streams_down": ["model.hyper_connection_mixer.input_mix_weight_down.weight"],
    "final_streams_up": ["model.hyper_connection_mixer.input_mix_weight_up.weight"],
    "index_qk": ["self_attn.indexer.index_qk_proj.weight"] * 2,
    "index_query_norm": ["self_attn.indexer.q_layernorm.weight"],
    "index_key_norm": ["self_attn.indexer.k_layernorm.weight"],
    "ngram_embeddings": ["ngram_embeddings"],  # see `loading.ngram_tables`
    "ngram_kv": ["ple.key_proj.weight", "ple.value_proj.weight"],
    "ngram_query_norm": ["ple.norm_query.weight"],
    "ngram_key_norm": ["ple.norm_key.weight"],
    "ngram_convolution_norm": ["ple.norm_conv.weight"],
    "ngram_convolution": ["ple.conv1d.weight"],
}
_GGUF_NAMES = {
    "final_norm": "output_hc_norm",
    "final_streams_down": "output_hc_down",
    "final_streams_up": "output_hc_up",
    "index_qk": "indexer.q_proj.weight indexer.k_proj.weight",
    "index_query_norm": "indexer.q_norm.weight",
    "index_key_norm": "indexer.k_norm.weight",
    "ngram_embeddings": "per_layer_token_embd",
    "ngram_kv": "ple_key ple_value",
    "ngram_query_norm": "ple_norm_query",
    "ngram_key_norm": "ple_norm_key",
    "ngram_convolution_norm": "ple_norm_conv",
    "ngram_convolution": "ple_conv1d",
}
for half, module, prefix in (("attention", "attn", "hc_attn"), ("mlp", "mlp", "hc_ffn")):
    _NAMES |= {
        f"{half}_streams_norm": [f"{module}_hyper_connection.hc_norm.weight"],
        f"{half}_streams_down": [
            f"{module}_hyper_connection.input_mix_weight_down.weight",
            f"{module}_hyper_connection.block_inject_weight.weight",
        ],
        f"{half}_streams_up": [f"{module}_hyper_connection.input_mix_weight_up.weight"],
    }
    _GGUF_NAMES |= {
        f"{half}_streams_norm": f"{prefix}_norm",
        f"{half}_streams_down": f"{prefix}_down {prefix}_inject | {prefix}_down_inject",
        f"{half}_streams_up": f"{prefix}_up",
    }


def read_dense(settings: Settings) -> Config:
    gate = _take_settings_for_qwen3_5(settings)
    return _with_qwen4_layers(qwen3_5.read_dense(settings), settings, gate)


def read_moe(settings: Settings) -> Config:
    gate = _take_settings_for_qwen3_5(settings)
    settings.ignore("mtp")
    config = _with_qwen4_layers(qwen3_5.read_next(settings), settings, gate)
    by_layer = dict(_read_ngrams(settings, config))
    blocks = (replace(block, ngrams=by_layer.get(layer)) for layer, block in enumerate(config.blocks))
    return replace(config, blocks=tuple(blocks))


def _take_settings_for_qwen3_5(settings: Settings) -> str:
    """Restates the settings that Qwen3.5's reader would refuse. Returns the gate of Gated DeltaNet's outputs."""
    gate = settings.choice("output_gate_type", ("silu", "sigmoid"), "silu")
    settings.put(output_gate_type="silu")
    if settings.get("layer_types") is not None:
        stated = settings.choices("layer_types", ("linear_attention", *_SPARSE_TYPES))
        settings.put(layer_types=["full_attention" if kind in _SPARSE_TYPES else kind for kind in stated])
    return gate


def _with_qwen4_layers(config: Config, settings: Settings, gate: str) -> Config:
    indexer = _read_indexer(settings)

    def converted(block: Block) -> Block:
        mixer = block.mixer
        if isinstance(mixer, DeltaNet):
            return replace(block, mixer=replace(mixer, sigmoid_gate=gate == "sigmoid"))
        assert isinstance(mixer, Attention)
        if (rotated := 2 * len(mixer.rope.frequencies)) > indexer.size:
            raise ModelError(f"config.json: indexer_head_dim is {indexer.size}, and RoPE turns {rotated} dimensions")
        return replace(block, mixer=SparseAttention(mixer, indexer))

    streams = Streams(settings.positive_int("hc_count"), settings.positive_int("hc_lowrank"))
    return update_blocks(replace(config, blocks=tuple(map(converted, config.blocks))), streams=streams)


def _read_indexer(settings: Settings) -> Indexer:
    settings.expect("indexer_kv_heads", 1)
    group_size = settings.choice("indexer_compress_ratio", (2, 4, 8, 16))  # a page holds whole groups
    budget = settings.positive_int("indexer_budget")
    if budget % group_size:
        raise ModelError(f"config.json: indexer_budget {budget} is no multiple of indexer_compress_ratio {group_size}")
    heads = settings.positive_int("indexer_n_heads")
    return Indexer(heads, settings.positive_int("indexer_head_dim"), group_size, budget // group_size)


def _read_ngrams(settings: Settings, config: Config) -> Iterator[tuple[int, Ngrams]]:
    """Yields each layer that has n-gram embeddings, and their shape."""
    numbers = settings.whole_numbers("ple_layer_ids", [])  # from 1
    longest = settings.positive_int("ngram_size", 3)
    heads = (longest - 1) * settings.positive_int("heads_per_ngram", 8)
    width = settings.positive_int("ple_embed_dim", config.hidden_size)
    taps = settings.positive_int("ple_conv_kernel_size", 4)
    multiple = settings.positive_int("make_ngram_vocab_size_divisible_by", 128)
    primes = filter(_is_prime, itertools.count(settings.positive_int("ngram_vocab_size_base", 20_000_000)))
    seed = settings.count("seed", 1234)
    stated_multipliers = settings.whole_numbers("ple_layer_multipliers", [])  # a GGUF file has these, and no seed
    settings.ignore("split_ngram_parts", "number_of_conv_states")
    if not numbers:
        return
    if not all(1 <= number <= len(config.blocks) for number in numbers):
        raise ModelError(f"config.json: ple_layer_ids must be from 1 to {len(config.blocks)}, not {numbers!r:.80}")
    if not 0 < heads * len(numbers) <= _MOST_NGRAM_HEADS or width % heads:
        raise ModelError(
            f"config.json: ple_embed_dim {width} does not fit {heads} n-gram heads in {len(numbers)} layers"
        )
    if len(stated_multipliers) not in (0, longest):
        raise ModelError(f"config.json: ple_layer_multipliers must have {longest} numbers, as ngram_size says")
    end_token = _read_end_token(settings, config)

    first_row = 0
    for index, number in enumerate(sorted(set(numbers))):
        head_rows = tuple(itertools.islice(primes, heads))
        rows = sum(head_rows) + -sum(head_rows) % multiple
        if max(head_rows) > MOST_HEAD_ROWS or first_row + rows >= 2**31 or config.vocab_size > MOST_TOKENS:
            raise ModelError("config.json: ngram_vocab_size_base or vocab_size is too large for n-gram embeddings")
        multipliers = stated_multipliers or _multipliers(seed + 10_007 * index, longest, config.vocab_size)
        yield (
            number - 1,
            Ngrams(multipliers, head_rows, first_row, rows, width // heads, end_token, config.state_size, taps),
        )
        first_row += rows


def _read_end_token(settings: Settings, config: Config) -> int:
    stated = settings.get("eos_token_id")
    first = stated[0] if isinstance(stated, list) and stated else stated
    if type(first) is not int or not 0 <= first < config.vocab_size:
        raise ModelError(f"config.json: n-gram embeddings need an eos_token_id in the vocabulary, not {stated!r:.80}")
    return first


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _multipliers(seed: int, count: int, vocab_size: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, small enough that a product with any token fits 63 bits."""
    odd_numbers = (2**63 - 1) // vocab_size // 2
    multipliers = []
    for step in range(2, count + 2):
        bits = (seed + step * _GOLDEN_GAMMA) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        multipliers.append(bits % odd_numbers * 2 + 1)
    return tuple(multipliers)


def _like(name: str, read_config: Callable[[Settings], Config], defaults: Mapping[str, int]) -> Family:
    base = qwen3_5.FAMILIES[name]
    return base._replace(
        read_config=read_config,
        defaults={**base.defaults, **_DEFAULTS, **defaults},
        namings=[{**names, **_NAMES} for names in base.namings],
        less_one=(*base.less_one, *(field for field in _NAMES if field.endswith("norm"))),
        gguf_names={**base.gguf_names, **_GGUF_NAMES},
    )


FAMILIES = {
    "qwen4": _like("qwen3_5", read_dense, _INDEXER_DEFAULTS | {"indexer_n_heads": 16}),
    "qwen4_moe": _like("qwen3_5_moe", read_moe, _INDEXER_DEFAULTS | {"indexer_n_heads": 4}),
    "qwen4_exp": _like("qwen3_5_moe", read_moe, {}),
}
