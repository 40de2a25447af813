"""Each further family that reads pictures gives transformers' tokens, and keeps them under the engine's features."""

import copy
import functools
import json
import pickle
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, ModelError, RequestError, SamplingParams
from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.engine import scheduler
from tests.checkpoints import copy_checkpoint
from tests.loading import llama_cpp
from tests.vision import Oracle, answers, assert_as_oracle, message, noise
from tests.vision_families import FAMILIES, write_vision_family

PARAMS = SamplingParams(max_tokens=6)
FIRST_TURN = [message("a" * 40, noise(50, 70), "What?")]
SECOND_TURN = [*FIRST_TURN, message("b", role="assistant"), message(noise(200, 90), "c" * 50)]
CONVERSATIONS = [
    FIRST_TURN,
    SECOND_TURN,
    [message("a" * 100, noise(300, 2), noise(3, 500), " and ", noise(1, 1), "d" * 60)],
]


def in_ci(*names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a family's folder, its oracle, and its plainest engine."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        oracle = write_vision_family(folder, family)
        return folder, oracle, LLM(folder, draft="none", max_batch=1, prefix_cache=False)

    return write


@pytest.mark.parametrize("family", in_ci("qwen3_vl", "gemma4_moe"))
def test_the_prompt_and_the_reply_are_those_of_transformers(written, family):
    _, oracle, llm = written(family)
    for conversation in CONVERSATIONS:
        assert_as_oracle(llm.chat(conversation, PARAMS), oracle.reply(conversation, 6))


@pytest.mark.parametrize("family", in_ci("gemma3"))
def test_on_the_xla_route_and_after_saving(written, tmp_path, family):
    folder, oracle, _ = written(family)
    jaxinfer.save(jaxinfer.load(folder), tmp_path)
    expected = oracle.reply(SECOND_TURN, 6)
    assert Oracle.open(tmp_path, oracle.processor).reply(SECOND_TURN, 6)[:2] == expected[:2]
    assert_as_oracle(LLM(tmp_path, draft="none", route="xla").chat(SECOND_TURN, PARAMS), expected)


@pytest.mark.parametrize("family", in_ci("gemma4_moe"))
def test_a_later_turn_reuses_the_cache_and_has_the_same_bits(written, family):
    folder, _, llm = written(family)
    caching = LLM(folder, draft="none", max_batch=1)
    replies = [caching.chat(turn, PARAMS) for turn in (FIRST_TURN, SECOND_TURN, SECOND_TURN)]
    assert answers(replies) == answers(llm.generate([FIRST_TURN, SECOND_TURN, SECOND_TURN], PARAMS))
    assert replies[1].stats.cached_tokens >= 32
    assert replies[2].stats.cached_tokens > len(replies[2].prompt_token_ids) - 50


@pytest.mark.parametrize("family", in_ci("qwen3_vl"))
def test_drafting_mixed_passes_and_preemption_change_no_token(written, monkeypatch, family):
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 1)  # or the machine's load would decide who overlaps
    monkeypatch.setattr(scheduler, "_SECONDS_PER_CHUNK", 1e9)
    folder, _, llm = written(family)
    params = SamplingParams(max_tokens=150, temperature=0.8, seed=1)
    conversations = [*CONVERSATIONS, [message(noise(9, 9), "?")], [message("No picture.")]]
    expected = answers(llm.generate(conversations, params))
    monkeypatch.setattr(NativeRoute, "traits", replace(llm.model.route.traits, mixes_passes=True))
    crowded = LLM(folder, draft="lookup", max_batch=4, cache_tokens=512)
    assert answers(crowded.generate(conversations, params)) == expected
    assert crowded.engine.scheduler.preemptions


@pytest.mark.parametrize("family", in_ci())
def test_quantize_keeps_the_tower_and_a_draft_model_changes_no_token(written, tmp_path, family):
    folder, _, llm = written(family)
    jaxinfer.quantize(llm.model, tmp_path, quant="int8")
    expected = LLM(folder, quant="int8", draft="none").chat(SECOND_TURN, PARAMS)
    assert answers([LLM(tmp_path, draft=folder).chat(SECOND_TURN, PARAMS)]) == answers([expected])


def test_a_tower_that_cannot_run_leaves_the_language_model_usable(written, tmp_path):
    original, _, llm = written("qwen3_vl")
    folder = copy_checkpoint(original, tmp_path)
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"merge_size": 3}))
    misfit = LLM(folder, draft="none", max_batch=1)
    assert answers(misfit.generate("a", PARAMS)) == answers(llm.generate("a", PARAMS))
    with pytest.raises(ModelError, match="merge_size does not fit"):
        misfit.chat(FIRST_TURN)
    settings.unlink()
    assert not LLM(folder, draft="none").reads_pictures
    with pytest.raises(RequestError, match="has 201 by 1 pixels"):
        llm.chat([message(noise(201, 1))])


def test_max_picture_tokens_scales_a_picture_down(written):
    folder, oracle, _ = written("qwen3_vl")
    llm = LLM(folder, draft="none", max_picture_tokens=12)
    prompt = llm.engine.inputs.request([message(noise(400, 300))], PARAMS).tokens
    assert prompt.count(oracle.processor.image_token_id) == 12


_NEEDS_REAL_TEMPLATE = pytest.mark.slow, pytest.mark.skipif(not llama_cpp.SOURCE, reason="no JAXINFER_TEST_LLAMA_CPP")
_TEXT_OF_RESULTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' and m.role == 'user' else part.text }}{% endfor %}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("family", "real_template"),
    [
        ("gemma4_moe", None),
        pytest.param("gemma4_moe", "google-gemma-4-31B-it", marks=_NEEDS_REAL_TEMPLATE),
        pytest.param("qwen3_5", "Qwen3.5-4B", marks=_NEEDS_REAL_TEMPLATE),
    ],
)
def test_a_picture_in_a_tool_s_result_is_shown(written, family, real_template):
    template = _TEXT_OF_RESULTS
    if real_template:
        template = Path(llama_cpp.SOURCE, "models", "templates", f"{real_template}.jinja").read_text()
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
    conversation = [
        message(noise(20, 20), "a"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        message("b", noise(30, 10), role="tool") | {"tool_call_id": "1"},
    ]
    llm = LLM(written(family)[0], draft="none", chat_template=template)
    assert len(llm.engine.inputs.request(conversation, PARAMS).pictures) == 2


def test_a_model_with_a_tower_is_copied_and_compared_as_any_other(written, tmp_path):
    folder, *_ = written("qwen3_vl")
    model = jaxinfer.load(folder, route="xla")
    other = jaxinfer.load(copy_checkpoint(folder, tmp_path), route="xla")
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(twin) == jax.tree.structure(model)
        np.testing.assert_equal(dict(twin.files.tower.arrays()), dict(model.files.tower.arrays()))


@pytest.mark.slow
def test_a_student_does_not_get_its_teacher_s_tower(written, tmp_path):
    (data := tmp_path / "data.txt").write_text("".join(f"What is {n}?\n" for n in range(20)))
    training = jaxinfer.Training(steps=1, width=64, reply_tokens=4)
    jaxinfer.distill_student(written("qwen3_vl")[0], data, tmp_path / "student", layers=1, training=training)
    assert not LLM(tmp_path / "student", draft="none").reads_pictures
