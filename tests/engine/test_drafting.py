"""Choosing and loading a draft model."""

import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.engine import draft_policy, drafter_choice
from jaxinfer.loading import draft
from jaxinfer.spec.draft_model import ModelDrafter
from tests.checkpoints import BYTE_TOKENS, SMOLLM, edit_json, edit_tensors, write_byte_tokenizer, write_model
from tests.drafting import FREE, Braggart, cpu_like
from tests.generating import answers, interrupt_a_run, record_runs

PROMPTS = ["Hello", "abc " * 50, [5, 6, 7] * 11]
PARAMS = [
    SamplingParams(max_tokens=40),
    SamplingParams(max_tokens=200, temperature=0.7, seed=1, top_p=0.9),  # runs into the context limit
    SamplingParams(max_tokens=30, temperature=1, seed=2, top_k=5, repetition_penalty=1.1),
]


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", lambda target, small, batch, _: cpu_like(batch, 0.02))


def test_a_draft_model_changes_no_bit_and_survives_an_interruption(tiny):
    expected = LLM(tiny, draft="none", max_batch=1).generate(PROMPTS, PARAMS)
    llm = LLM(tiny, draft=tiny, max_batch=2)
    drafted = llm.generate(PROMPTS, PARAMS)
    assert llm.draft == f"lookup + {tiny} (int8)"
    assert answers(drafted) == answers(expected)
    for completion in drafted:
        assert completion.token_sources.count("target") == completion.stats.steps + 1 < len(completion.token_ids)
        assert "model" in completion.token_sources
        assert 0 < completion.stats.draft_share < 1

    stream = llm.stream(PROMPTS[1], PARAMS[1])
    text = next(stream) + next(stream)
    interrupt_a_run(llm)
    rest = [(chunk, stream.source) for chunk in stream]
    assert text + "".join(chunk for chunk, _ in rest) == expected[1].text
    assert "model" in {source for _, source in rest[-40:]}


@pytest.mark.parametrize("padded_one", ["target", "draft"])
@pytest.mark.first_case_in_ci
def test_the_target_or_the_draft_model_may_pad_its_vocabulary(tiny, tmp_path, padded_one):
    write_model(
        tmp_path, vocab_size=600, num_hidden_layers=1, max_position_embeddings=320 if padded_one == "target" else 20
    )
    write_byte_tokenizer(tmp_path)
    target, small = (tmp_path, tiny) if padded_one == "target" else (tiny, tmp_path)
    prompt = [[9, 599 if padded_one == "target" else 9]]
    params = SamplingParams(max_tokens=60, temperature=2, seed=0)
    drafted = LLM(target, draft=small, draft_quant=None).generate(prompt, params)
    assert answers(drafted) == answers(LLM(target, draft="none").generate(prompt, params))
    assert max(drafted[0].token_ids) < 258
    assert drafted[0].stats.draft_share > 0


def test_a_model_with_another_tokenizer_drafts_and_changes_no_bit(tiny, editable):
    """It is the target itself, with its vocabulary in another order."""
    settings = json.loads((editable / "tokenizer.json").read_text())["model"]
    order = np.array([0, 1, *np.random.default_rng(0).permutation(np.arange(2, BYTE_TOKENS))])
    vocab = {piece: int(np.argsort(order)[token]) for piece, token in settings["vocab"].items()}
    edit_json(editable / "tokenizer.json", model=settings | {"vocab": vocab})
    tables = "model.embed_tokens.weight", "lm_head.weight"
    edit_tensors(editable, lambda tensors: tensors.update({name: tensors[name][order] for name in tables}))
    assert_drafts_well(tiny, LLM(tiny, draft=editable, max_batch=2))


def test_a_model_drafts_for_itself_with_no_cache_and_follows_new_weights(tiny):
    llm = LLM(tiny, draft="self", max_batch=2)
    assert (llm.draft, llm.cache_bytes) == ("lookup + itself (int4)", LLM(tiny, max_batch=2).cache_bytes)
    assert_drafts_well(tiny, llm)
    old = llm.model.params
    llm.update_params(replace(jax.tree.map(jnp.copy, old), head=old.head[::-1]))
    for leaf in jax.tree.leaves(old):
        leaf.delete()
    assert tokens_a_step(llm.generate(PROMPTS[:2], PARAMS[:2])[1]) > 1.4
    with pytest.raises(ModelError, match="only an unquantized model"):
        LLM(tiny, quant="int8", draft="self")


