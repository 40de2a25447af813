"""Every family with the rest of the engine: drafting, batching, formats, preemption and both caches."""

import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.decode.budget import Costs
from jaxinfer.engine import draft_policy, scheduler
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.evals.quality import divergence, predict
from tests.checkpoints import torch_logits
from tests.drafting import free_costs
from tests.families import SETTINGS, UPSET_BY_ROUNDING, write_family
from tests.generating import answers

START = "A start that all of these prompts have in common, and that fills pages. "
PROMPTS = [f"{START}{n} is where they part, and then each goes on for a while" for n in range(4)]
PARAMS = [SamplingParams(max_tokens=70, temperature=0.3 * n, seed=n) for n in range(4)]


@pytest.fixture(autouse=True)
def drafting_is_free(monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", free_costs)
    monkeypatch.setattr(Costs, "assumed", free_costs)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", SETTINGS)
def test_drafted_batched_preempted_from_memory_and_from_disk(written, tmp_path, monkeypatch, family):
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 1)  # or the machine's load would decide who overlaps
    monkeypatch.setattr(scheduler, "_SECONDS_PER_CHUNK", 1e9)
    folder, _ = written(family)
    options = {"quant": "int8", "dtype": "bfloat16", "cache_tokens": 288, "max_batch": 2}
    expected = answers(
        LLM(folder, **options | {"max_batch": 1}, draft="none", prefix_cache=False).generate(PROMPTS, PARAMS)
    )

    def first_reply(llm):
        (reply,) = llm.generate(PROMPTS[0], PARAMS[0])
        llm.engine.scheduler.cache.offloader.folder.flush()
        assert answers([reply]) == expected[:1]
        return reply

    llm = LLM(folder, **options, draft=folder, cache_dir=tmp_path)
    cold = first_reply(llm)
    warm = first_reply(llm)
    assert answers(llm.generate(PROMPTS, PARAMS)) == expected
    assert llm.engine.scheduler.preemptions > 0
    restarted = first_reply(LLM(folder, **options, draft=folder, cache_dir=tmp_path))
    assert [reply.stats.cached_tokens for reply in (cold, warm, restarted)] == [0, 112, 112]
    # The draft model is the target's twin, so this shows that its state is right too.
    assert all(reply.stats.accepted_by_depth[0] > 0.9 * reply.stats.steps for reply in (cold, warm, restarted))


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("damage", ["-slot.page", "[0-9a-f].page"])
def test_a_damaged_snapshot_of_a_hybrid_costs_no_answer(written, tmp_path, caplog, damage):
    def reply():
        llm = LLM(written("qwen3_5_text")[0], draft="none", cache_dir=tmp_path)
        (reply,) = llm.generate(PROMPTS[0], PARAMS[0])
        llm.engine.scheduler.cache.offloader.folder.flush()
        return reply.logprobs, reply.stats.cached_tokens

    expected, _ = reply()
    victim = min(tmp_path.rglob(f"*{damage}"))
    victim.write_bytes(victim.read_bytes()[:-1])
    assert [reply(), reply()] == [(expected, 0), (expected, 112)]
    assert "is damaged" in caplog.text


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize(
    ("quant", "kv_dtype", "kl"),
    [("int8", "int8", 0.02), ("fp8", "fp8", 0.2), ("int4", None, 0.5), ("nvfp4", None, 0.5), ("mxfp4", None, 0.6)],
)
def test_each_format_stays_near_transformers_and_drafting_changes_nothing(
    written, request, family, quant, kv_dtype, kl
):
    folder, oracle = written(family)
    model = jaxinfer.load(folder, quant, kv_dtype=kv_dtype)
    tokens = np.tile(np.arange(40, 60), (1, 3))
    ours = predict(model, tokens)
    theirs = torch_logits(oracle, tokens)[:, 30:, : model.unpadded_vocab_size]
    theirs -= np.log(np.exp(theirs).sum(axis=-1, keepdims=True))
    plain, drafted = (jaxinfer.generate(model, tokens, [60], max_tokens=40, draft=draft) for draft in ("none", model))
    np.testing.assert_array_equal(plain.logprobs, drafted.logprobs)
    assert drafted.steps[0] < plain.steps[0]
    if quant == "int8" and family in UPSET_BY_ROUNDING:
        request.applymarker(pytest.mark.xfail(reason=UPSET_BY_ROUNDING[family]))
    assert divergence(ours._replace(logprobs=theirs), ours).kl < kl


def test_windows_keep_a_fixed_amount_however_long_the_context(written):
    layout = jaxinfer.load(written("gemma3_text")[0]).cache_layout
    one_layer = 2 * 2 * 32 * 4  # keys and values, of two heads padded to 32, in float32
    assert (layout.bytes_per_token, layout.bytes_per_slot) == (one_layer, 32 * one_layer)
    assert jaxinfer.load(written("mistral")[0]).cache_layout.bytes_per_token == 0


@pytest.mark.parametrize("route", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_prefill_needs_no_more_working_memory_for_a_longer_context(tmp_path, route):
    write_family(tmp_path, "qwen3_5_moe_text", max_position_embeddings=32_768)
    sizes = []
    for tokens in (2048, 20_480):
        programs = LLM(tmp_path, draft="none", route=route, cache_tokens=tokens).engine.runner.programs
        sizes.append(programs.get(ProgramKey("prefill", 1, tokens, 128)).memory_analysis().temp_size_in_bytes)
    assert sizes[1] - sizes[0] < 16 * (20_480 - 2048)  # a few numbers for each token
