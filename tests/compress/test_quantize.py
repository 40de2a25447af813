import json

import numpy as np
import pytest

import jaxinfer
from jaxinfer.evals.quality import divergence, predict
from tests.checkpoints import edit_tensors, write_byte_tokenizer, write_model
from tests.families import SETTINGS, UPSET_BY_ROUNDING, write_family
from tests.marks import slow_unless

TEXT = "The quick brown fox jumps over the lazy dog, and then sleeps until the rain has stopped. " * 12
WINDOWS = np.random.default_rng(0).integers(66, 92, (2, 64))  # letters
ALL_PICKED = {"num_experts_per_tok": 8, "indexer_budget": 4096}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model in which a few inputs of every matrix are large, and a text for it."""
    folder = tmp_path_factory.mktemp("uneven")
    write_model(folder, hidden_size=64, intermediate_size=64, num_attention_heads=4, initializer_range=0.08)
    write_byte_tokenizer(folder)

    def enlarge(tensors):
        for name, value in tensors.items():
            if "layernorm" in name or "v_proj" in name or "up_proj" in name:
                value[::16] *= 12
            if value.ndim == 2 and "layers" in name:
                value[:, ::16] /= 12

    edit_tensors(folder, enlarge)
    (folder / "text.txt").write_text(TEXT)
    return folder


def kl(folder, quantized):
    return divergence(*(predict(model, WINDOWS) for model in (jaxinfer.load(folder), quantized))).kl


@pytest.mark.parametrize(
    ("quant", "method", "share"),
    [("int4", "gptq", 1), ("int4", "awq", 0.5), ("int4", "awq+gptq", 0.5), ("int8", "smoothquant", 0.5)],
)
def test_calibration_beats_rounding(uneven, tmp_path, quant, method, share):
    stages = []
    options = {"data": uneven / "text.txt", "calibration_tokens": 640, "progress": lambda *step: stages.append(step)}
    made = jaxinfer.quantize(uneven, tmp_path, quant=quant, method=method, **options)
    assert kl(uneven, jaxinfer.load(tmp_path)) < share * kl(uneven, jaxinfer.load(uneven, quant))
    assert stages == [("Quantizing", layer, 2) for layer in range(3)]
    assert made == json.loads((tmp_path / "jaxinfer.json").read_text())["made"]
    assert (made["method"], made["calibration"]["tokens"]) == (method, 640)


def test_by_default_four_bits_calibrate_on_the_model_s_own_text(uneven, tmp_path):
    made = jaxinfer.quantize(uneven, tmp_path, calibration_tokens=640)
    assert (made["method"], made["calibration"]["text"]) == ("awq+gptq", "written by the model")
    assert kl(uneven, jaxinfer.load(tmp_path)) < 0.5 * kl(uneven, jaxinfer.load(uneven, "int4"))


@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        ({"method": "gptq"}, "Too short.", "has 10 tokens"),
        ({"method": "gptq"}, '{"text": "a"}\n{"body": "b"}', 'line 2: expected .* or "text"'),
        ({"method": "rtn"}, TEXT, "rtn uses no data"),
        ({"method": "magic"}, TEXT, "unknown method 'magic'"),
        ({"quant": "int3"}, TEXT, "unknown quant 'int3'"),
        ({"method": "awq", "calibration_tokens": 3}, TEXT, "at least 128"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named_and_leaves_nothing(tiny, tmp_path, options, text, message):
    (tmp_path / "data").write_text(text)
    with pytest.raises(jaxinfer.JaxinferError, match=message):
        jaxinfer.quantize(tiny, tmp_path / "out", data=tmp_path / "data", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_weight_that_is_not_finite_is_named(editable, tmp_path):
    edit_tensors(editable, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].put(5, np.inf))
    with pytest.raises(jaxinfer.ModelError, match=r"layer_1_gate_up .* not finite"):
        jaxinfer.quantize(editable, tmp_path / "out", method="rtn")


@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param(family, method, marks=slow_unless((family, method) == ("gpt_oss", "awq")))
        for family in SETTINGS
        for method in ("awq", "gptq")
    ],
)
def test_every_family_calibrates_and_loads_again(tmp_path, request, family, method):
    """At int8, where rounding is too fine to hide a factor that went to the wrong place."""
    # Every expert and every key is picked, or rounding would flip the picks.
    smooth = {key: count for key, count in ALL_PICKED.items() if key in SETTINGS[family]}
    write_family(folder := tmp_path / "model", family, **smooth)
    (tmp_path / "text.txt").write_text(TEXT)
    options = {"quant": "int8", "method": method, "data": tmp_path / "text.txt", "calibration_tokens": 512}
    jaxinfer.quantize(folder, tmp_path / "out", **options)
    if family == "qwen3_next":
        request.applymarker(pytest.mark.xfail(reason=UPSET_BY_ROUNDING[family]))
    assert kl(folder, jaxinfer.load(tmp_path / "out", route="xla")) < 0.01
