"""Models that leave for transformers, and models that are handed over in memory."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxinfer
from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.loading import export
from tests.checkpoints import edit_json, torch_logits
from tests.families import SETTINGS, write_family
from tests.generating import answers
from tests.marks import slow_unless

TOKENS = np.random.default_rng(0).integers(2, 258, (2, 30))
PARAMS = SamplingParams(max_tokens=8)


def changed(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.numpy.asarray(x * rng.uniform(0.8, 1.2, x.shape).astype(np.float32)), model)


def in_transformers(folder):
    options = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values())
    return torch_logits(model.eval(), TOKENS)


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=slow_unless(family == "gpt_oss")) for family in SETTINGS]
)
def test_a_trained_model_opens_in_transformers_and_here(written, family, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_FILE_BYTES", 200_000)
    model = changed(jaxinfer.load(written(family)[0]))
    jaxinfer.save(model, tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    expected = jaxinfer.logits(model, TOKENS)
    np.testing.assert_allclose(in_transformers(tmp_path), expected, atol=1e-3)
    np.testing.assert_allclose(jaxinfer.logits(jaxinfer.load(tmp_path), TOKENS), expected, atol=1e-4)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "gemma4_small"])
def test_of_a_multimodal_model_the_language_model_is_saved(tmp_path, family):
    expected = torch_logits(write_family(tmp_path / "whole", family), TOKENS)
    text = json.loads((path := tmp_path / "whole/config.json").read_text())
    outer = {"model_type": text["model_type"].removesuffix("_text"), "vision_config": {"depth": 1}}
    path.write_text(json.dumps(outer | {"text_config": text}))
    jaxinfer.save(jaxinfer.load(tmp_path / "whole"), tmp_path / "text")
    np.testing.assert_allclose(in_transformers(tmp_path / "text"), expected, atol=1e-4)


def test_a_student_and_a_gguf_file_are_saved_too(tiny, tmp_path):
    (data := tmp_path / "data.txt").write_text("".join(f"What is {n} and {n}?\n" for n in range(20)))
    training = jaxinfer.Training(steps=2, width=64, reply_tokens=8)
    jaxinfer.distill_student(tiny, data, tmp_path / "student", layers=1, training=training)
    for index, source in enumerate([tmp_path / "student", "tests/loading/written/gguf/llama.gguf"]):
        jaxinfer.save(model := jaxinfer.load(source, route="xla"), tmp_path / str(index))
        np.testing.assert_allclose(in_transformers(tmp_path / str(index)), jaxinfer.logits(model, TOKENS), atol=1e-3)


def test_saving_needs_no_source_and_replaces_only_its_own_files(editable, tmp_path):
    edit_json(editable / "config.json", _name_or_path=str(editable))
    model = jaxinfer.load(editable)
    out = tmp_path / "out"
    with pytest.raises(ModelError, match="never replaced"):
        jaxinfer.save(model, editable, overwrite=True)
    shutil.rmtree(editable)
    jaxinfer.save(model, out, dtype="bfloat16")
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    messages = [{"role": "user", "content": "Hi"}]
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == LLM(model, draft="none").tokenizer.encode_chat(messages)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())

    with pytest.raises(ModelError, match="overwrite=True"):
        jaxinfer.save(model, out)
    jaxinfer.save(model, out, overwrite=True)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32
    (out / "notes.txt").write_text("mine")
    edit_json(out / "generation_config.json", top_k=3)
    with pytest.raises(ModelError, match=r"would delete generation_config.json, notes.txt"):
        jaxinfer.save(model, out, overwrite=True)
    with pytest.raises(ModelError, match="being traced"):
        jax.jit(lambda model: jaxinfer.save(model, tmp_path / "traced"))(model)
    assert not (tmp_path / "traced").exists()


def test_a_model_in_memory_is_served_and_quantized_as_its_folder_would_be(model, tmp_path):
    jaxinfer.save(trained := changed(model), saved := tmp_path / "saved")
    jaxinfer.quantize(trained, tmp_path / "int8", quant="int8")
    assert LLM(trained, draft="none").model.params.embedding is trained.params.embedding
    llms = [LLM(folder, quant="int8", draft="none", max_batch=1) for folder in (saved, trained, tmp_path / "int8")]
    expected, *others = (answers(llm.generate("Hello", PARAMS)) for llm in llms)
    assert others == [expected] * 2
    assert LLM(llms[0].model, max_model_len=50, draft="none").context_length == 50
    with pytest.raises(ModelError, match="already int8"):
        LLM(llms[0].model, quant="int4")
    with pytest.raises(ModelError, match=r"no config.json or tokenizer"):
        LLM(replace(model, files=None))
    with pytest.raises(ModelError, match="a hub name or a folder, not Params"):
        LLM(model.params)


def test_a_model_in_memory_is_evaluated_and_calibrated(model, oracle, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox. " * 16)
    (problems := tmp_path / "problems.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 123456"}')
    result = jaxinfer.evaluate(changed(model), baseline=model, text=text, gsm8k=problems, recall_lengths=[300])
    ids = torch.tensor(LLM(model, draft="none").tokenizer.encode(text.read_text())[:320])
    loss = torch.nn.functional.cross_entropy(oracle(ids[None]).logits[0, 160:-1], ids[161:])
    assert result.baseline_perplexity == pytest.approx(float(loss.exp().detach()), rel=1e-3)
    assert result.kl > 0.01 and result.perplexity != result.baseline_perplexity
    assert (result.gsm8k, result.recall) == (0, 0)

    jaxinfer.quantize(model, tmp_path / "int4", calibration_tokens=256)
    assert 0 < jaxinfer.evaluate(jaxinfer.load(tmp_path / "int4"), baseline=model, windows=1).kl < 0.5


def test_a_model_prints_in_a_few_lines_that_still_tell_configs_apart(written):
    model = jaxinfer.load(written("gpt_oss")[0])
    printed = f"{model}\n{model.config}\n{model.params}"
    assert len(printed) < 600 and "1 x attention (4 heads of 16, 2 for keys, window 3) + 3 of 8 experts" in printed
    assert repr(replace(model.config, norm_epsilon=1.0)) != repr(model.config)


def with_first_layer(model, **weights):
    first, *others = model.params.layers
    return replace(model, params=replace(model.params, layers=(replace(first, **weights), *others)))


def test_a_weight_that_the_config_has_no_place_for_is_never_dropped(tiny, model, tmp_path):
    biased = with_first_layer(model, attention_out_bias=np.ones(model.config.hidden_size, np.float32))
    lora = jaxinfer.new_lora(model, jax.random.key(0))
    for use in (
        lambda: jaxinfer.save(biased, tmp_path / "out"),
        lambda: jaxinfer.LLM(biased, draft="none").update_params(biased),
        lambda: jaxinfer.LLM(biased, quant="int8"),
        lambda: jaxinfer.merge_lora(biased, lora),
    ):
        with pytest.raises(ModelError, match=r"layers\[0\].attention_out_bias, for which the model's config has no"):
            use()


@pytest.mark.parametrize(("value", "message"), [(1e6, "1e.06, which is past the range of float16"), (np.nan, "NaN")])
def test_a_weight_that_would_not_be_finite_is_not_saved(model, tmp_path, value, message):
    broken = with_first_layer(model, down=model.params.layers[0].down.at[0, 0].set(value))
    with pytest.raises(ModelError, match=f"layers.0.mlp.down_proj.weight holds {message}"):
        jaxinfer.save(broken, tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()


def test_weights_past_the_range_of_float16_are_not_loaded_or_updated_in_it(tiny, model):
    large = with_first_layer(model, down=model.params.layers[0].down.at[0, 0].set(1e6))
    with pytest.raises(ModelError, match=r"layers\[0\].down has values past the range of float16"):
        jaxinfer.LLM(tiny, dtype="float16", draft="none").update_params(large.params)
    with pytest.raises(ModelError, match=r"layers\[0\].down has values past the range of float16"):
        jaxinfer.LLM(large, dtype="float16")
