import contextlib
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

import jaxinfer
from jaxinfer import ModelError
from jaxinfer.models.families import read_family
from jaxinfer.models.fingerprint import fingerprint
from tests.checkpoints import edit_json, edit_tensors, torch_logits
from tests.families import SETTINGS, write_family

BASE = {
    "model_type": "llama",
    "vocab_size": 9,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
NO_ARITHMETIC = {  # transformers looks for these, to choose what it returns or to find its way in its own classes
    *("output_attentions", "output_hidden_states", "return_dict", "gradient_checkpointing", "name_or_path"),
    *("serialize_explicit_per_layer_config", "text_encoder"),
    *("decoder", "generator", "is_encoder_decoder", "is_heterogeneous", "default_rope_type", "number_of_conv_states"),
}
MODERN = BASE | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500}, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    "spelling",
    [
        BASE | {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "bfloat16"},
        BASE
        | {"rope_theta": 500, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2}, "head_dim": None},
        {"model_type": "wrapper", "text_config": MODERN},
    ],
)
def test_spellings_of_one_model(spelling):
    assert read_family(spelling) == read_family(MODERN) != read_family(BASE)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "bloom"}, "family .bloom"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "mrope"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"attention_chunk_size": 4}, "attention_chunk_size"),
        ({"layer_types": ["sliding_attention"]}, "layer_types"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        read_family(BASE | change)


def test_an_unknown_key_is_named(caplog):
    read_family(BASE | {"logit_scale": 3, "use_cache": True})
    assert caplog.messages[0].endswith(": logit_scale")


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
@pytest.mark.parametrize("inner", [{}, {"original_max_position_embeddings": 128}], ids=["only", "both"])
def test_yarn_s_original_length_at_the_top_level(tmp_path, family, inner):
    write_family(tmp_path, family)
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0} | inner
    if family == "gemma3_text":
        rope = SETTINGS[family]["rope_parameters"] | {"full_attention": rope}
    edit_json(tmp_path / "config.json", rope_parameters=rope, original_max_position_embeddings=16)
    assert_equals_transformers(tmp_path, 30)


def assert_equals_transformers(folder, length, **options):
    tokens = np.random.default_rng(0).integers(0, 250, (1, length))
    expected = torch_logits(AutoModelForCausalLM.from_pretrained(folder), tokens)
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(folder, **options), tokens), expected, atol=2e-4)


@pytest.mark.parametrize("keys", [{"attn_factor": 0.878}, {"mscale": 1.5, "mscale_all_dim": 0.5}, {"mscale": 2}])
def test_yarn_s_other_keys_count_as_they_do_in_transformers(tmp_path, keys):
    write_family(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", rope_parameters=SETTINGS["qwen2"]["rope_parameters"] | keys)
    assert_equals_transformers(tmp_path, 30)


def test_longrope_s_factors_are_fixed_by_the_context_limit(tmp_path):
    write_family(tmp_path, "phi3", original_max_position_embeddings=16)
    assert_equals_transformers(tmp_path, 16)
    assert_equals_transformers(tmp_path, 30, max_model_len=32)
    short, long = (jaxinfer.load(tmp_path, max_model_len=limit) for limit in (None, 17))
    assert (short.config.context_length, long.config.context_length) == (16, 17)
    assert fingerprint(short) == fingerprint(jaxinfer.load(tmp_path, max_model_len=9)) != fingerprint(long)


def test_max_model_len_limits_a_request_and_not_the_cache(tiny):
    llm = jaxinfer.LLM(tiny, max_model_len=32, cache_tokens=128, draft="none")
    (reply,) = llm.generate([[5] * 28], jaxinfer.SamplingParams(ignore_eos=True))
    assert (llm.context_length, llm.cache_tokens, len(reply.token_ids), reply.finish_reason) == (32, 128, 4, "length")
    with pytest.raises(jaxinfer.RequestError, match="holds 32; raise --max-model-len"):
        llm.generate([[5] * 32])
    for limit in (10**6, 0, "8k"):
        with pytest.raises(ModelError, match="max_model_len"):
            jaxinfer.LLM(tiny, max_model_len=limit)


def test_gemma_4_as_it_is_published(tmp_path):
    """With keys for the full layers' heads, the other modalities' tensors, and keys for the layers that share them."""
    write_family(tmp_path, "gemma4_small")
    expected = jaxinfer.load(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())
    stated |= {"per_layer_config": None, "global_head_dim": 40, "num_global_key_value_heads": None}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": stated}))

    def edit(tensors):
        tensors["model.layers.3.self_attn.k_proj.weight"] = tensors["model.layers.1.self_attn.k_proj.weight"].copy()
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors |= {f"model.{part}.weight": np.ones(1, "f") for part in ("audio_tower", "embed_audio", "embed_vision")}

    edit_tensors(tmp_path, edit)
    assert fingerprint(jaxinfer.load(tmp_path)) == fingerprint(expected)


@pytest.mark.parametrize("family", ["llama", *SETTINGS])
def test_no_key_that_transformers_looks_for_is_unknown_here(tiny, written, family, monkeypatch, caplog):
    folder = tiny if family == "llama" else written(family)[0]
    looked_for = set()
    model = AutoModelForCausalLM.from_pretrained(folder)
    get = PreTrainedConfig.__getattribute__
    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedConfig, "__getattribute__", lambda self, key: looked_for.add(key) or get(self, key))
        type(model)(model.config)(torch.tensor([[5, 6, 7]]))

    def is_code(key):
        value = getattr(PreTrainedConfig, key, None)
        return key.startswith(("_", "base_model_")) or callable(value) or key in NO_ARITHMETIC

    assert "num_attention_heads" in looked_for
    stated = json.loads((folder / "config.json").read_text())
    for key in sorted(key for key in looked_for if stated.get(key) is None and not is_code(key)):
        with contextlib.suppress(ModelError):  # a refusal will do
            read_family(stated | {key: 2})
    assert [record.message for record in caplog.records if record.name.startswith("jaxinfer")] == []
