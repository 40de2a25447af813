"""Choosing and loading a draft model."""

import json
import shutil

import pytest

from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.engine import drafter_choice, model_runner
from jaxinfer.loading import draft
from tests.checkpoints import SMOLLM, edit_json, write_byte_tokenizer, write_model
from tests.drafting import FREE, Braggart, cpu_like
from tests.generating import answers, interrupt_a_run

PROMPTS = ["Hello", "abc " * 50, [5, 6, 7] * 11]
PARAMS = [
    SamplingParams(max_tokens=40),
    SamplingParams(max_tokens=200, temperature=0.7, seed=1, top_p=0.9),  # runs into the context limit
    SamplingParams(max_tokens=30, temperature=1, seed=2, top_k=5, repetition_penalty=1.1),
]


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    monkeypatch.setattr(model_runner, "measured_costs", lambda target, small, batch: cpu_like(batch, 0.02))


@pytest.mark.slow
def test_a_draft_model_changes_no_bit_and_survives_an_interruption(tiny):
    expected = LLM(tiny, draft="none", max_batch=1).generate(PROMPTS, PARAMS)
    llm = LLM(tiny, draft=tiny, max_batch=2)
    drafted = llm.generate(PROMPTS, PARAMS)
    assert llm.draft == f"lookup + {tiny} (int8)"
    assert answers(drafted) == answers(expected)
    for one in drafted:
        assert one.token_sources.count("target") == one.stats.steps + 1 < len(one.token_ids)
        assert "model" in one.token_sources
        assert 0 < one.stats.draft_share < 1

    stream = llm.stream(PROMPTS[1], PARAMS[1])
    text = next(stream) + next(stream)
    interrupt_a_run(llm)
    rest = [(chunk, stream.source) for chunk in stream]
    assert text + "".join(chunk for chunk, _ in rest) == expected[1].text
    assert "model" in {source for _, source in rest[-40:]}


@pytest.mark.parametrize("padded_one", ["target", "draft"])
@pytest.mark.slow
def test_either_may_pad_the_vocabulary(tiny, tmp_path, padded_one):
    write_model(
        tmp_path, vocab_size=600, num_hidden_layers=1, max_position_embeddings=320 if padded_one == "target" else 20
    )
    write_byte_tokenizer(tmp_path)
    target, small = (tmp_path, tiny) if padded_one == "target" else (tiny, tmp_path)
    prompt, params = [[9, 599 if padded_one == "target" else 9]], SamplingParams(max_tokens=60, temperature=2, seed=0)
    drafted = LLM(target, draft=small, draft_quant=None).generate(prompt, params)
    assert answers(drafted) == answers(LLM(target, draft="none").generate(prompt, params))
    assert max(drafted[0].token_ids) < 258
    assert drafted[0].stats.draft_share > 0


def test_another_tokenizer_is_refused_before_any_weight_is_read(tiny, editable):
    settings = json.loads((editable / "tokenizer.json").read_text())["model"]
    settings["vocab"] |= {"a": settings["vocab"]["b"], "b": settings["vocab"]["a"]}
    edit_json(editable / "tokenizer.json", model=settings)
    with pytest.raises(ModelError, match=f"{editable} cannot draft for {tiny}.* is 'b' and 'a'"):
        LLM(tiny, draft=editable, progress=lambda *_: pytest.fail("it read weights"))
    with pytest.raises(ModelError, match=f"{SMOLLM} cannot draft for {tiny}"):
        LLM(tiny, draft=SMOLLM)
    (editable / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="no tokenizer to compare"):
        LLM(tiny, draft=editable)
    with pytest.raises(ModelError, match=r"there is no folder \./absent"):
        LLM(tiny, draft="./absent")
    with pytest.raises(ModelError, match="draft_quant 'int3'"):
        LLM(tiny, draft_quant="int3")


def test_a_renamed_special_token_is_no_difference(tiny, editable):
    path = editable / "tokenizer.json"
    path.write_text(path.read_text().replace("</s>", "<|end|>"))
    assert str(editable) in LLM(tiny, draft=editable).draft


def test_auto_takes_the_sibling_or_says_why_not(tiny, editable, monkeypatch, caplog):
    assert LLM(tiny).draft == "lookup"
    monkeypatch.setattr(draft, "_SIBLINGS", {tiny.name: str(editable)})
    assert LLM(tiny).draft == f"lookup + {editable} (int8)"
    assert LLM(tiny, draft="lookup").draft == "lookup"
    (editable / "model.safetensors").write_bytes(b"cut")
    assert LLM(tiny).draft == "lookup"
    shutil.rmtree(editable)
    assert LLM(tiny).draft == "lookup"
    assert caplog.text.count(f"lookup alone, without {editable}") == 2
    assert "there is no folder" in caplog.text


@pytest.mark.parametrize(
    ("name", "sibling"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOLLM),
        ("models/smollm2-1.7b", "HuggingFaceTB/SmolLM2-135M"),
        ("meta-llama/Meta-Llama-3-8B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
        ("meta-llama/Llama-3.3-70B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
        ("Qwen/Qwen3-32B", "Qwen/Qwen3-0.6B"),
        (SMOLLM, None),
        ("meta-llama/Llama-2-7b-hf", None),
    ],
)
def test_known_siblings(name, sibling):
    assert draft.known_sibling(name) == sibling


def test_the_draft_model_never_shortens_the_context(tiny, editable, monkeypatch, caplog):
    monkeypatch.setattr(draft, "_SIBLINGS", {tiny.name: str(editable)})
    monkeypatch.setattr("jaxinfer.engine.builder._DEFAULT_CPU_CACHE_BYTES", 200_000)
    assert LLM(tiny).context_length == LLM(tiny, draft="none").context_length < 320
    monkeypatch.setattr(drafter_choice, "free_memory", lambda devices: 250_000)
    assert LLM(tiny).draft == "lookup"
    assert "lower --cache-tokens" in caplog.text
    with pytest.raises(ModelError, match="with the draft model, a cache of 192 tokens"):
        LLM(tiny, draft=editable)


@pytest.mark.slow
def test_where_empty_places_cost_time_a_useless_drafter_gets_a_narrow_program(tiny, monkeypatch):
    monkeypatch.setattr(model_runner, "measured_costs", lambda *_: FREE)
    monkeypatch.setattr(model_runner, "measured_plain_step", lambda *_: 0.5)
    monkeypatch.setattr("jaxinfer.engine.scheduler.MAX_STEPS_PER_RUN", 1)
    run_decode, widths = model_runner.run_decode, []
    monkeypatch.setattr(
        model_runner, "run_decode", lambda *args: widths.append(len(args[4].verify) - 1) or run_decode(*args)
    )
    LLM(tiny, route="xla", draft=Braggart(0)).generate("Hello", SamplingParams(max_tokens=129, temperature=1, seed=0))
    assert 2 * widths.count(16) + widths.count(1) < 128 / 0.9
    assert 16 in widths[64:]