def assert_drafts_well(tiny, llm):
    drafted = llm.generate(PROMPTS[:2], PARAMS[:2])
    assert answers(drafted) == answers(LLM(tiny, draft="none", max_batch=2).generate(PROMPTS[:2], PARAMS[:2]))
    assert tokens_a_step(drafted[1]) > 1.4


def tokens_a_step(completion):
    """Which source is credited with a guess varies with the runs' lengths. A useless model leaves this under 1.2."""
    return len(completion.token_ids) / completion.stats.steps


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("drafter", ["self", SMOLLM])
def test_self_and_cross_tokenizer_drafting_change_no_bit_under_a_grammar_in_a_small_cache(tiny, drafter):
    params = [*PARAMS, SamplingParams(max_tokens=60, temperature=1, seed=3, regex="(ab|cd)(Forced[x-z]{5}){9}")]
    expected = LLM(tiny, draft="none", max_batch=1).generate([*PROMPTS, "Go"], params)
    llm = LLM(tiny, draft=drafter, max_batch=4, cache_tokens=320)
    assert answers(llm.generate([*PROMPTS, "Go"], params)) == answers(expected)


@pytest.mark.parametrize(
    ("general", "copy", "chosen"), [(0.05, 0.4, "general"), (0.5, 0.1, "itself"), (0.9, 0.9, "lookup")]
)
def test_with_no_sibling_auto_goes_by_measured_speed(tiny, editable, monkeypatch, general, copy, chosen):
    def costs(target, small, batch):
        return cpu_like(batch, copy if small and small.quant == "int4" else general)

    monkeypatch.setattr(drafter_choice, "measured_costs", costs)
    monkeypatch.setattr(drafter_choice, "GENERAL_DRAFT_MODEL", str(editable))
    monkeypatch.setattr(draft, "FEWEST_WEIGHTS_FOR_GENERAL_MODEL", 1)
    names = {"general": f"lookup + {editable} (int8)", "itself": "lookup + itself (int4)", "lookup": "lookup"}
    assert LLM(tiny).draft == names[chosen]
    monkeypatch.setattr(drafter_choice, "free_memory", lambda devices: 0)
    assert LLM(tiny).draft == "lookup"


def test_a_draft_model_that_cannot_be_used_is_refused_before_any_weight_is_read(tiny, editable):
    (editable / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="no tokenizer to compare"):
        LLM(tiny, draft=editable, progress=lambda *_: pytest.fail("it read weights"))
    with pytest.raises(ModelError, match="has no MTP head"):
        LLM(tiny, draft="mtp")
    with pytest.raises(ModelError, match=r"there is no folder \./absent"):
        LLM(tiny, draft="./absent")
    with pytest.raises(ModelError, match="draft_quant 'int3'"):
        LLM(tiny, draft_quant="int3")


def test_a_renamed_special_token_is_no_difference(tiny, editable):
    path = editable / "tokenizer.json"
    path.write_text(path.read_text().replace("</s>", "<|end|>"))
    assert isinstance(LLM(tiny, draft=editable).drafter, ModelDrafter)


def test_auto_takes_the_sibling_or_says_why_not(tiny, editable, monkeypatch, caplog):
    assert LLM(tiny).draft == "lookup"
    monkeypatch.setattr(draft, "_SIBLINGS", {tiny.name: str(editable)})
    assert LLM(tiny).draft == f"lookup + {editable} (int8)"
    assert LLM(tiny, draft="lookup").draft == "lookup"
    (editable / "model.safetensors").write_bytes(b"cut")
    assert LLM(tiny).draft == "lookup"
    shutil.rmtree(editable)
    assert LLM(tiny).draft == "lookup"
    assert caplog.text.count(f"Drafting without {editable}") == 2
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
def test_a_model_s_smaller_sibling_is_found_by_name(name, sibling):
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


def test_where_empty_places_cost_time_a_useless_drafter_gets_a_narrow_program(tiny, monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", lambda *_: FREE)
    monkeypatch.setattr(draft_policy, "measured_plain_step", lambda *_: 0.5)
    monkeypatch.setattr("jaxinfer.engine.scheduler.MAX_STEPS_PER_RUN", 1)
    widths = record_runs(monkeypatch, "decode", lambda batch, costs, steps: costs.tree_nodes(1))
    LLM(tiny, route="xla", draft=Braggart(0)).generate("Hello", SamplingParams(max_tokens=129, temperature=1, seed=0))
    assert 2 * widths.count(16) + widths.count(1) < 128 / 0.9
    assert 16 in widths[64:]
