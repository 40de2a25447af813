"""What only Qwen4 has. `test_families` compares the whole model with transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxinfer
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.models.families import read_family
from tests.checkpoints import edit_json, torch_logits
from tests.families import family_config

FAMILY = "qwen4_exp_text"
MODULE = "model.layers.0.ple.ple_embedding"
TOKENS = np.random.default_rng(0).integers(0, 6, (1, 60))  # with many end tokens


@pytest.fixture
def copied(written, tmp_path):
    return shutil.copytree(written(FAMILY)[0], tmp_path / "model")


def test_ngrams_hash_as_in_transformers_at_the_published_sizes():
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

    sizes = {"vocab_size": 248_320, "ngram_vocab_size_base": 20_000_000, "heads_per_ngram": 8, "ple_embed_dim": 16}
    config = family_config(FAMILY, **sizes)
    make_table = torch.nn.Embedding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn, "Embedding", lambda *shape: make_table(*shape, device="meta"))
        oracle = Qwen4ExpTextNGramEmbedding(config, 16, 0)
    oracle.ngram_embedding.forward = lambda rows: rows[..., None]
    tokens = np.append(np.random.default_rng(0).integers(2, 248_320, 500), [248_319] * 3)
    expected = oracle(torch.tensor(tokens)[None], None)[0, 2:]

    [ngrams] = read_family(json.loads(config.to_json_string(use_diff=False)))[1].ngrams.values()
    latest = np.stack([tokens[2:], tokens[1:-1], tokens[:-2]], axis=1)
    np.testing.assert_array_equal(jax.jit(ngrams.table_rows)(latest), expected)
    assert ngrams.rows == len(oracle.ngram_embedding.weight)


def test_a_table_in_fp8_with_one_scale(written, copied):
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(copied, attn_implementation="eager")
    table = oracle.get_submodule(f"{MODULE}.ngram_embedding").weight
    table.data = (table.data * 64).to(torch.float8_e4m3fn).float() / 64
    tensors = load_file(copied / "model.safetensors")
    tensors |= {name: (tensors[name] * 64).to(torch.float8_e4m3fn) for name in tensors if ".shard_" in name}
    save_file(tensors, copied / "model.safetensors")
    with pytest.raises(ModelError, match="must be floats, or FP8 with one scale"):
        jaxinfer.load(copied)

    tensors[f"{MODULE}.ngram_embedding.weight_scale"] = torch.tensor([1 / 64])
    save_file(tensors, copied / "model.safetensors")
    model = jaxinfer.load(copied)
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS), torch_logits(oracle, TOKENS), atol=2e-4)
    with pytest.raises(RequestError, match="ask for the last one alone"):
        jaxinfer.hidden_states(model, TOKENS, layers=[1, -1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "layer_multipliers is not what config.json implies"),
        ({"make_ngram_vocab_size_divisible_by": 1000}, "do not add up to 1000 rows of 12"),
        ({"ngram_vocab_size_base": 2**30}, "too large for n-gram embeddings"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids must be from 1 to 4"),
        ({"ple_embed_dim": 50}, "ple_embed_dim 50 does not fit 4 n-gram heads"),
        ({"eos_token_id": None}, "need an eos_token_id"),
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio = 3 is not supported"),
        ({"indexer_budget": 30}, "indexer_budget 30 is no multiple"),
        ({"indexer_head_dim": 4}, "RoPE turns 8 dimensions"),
    ],
)
def test_settings_that_do_not_fit_are_refused_by_name(copied, change, message):
    edit_json(copied / "config.json", **change)
    with pytest.raises(ModelError, match=message):
        jaxinfer.load(copied)
