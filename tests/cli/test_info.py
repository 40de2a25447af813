import re
import shutil

import jax
import pytest
from click.testing import CliRunner

import jaxinfer
from jaxinfer.cli import info as info_command
from jaxinfer.cli.main import main
from jaxinfer.hub import Source, open_source
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.quant.arrays import quantized_bytes
from tests.checkpoints import edit_json, edit_tensors
from tests.loading.test_foreign import WRITTEN

pytestmark = pytest.mark.usefixtures("in_this_process")


def info(folder):
    result = CliRunner().invoke(main, ["info", "-m", str(folder)], catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_the_config_alone_tells_the_memory_that_loading_takes(written, tmp_path, monkeypatch, family):
    folder, oracle = written(family)
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    remote = Source("some/model", tmp_path, frozenset({"model.safetensors"}))
    monkeypatch.setattr(info_command, "open_source", lambda name: remote)
    monkeypatch.setattr(info_command, "format_bytes", str)
    status, text = info(tmp_path)
    assert status == 0
    assert f"yes, as {family}\npictures       no\nweights        {oracle.num_parameters():,}" in text

    def size(tree):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    for quant in (None, "int4"):
        model = jaxinfer.load(folder, quant, route="xla")
        assert re.search(rf"^{quant or 'float32'} +{size(model)}$", text, re.MULTILINE)
    pages, *rest = model.empty_cache(1, 1024).pools
    assert f"float32        {size(pages)}, and {size(rest)} for each sequence" in text


def test_a_model_that_does_not_run_is_told_why(editable):
    edit_json(editable / "config.json", hidden_act="relu")
    status, text = info(editable)
    assert (status, "supported      no: config.json: hidden_act = 'relu'" in text) == (1, True)


FAULTS = {
    "W4A16_AWQ": lambda index: (index / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "W4A16_AWQ"}}'
    ),
    "MLX": lambda index: edit_json(index / "config.json", quantization={"bits": 4, "group_size": 64}),
    "gemv": lambda index: (index / "quant_config.json").write_text('{"w_bit": 4, "version": "GEMV"}'),
    "symmetric": lambda index: (index / "quantize_config.json").write_text('{"bits": 8, "sym": false}'),
    "eos_token_id": lambda index: edit_json(index / "generation_config.json", eos_token_id="</s>"),
    "pickle": lambda index: (index / "model.safetensors").rename(index / "pytorch_model.bin"),
    "tokenizer": lambda index: (index / "tokenizer.json").unlink(),
    "lacks the tensor": lambda index: edit_tensors(index, lambda tensors: tensors.pop("model.norm.weight")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_loading_refuses_is_not_called_supported(editable, cause):
    FAULTS[cause](editable)
    with pytest.raises(jaxinfer.ModelError, match=cause):
        jaxinfer.LLM(editable)
    status, text = info(editable)
    assert status == 1 and re.search(f"supported +no: .*{cause}", text)


def test_a_split_that_cuts_a_stored_group_is_not_offered(editable):
    shutil.copytree(WRITTEN / "awq", editable, dirs_exist_ok=True)  # two heads, and one group of 64 inputs
    assert "splits over    1 devices" in info(editable)[1]


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "gptq", "bits": 4, "dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]},
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn"]},
        {"quant_method": "fp8", "ignored_layers": [f"model.language_model.layers.{n}.self_attn" for n in range(2)]},
    ],
)
def test_modules_that_a_quantized_checkpoint_leaves_plain_are_counted_so(editable, stated):
    def size(**settings):
        edit_json(editable / "config.json", quantization_config=settings)
        info = CheckpointInfo.read(open_source(editable))
        return info.weight_bytes(None, "float32"), info.storage.format

    whole, kind = size(quant_method=stated["quant_method"], bits=4, quant_algo="NVFP4")
    partly, _ = size(**stated)
    attention = [(160, 72), (72, 96)]
    assert partly - whole == 2 * sum(
        4 * rows * inputs - quantized_bytes(kind, rows, inputs) for rows, inputs in attention
    )
