"""An engine that serves several adapters in one batch."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer import LLM, ModelError, RequestError, SamplingParams
from jaxinfer.engine import draft_policy
from tests.adapters import random_lora, write_adapter
from tests.drafting import cpu_like
from tests.generating import answers, record_runs, set_traits

PROMPT = "A prompt that fills some pages of the cache, " * 2
PARAMS = [SamplingParams(max_tokens=30, presence_penalty=-3, lora=name) for name in ("a", None, "b", "c")]


@pytest.fixture(scope="module")
def loras(model):
    return {
        "a": random_lora(model, 1),
        "b": random_lora(model, 2, 2, targets=["v_proj", "lm_head"]),
        "c": random_lora(model, 3),
    }


@pytest.fixture(scope="module")
def llm(tiny, loras):
    return LLM(tiny, loras=loras, max_loras=4, max_batch=4)


@pytest.fixture(scope="module")
def alone(llm):
    completions = [llm.generate(PROMPT, params)[0] for params in PARAMS]
    assert [completion.stats.cached_tokens for completion in completions] == [0] * 4  # no adapter took another's pages
    assert len({completion.text for completion in completions}) == 4
    return completions


def test_a_mixed_batch_gives_each_request_what_it_gets_alone(tiny, llm, alone):
    together = llm.generate([PROMPT] * 4, PARAMS)
    assert answers(together) == answers(alone)
    assert all(completion.stats.cached_tokens == 80 and completion.stats.steps < 29 for completion in together)
    assert answers(LLM(tiny, max_batch=4).generate(PROMPT, PARAMS[1])) == answers(alone[1:2])


def test_changing_adapters_compiles_nothing_and_says_which_weights_made_each_token(
    tiny, llm, loras, alone, compilations, tmp_path, monkeypatch
):
    oracle = write_adapter(tiny, tmp_path)
    params = SamplingParams(max_tokens=40, lora="d")
    llm.set_lora("d", loras["a"])
    stream = llm.stream(PROMPT, params)
    first = llm.weights_version
    llm.engine.step()  # the prompt, which gives the first token
    llm.set_lora("d", tmp_path)
    "".join(stream)
    again = llm.generate(PROMPT, replace(PARAMS[0], lora="a"))
    assert not compilations
    assert answers(again) == answers(alone[:1]) and again[0].stats.cached_tokens == 80

    reply = stream.completion
    old = reply.weights_versions.count(first)
    assert 0 < old < 40 and reply.weights_versions == [first] * old + [first + 1] * (40 - old)
    start = torch.tensor([reply.prompt_token_ids + reply.token_ids[:old]])
    assert oracle.generate(start, max_new_tokens=40 - old)[0, -(40 - old) :].tolist() == reply.token_ids[old:]
    assert llm.score([reply.token_ids], after=PROMPT, lora="d")[0][old:] == reply.logprobs[old:]


def test_a_batch_with_no_adapter_runs_the_program_that_has_none(llm, alone, monkeypatch):
    seen = record_runs(monkeypatch, "decode", lambda batch, *_: batch.adapters)
    llm.generate(PROMPT, PARAMS[1])
    assert seen and set(seen) == {None}


def test_a_bad_adapter_gets_one_error_and_changes_nothing(tiny, model, written, llm, loras, alone):
    for message, lora in {
        "has rank 5, and max_lora_rank is 4": random_lora(model, 0, 5),
        "other shapes": random_lora(jaxinfer.load(written("gpt_oss")[0]), 0),
        "NaN": jax.tree.map(lambda x: x * np.nan, loras["a"]),
        r"at rank 3 this model needs": jax.tree.map(lambda x: x[:3], loras["a"]),
        "not int": 3,
    }.items():
        with pytest.raises(ModelError, match=message):
            llm.set_lora("a", lora)
    with pytest.raises(RequestError, match=r"no adapter 'z'; this LLM has \['a', 'b', 'c'"):
        llm.generate(PROMPT, SamplingParams(lora="z"))
    with pytest.raises(ModelError, match="changes lm_head, which has room only if"):
        LLM(tiny, max_loras=1).set_lora("b", loras["b"])
    with pytest.raises(ModelError, match="max_loras is 0"):
        LLM(tiny).set_lora("a", loras["a"])
    assert answers(llm.generate(PROMPT, PARAMS[0])) == answers(alone[:1])


def test_snapshots_serve_only_the_same_adapter_s_weights(tiny, loras, tmp_path):
    def cached(name, lora):
        llm = LLM(tiny, loras={name: lora}, draft="none", cache_dir=tmp_path)
        counts = [
            llm.generate(PROMPT, replace(PARAMS[0], lora=adapter))[0].stats.cached_tokens for adapter in (name, None)
        ]
        llm.engine.scheduler.cache.offloader.folder.flush()
        return counts

    assert [cached("a", loras["a"]), cached("a", loras["c"]), cached("z", loras["a"])] == [[0, 0], [0, 80], [80, 80]]


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quant": "int4"}, {"draft": "self"}], ids=str)
def test_mixed_passes_runs_ahead_and_grammars_keep_adapters_apart(tiny, loras, monkeypatch, compilations, options):
    prompts = [PROMPT[index:] for index in range(0, 50, 10)]
    params = [*PARAMS, replace(PARAMS[0], regex="[a-z]{9}")]
    plain = LLM(tiny, loras=loras, max_batch=1, **options | {"draft": "none"})
    monkeypatch.setattr(draft_policy, "measured_costs", lambda target, small, batch, _: cpu_like(batch, 0.02))
    set_traits(monkeypatch, mixes_passes=True, runs_ahead=True)
    expected = plain.generate(prompts, params)
    llm = LLM(tiny, loras=loras, max_batch=2, **options)
    llm.warm_up(2, params=params[-1])
    compilations.clear()
    assert answers(llm.generate(prompts, params)) == answers(expected)
    assert not compilations


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_small", "phi3", "qwen4_exp_text", "deepseek_v3"])
@pytest.mark.parametrize("route", ["native", "xla"])
def test_other_families_score_as_the_merged_model_does(written, family, route):
    model = jaxinfer.load(written(family)[0], route=route)
    lora = random_lora(model, 0)
    served = LLM(model, loras={"other": random_lora(model, 1), "a": lora}).score(PROMPT, lora="a")
    np.testing.assert_allclose(served, LLM(jaxinfer.merge_lora(model, lora)).score(PROMPT), atol=1e-3)


def test_a_removed_adapter_frees_its_room_and_its_requests_never_get_the_next_one(llm, loras, alone):
    llm.set_lora("d", loras["a"])
    params = replace(PARAMS[0], lora="d")
    running = llm.stream(PROMPT, params)
    llm.engine.step()
    not_yet_added = llm.engine.inputs.request(PROMPT, params)
    llm.remove_lora("d")
    llm.set_lora("e", loras["c"])
    for stream in (running, jaxinfer.Stream(llm.engine, not_yet_added)):
        with pytest.raises(jaxinfer.GenerationError, match="the adapter 'd' was removed"):
            "".join(stream)
    assert answers(llm.generate([PROMPT] * 2, [replace(params, lora="e"), PARAMS[0]])) == answers([alone[3], alone[0]])
    with pytest.raises(ModelError, match="there is no adapter 'd'"):
        llm.remove_lora("d")
    llm.remove_lora("e")
    assert llm.loras == ["a", "b", "c"]


def test_adding_an_adapter_writes_into_the_bank_in_place(llm, loras):
    def addresses():
        adapters = llm._bank.adapters_on(None)
        return [pair.a.unsafe_buffer_pointer() for layer in adapters.layers for pair in layer.values()]

    before = addresses()
    llm.set_lora("c", loras["c"])
    assert addresses() == before


def test_the_default_adapter_serves_the_requests_that_name_none(tiny, loras, alone):
    llm = LLM(tiny, lora=loras["a"], loras={name: loras[name] for name in "bc"}, max_loras=3, max_batch=4)
    assert llm.loras == ["b", "c"] and llm.lora is loras["a"]
    assert answers([llm.generate(PROMPT, PARAMS[index])[0] for index in (1, 3)]) == answers([alone[0], alone[3]])
