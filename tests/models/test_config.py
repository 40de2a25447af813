import contextlib
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

import jaxinfer
from jaxinfer import ModelError
from jaxinfer.models.families import read_family
from tests.checkpoints import edit_json, torch_logits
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
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 3}}, "mscale"),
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
    tokens = np.random.default_rng(0).integers(0, 250, (1, 30))
    expected = torch_logits(AutoModelForCausalLM.from_pretrained(tmp_path), tokens)
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(tmp_path), tokens), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["llama", *SETTINGS])
def test_no_key_that_transformers_looks_for_is_unknown_here(tiny, written, family, monkeypatch, caplog):
    folder, looked_for = tiny if family == "llama" else written(family)[0], set()
    model, get = AutoModelForCausalLM.from_pretrained(folder), PreTrainedConfig.__getattribute__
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
    assert [one.message for one in caplog.records if one.name.startswith("jaxinfer")] == []
