"""The forms in which each family's checkpoints are published."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxinfer
from jaxinfer.models.families import read_family
from jaxinfer.models.weights import count_weights
from tests.checkpoints import edit_json, torch_logits
from tests.families import family_config, randomize, write_family
from tests.marks import slow

TOKENS = np.random.default_rng(0).integers(0, 250, (1, 30))
SPARSE = "deepseek_v3", "glm4_moe", "minimax_m2", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2_moe"
VISION = {"hidden_size": 16, "intermediate_size": 16}


def assert_equals(folder, oracle, **options):
    np.testing.assert_allclose(
        jaxinfer.logits(jaxinfer.load(folder, **options), TOKENS), torch_logits(oracle, TOKENS), atol=2e-4
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "qwen3_5_moe_text", *map(slow, SPARSE)])
def test_experts_in_one_tensor_or_in_many(written, tmp_path, family):
    write_family(tmp_path, family, original_format=False)
    folders = tmp_path, written(family)[0]
    fused, separate = (jaxinfer.load(folder).params.layers[1] for folder in folders)
    assert len({frozenset(load_file(folder / "model.safetensors")) for folder in folders}) == 2
    for field in ("router", "experts_gate_up", "experts_down"):
        np.testing.assert_array_equal(getattr(fused, field), getattr(separate, field))


@pytest.mark.parametrize(
    ("family", "vision"),
    [("gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2}), ("qwen3_5", {"depth": 1, "num_heads": 2})],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog, family, vision):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = family_config(f"{family}_text").to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION | vision, tie_word_embeddings=True)
    oracle = randomize(AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(tmp_path)
    assert_equals(tmp_path, oracle)
    assert "Ignoring" not in caplog.text


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "minimax_m2", "nemotron_h"])
def test_fp8_in_blocks_as_the_largest_models_are_published(tmp_path, family):
    """The blocks do not divide every matrix, and latent attention and Qwen3-Next rearrange some matrices."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    write_family(tmp_path, family)
    rounded = load_file(tmp_path / "model.safetensors")
    stored = dict(rounded)
    for name, weight in rounded.items():
        if "proj" in name and weight.ndim == 2 and "in_proj_ba" not in name:
            scales = torch.rand(*(-(-size // 128) for size in weight.shape)) / 100 + 0.01
            by_weight = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
            stored |= {name: (weight / by_weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            rounded[name] = stored[name].float() * by_weight
    save_file(rounded, tmp_path / "model.safetensors", {"format": "pt"})
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    expected = torch_logits(oracle, TOKENS)

    (tmp_path / "model.safetensors").unlink()
    save_file(stored, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    model = jaxinfer.load(tmp_path)
    assert model.quant == "fp8"
    np.testing.assert_allclose(jaxinfer.logits(model, TOKENS), expected, atol=2e-4)


def test_gpt_oss_s_experts_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = write_family(tmp_path, "gpt_oss")
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        oracle.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_equals(tmp_path, oracle, route="xla")
    assert [jaxinfer.load(tmp_path, quant).quant for quant in (None, "int8")] == ["mxfp4", "int8+mxfp4"]


@pytest.mark.parametrize(
    ("family", "dropped", "older"),
    [
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 1e5, "rope_local_base_freq": 100, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        ("qwen2", ["layer_types"], {}),
        ("gpt_oss", ["layer_types", "attention_bias"], {"experts_per_token": 3}),
        ("qwen3_5_text", ["layer_types"], {"full_attention_interval": 2, "attn_output_gate": True}),
    ],
)
def test_older_spellings_of_a_config(caplog, family, dropped, older):
    modern = json.loads(family_config(family).to_json_string())
    spelt = {key: value for key, value in modern.items() if key not in dropped} | older
    assert read_family(spelt) == read_family(modern)
    assert not caplog.text


@pytest.mark.parametrize("family", ["mistral", "mixtral", "qwen3", "gemma3_text", "gpt_oss", "qwen3_5_moe_text"])
def test_a_key_that_is_left_out_means_what_it_does_to_transformers(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, num_hidden_layers=6)
    full = json.loads(config.to_json_string(use_diff=False))
    sizes = ("model_type", "_size", "_layers", "_heads", "_experts", "per_tok", "_head_dim", "kernel_dim")
    _, ours = read_family({key: value for key, value in full.items() if key.endswith(sizes)})
    assert ours == read_family(full)[1]
    with torch.device("meta"):
        assert count_weights(ours) == AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_theta"),
        ("gemma3_text", {"layer_types": ["full_attention"]}, "must list 2 layers"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "mamba", "mamba"]}, "mamba"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads 3"),
        ("mixtral", {"num_experts_per_tok": 9}, "only 8 experts"),
        ("qwen2", {"rope_scaling": {"rope_theta": 1}}, "rope_theta above 1"),
        ("qwen3", {"attention_bias": "yes"}, "attention_bias"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(family, change, named):
    with pytest.raises(jaxinfer.ModelError, match=named):
        read_family(json.loads(family_config(family).to_json_string()) | change)


def test_without_a_generation_config_the_tokenizer_s_end_token_ends_a_reply_too(editable):
    (editable / "generation_config.json").unlink()
    edit_json(editable / "config.json", eos_token_id=7)
    edit_json(editable / "tokenizer_config.json", eos_token="</s>")
    assert jaxinfer.load(editable).end_tokens == (7, 1)


def test_kimi_k2_is_deepseek_v3_by_another_name_and_is_saved_for_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    oracle = write_family(folder := tmp_path / "kimi", "deepseek_v3", n_group=1, topk_group=1)
    edit_json(folder / "config.json", model_type="kimi_k2", num_nextn_predict_layers=1)
    assert_equals(folder, oracle)
    jaxinfer.save(jaxinfer.load(folder), tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    np.testing.assert_allclose(torch_logits(saved, TOKENS), torch_logits(oracle, TOKENS), atol=2e-4)
