"""Checkpoints that the formats' own libraries wrote."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxinfer
from tests.checkpoints import copy_checkpoint, edit_json, edit_tensors, torch_logits, write_model
from tests.quantized import relative_error

WRITTEN = Path(__file__).parent / "written"
TOKENS = np.array([[3, 1, 4, 15, 9, 26, 5]])
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 32}


def last_logits(folder, route="xla"):
    return jaxinfer.logits(jaxinfer.load(folder, route=route), TOKENS)[0, -1]


def edit_scheme(folder, **changes):
    stated = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=stated | changes)


@pytest.mark.parametrize("name", ["gptq-4-shuffled", "gptq-4-whole-rows", "gptq-8-shuffled", "awq"])
def test_gptq_and_awq_give_the_logits_of_their_own_layers(name):
    expected = json.loads((WRITTEN / name / "expected.json").read_text())
    assert expected["tokens"] == TOKENS.tolist()
    # AutoAWQ multiplies in float16.
    assert relative_error(last_logits(WRITTEN / name), expected["logits"]) < (5e-3 if name == "awq" else 1e-5)
    assert relative_error(last_logits(WRITTEN / name, "native"), expected["logits"]) < 0.05


def error_against_writer(folder):
    expected = json.loads((folder / "expected.json").read_text())
    return relative_error(
        jaxinfer.logits(jaxinfer.load(folder, route="xla"), expected["tokens"])[0, -1], expected["logits"]
    )


@pytest.mark.parametrize("declared_in", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("quant", ["fp8", "nvfp4"])
def test_modelopt_gives_the_logits_of_its_own_rounding(tmp_path, quant, declared_in):
    folder = copy_checkpoint(WRITTEN / f"modelopt-{quant}", tmp_path)
    if declared_in == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        edit_json(folder / "config.json", drop=["quantization_config"])
    assert jaxinfer.load(folder).quant == quant
    assert error_against_writer(folder) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", sorted(Path(os.environ.get("JAXINFER_TEST_WRITTEN", WRITTEN)).glob("*/expected.json"))
)
def test_checkpoints_that_other_tools_wrote(folder):
    """See scripts/write_quantized.py. Some tools multiply in float16."""
    print(f"{folder.parent.name}: {(error := error_against_writer(folder.parent)):.1e}")
    assert error < 1e-2


def test_in_float16_a_gpu_s_products_of_codes_and_scales_do_not_overflow():
    model = jaxinfer.load(WRITTEN / "gptq-8-shuffled", dtype="float16", route="pallas-interpret")
    assert relative_error(jaxinfer.logits(model, TOKENS)[0, -1], last_logits(WRITTEN / "gptq-8-shuffled")) < 1e-2


def test_gptq_s_second_version_a_separate_config_and_empty_biases(tmp_path):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] += 0x11111111
            tensors[name.replace("qzeros", "bias")] = np.zeros(8 * tensors[name].shape[1], np.float16)

    edit_tensors(folder := copy_checkpoint(WRITTEN / "gptq-4-shuffled", tmp_path), edit)
    edit_json(folder / "config.json", drop=["quantization_config"])
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}')
    np.testing.assert_array_equal(last_logits(folder), last_logits(WRITTEN / "gptq-4-shuffled"))


@pytest.mark.parametrize(
    ("preset", "quant"),
    [
        *(("W4A16", "int4"), ("W4A16_ASYM", "int4"), ("W8A16", "int8"), ("W8A8", "int8")),
        *(("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("FP8_BLOCK", "fp8"), ("NVFP4A16", "nvfp4"), ("MXFP4A16", "mxfp4")),
    ],
)
def test_compressed_tensors_gives_the_logits_of_its_own_rounding(tmp_path, preset, quant):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, oracle = (write_model(tmp_path, **SHAPE) for _ in range(2))
    ignored = ["lm_head", "re:.*k_proj"]  # so that a stacked matrix has parts of both kinds
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignored))
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight = module.weight.data
            shape = module.weight_scale.shape
            rows, columns = shape if len(shape) == 2 else (1, 1)
            blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
            overall = generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
            bounds = blocks.amin((1, 3)).reshape(shape), blocks.amax((1, 3)).reshape(shape)
            scales, zeros = calculate_qparams(*bounds, scheme.weights, overall)
            scales = scales.bfloat16().float()  # as a bfloat16 model's are
            for key, value in (("scale", scales), ("zero_point", zeros), ("global_scale", overall)):
                if hasattr(module, f"weight_{key}"):
                    getattr(module, f"weight_{key}").data = value
            oracle.get_submodule(name).weight.data = fake_quantize(
                weight, scales, zeros, scheme.weights, global_scale=overall
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    assert jaxinfer.load(tmp_path).quant == quant
    assert relative_error(last_logits(tmp_path), torch_logits(oracle, TOKENS)[0, -1]) < 1e-4


@pytest.mark.parametrize("block", [[64, 128], None])
def test_fp8_gives_the_logits_of_transformers_own_conversion(tmp_path, block):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    oracle = write_model(tmp_path, **SHAPE)
    tensors = load_file(tmp_path / "model.safetensors")
    writer = Fp8Quantize(
        SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))
    )
    for name in [name for name in tensors if "proj" in name]:
        tensors |= writer.convert({name: tensors[name]})
        codes = tensors[name].float()
        scales = tensors[f"{name}_scale_inv"]
        oracle.get_parameter(name).data = codes * torch.kron(scales, torch.ones(block or codes.shape))
    save_file(tensors, tmp_path / "model.safetensors")
    edit_scheme(tmp_path, quant_method="fp8", activation_scheme="dynamic", weight_block_size=block)
    # The float32 scales of blocks keep 11 bits.
    assert relative_error(last_logits(tmp_path), torch_logits(oracle, TOKENS)[0, -1]) < (1e-3 if block else 1e-5)


def test_quant_rounds_only_what_the_checkpoint_left_plain():
    stored, completed = (jaxinfer.load(WRITTEN / "awq", quant).params for quant in (None, "int4"))
    assert (stored.head.dtype, completed.head.format.name) == (np.float32, "int8")
    np.testing.assert_array_equal(completed.layers[0].down.codes, stored.layers[0].down.codes)


DOWN = "model.layers.0.mlp.down_proj"
REFUSED = {
    "quant_method 'bitsandbytes'": lambda folder: edit_scheme(folder, quant_method="bitsandbytes"),
    "bits = 3": lambda folder: edit_scheme(folder, bits=3),
    "checkpoint_format = 'marlin'": lambda folder: edit_scheme(folder, checkpoint_format="marlin"),
    "groups of 16": lambda folder: edit_scheme(folder, group_size=16),
    r"scales is F16 \[2, 64\].*\[1, 64\]": lambda folder: edit_scheme(folder, group_size=64),
    "version 'gemv'": lambda folder: edit_scheme(folder, quant_method="awq", version="GEMV"),
    "transform_config": lambda folder: edit_scheme(
        folder, quant_method="compressed-tensors", transform_config={"a": 1}
    ),
    f"lacks {DOWN}.qzeros": lambda folder: edit_tensors(folder, lambda all_: all_.pop(f"{DOWN}.qzeros")),
    "32 inputs in each group": lambda folder: edit_tensors(folder, lambda all_: all_[f"{DOWN}.g_idx"].fill(0)),
    "bias, which config": lambda folder: edit_tensors(
        folder, lambda all_: all_.update({f"{DOWN}.bias": np.ones(64, "f")})
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_exactly_is_refused_by_name(tmp_path, message):
    REFUSED[message](folder := copy_checkpoint(WRITTEN / "gptq-4-shuffled", tmp_path))
    with pytest.raises(jaxinfer.ModelError, match=message):
        jaxinfer.load(folder)
