import gc
import math
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

from jaxinfer import LLM, GenerationError, RequestError, SamplingParams
from jaxinfer.engine import programs
from jaxinfer.engine.program_key import ProgramKey
from tests.checkpoints import edit_json, edit_tensors
from tests.generating import answers, interrupt_a_run

PROMPTS = ["Hello", "abc " * 50, "x", "你好 🙂" * 4, [5, 6, 7] * 11]
REPETITIVE = {"presence_penalty": -3.0, "frequency_penalty": 0.2, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def llm(tiny):
    llm = LLM(tiny, max_batch=4)
    yield llm
    assert llm.engine.scheduler.cache.pages.held == 0


def test_dropping_an_llm_frees_its_weights_at_once(tiny, tmp_path):
    """Otherwise the next model may be refused for lack of memory, until the cycle collector happens to run."""
    gc.disable()
    try:
        llm = LLM(tiny, max_batch=1, cache_dir=tmp_path)
        llm.generate("abc " * 20, SamplingParams(max_tokens=4))
        weight = weakref.ref(llm.model.params.embedding)
        del llm
        assert weight() is None
    finally:
        gc.enable()


def test_greedy_tokens_equal_those_of_transformers(llm, oracle):
    for completion in llm.generate(PROMPTS, SamplingParams(max_tokens=40)):
        whole = oracle.generate(torch.tensor([completion.prompt_token_ids]), max_new_tokens=40)[0].tolist()
        assert completion.prompt_token_ids + completion.token_ids == whole


@pytest.mark.parametrize(
    ("quant", "dtype"), [(None, "bfloat16"), pytest.param("int8", "float32", marks=pytest.mark.slow)]
)
def test_neither_drafting_nor_batching_nor_queueing_changes_a_bit(tiny, quant, dtype):
    params = [
        SamplingParams(max_tokens=30 + 9 * n, temperature=0.3 * n, top_p=0.9, seed=n, **REPETITIVE) for n in range(5)
    ]
    plain = LLM(tiny, quant=quant, dtype=dtype, draft="none", max_batch=1).generate(PROMPTS, params)
    drafted = LLM(tiny, quant=quant, dtype=dtype, max_batch=4, cache_tokens=320).generate(PROMPTS, params)
    assert answers(drafted) == answers(plain)
    assert sum(completion.stats.steps for completion in drafted) < sum(completion.stats.steps for completion in plain)


def test_seeds_differ_and_no_seed_is_random(llm):
    params = [SamplingParams(max_tokens=20, temperature=1, seed=seed) for seed in (1, 2**32 + 1, None, None, 1)]
    outputs = [tuple(completion.token_ids) for completion in llm.generate(["a"] * 5, params)]
    assert len(set(outputs)) == 4
    assert outputs[0] == outputs[4]


def test_changing_a_sampling_value_compiles_nothing(llm, compilations):
    llm.warm_up(4)
    compilations.clear()
    for values in (
        {},
        {"temperature": 1, "top_k": 5},
        {"temperature": 0.5, "top_p": 0.5, "min_p": 0.1, "seed": 3},
        REPETITIVE,
    ):
        llm.generate(PROMPTS, SamplingParams(max_tokens=5 + len(values), **values))
    assert not compilations
    jax.jit(lambda x: x + 1)(1)
    assert compilations


@pytest.mark.parametrize("route", ["native", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(family, marks=pytest.mark.slow) for family in ("qwen3_5_text", "gemma3_text"))]
)
def test_the_pools_are_never_copied(tiny, written, family, route):
    folder = tiny if family == "llama" else written(family)[0]
    for draft in ("none", folder):
        llm = LLM(folder, dtype="bfloat16", draft=draft, route=route, cache_tokens=100_000, max_batch=4096)
        runner = llm.engine.runner
        pools = runner.device_state.pools[0]
        nodes = llm.engine.draft_policy.for_rows(1).tree_sizes[0]
        keys = ProgramKey("decode", 1, llm.context_length, nodes), ProgramKey("prefill", 1, llm.context_length, 32)
        compiled = [runner.programs.get(key) for key in keys]
        for unit in ("page", "slot"):
            place = programs.CacheSpec.of(runner.model), unit, pools, np.int32(0)
            compiled.append(programs.copy_out.lower(*place).compile())
            compiled.append(programs.copy_in.lower(*place, runner.shapes_of(0, unit)).compile())
        smallest = min(leaf.nbytes for leaf in jax.tree.leaves(pools))
        assert max(program.memory_analysis().temp_size_in_bytes for program in compiled) < smallest / 4


def test_a_stream_joins_to_the_text(llm):
    params = SamplingParams(max_tokens=100, temperature=1, seed=0)
    expected = llm.generate("Hello", params)[0]
    chunks = list(llm.stream("Hello", params))
    assert len(chunks) > 10
    assert "".join(chunks) == expected.text == llm.tokenizer.decode(expected.token_ids)


def test_a_stop_string_cuts_text_ids_and_logprobs_alike(llm):
    whole = llm.generate("Hello", SamplingParams(max_tokens=200, temperature=1, seed=0))[0]
    stop = re.findall("[ -~]{3}", whole.text)[2]
    params = SamplingParams(max_tokens=200, temperature=1, seed=0, stop=["never seen", stop])
    cut = llm.generate("Hello", params)[0]
    count = len(cut.token_ids)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert (cut.token_ids, cut.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
    assert llm.tokenizer.decode(cut.token_ids) == cut.text + stop
    assert "".join(llm.stream("Hello", params)) == cut.text


def test_a_stop_string_may_spell_a_special_token(llm):
    options = {"max_tokens": 300, "temperature": 100, "frequency_penalty": 1e4, "seed": 0}  # draws every token
    whole = llm.generate("Hello", SamplingParams(**options))[0].token_ids
    cut = llm.generate("Hello", SamplingParams(**options, stop="</s>"))[0]
    assert (cut.token_ids, cut.finish_reason) == (whole[: whole.index(1) + 1], "stop")


def test_each_end_id_of_the_generation_config_stops(llm, editable):
    endless = llm.generate(["Hello", "x"], SamplingParams(max_tokens=9))
    ends = [completion.token_ids[5] for completion in endless]
    edit_json(editable / "generation_config.json", eos_token_id=ends)
    for completion, whole in zip(LLM(editable).generate(["Hello", "x"]), endless, strict=True):
        count = min(whole.token_ids.index(end) for end in ends if end in whole.token_ids) + 1
        assert (completion.token_ids, completion.finish_reason) == (whole.token_ids[:count], "stop")
        assert completion.text == llm.tokenizer.decode(completion.token_ids[:-1])


@pytest.mark.parametrize("length", [300, 319])
def test_the_context_limit_ends_a_request(llm, length):
    completion = llm.generate([[9] * length], SamplingParams(max_tokens=10**12, **REPETITIVE))[0]
    assert (len(completion.token_ids), len(completion.logprobs), completion.finish_reason) == (
        320 - length,
        320 - length,
        "length",
    )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "0 tokens"),
        ([1] * 320, "320 tokens.* 320"),
        ([1, 258], "258 .* 257"),
        ([-1], "-1"),
        ([1.5], "1.5"),
        (7, "not 7"),
        ("\ud800", "Unicode"),
        ([{"role": "user"}], "message 0"),
    ],
)
def test_a_bad_prompt_is_named_and_the_next_is_served(llm, prompt, message):
    with pytest.raises(RequestError, match=f"prompt 1: .*{message}"):
        llm.generate(["fine", prompt])
    assert len(llm.generate("fine", SamplingParams(max_tokens=2))[0].token_ids) == 2


def test_a_sampling_setting_given_to_chat_is_sent_to_its_place(llm):
    with pytest.raises(RequestError, match=r"no option 'temperature'.*SamplingParams"):
        llm.chat([{"role": "user", "content": "Hi"}], temperature=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", math.nan),
        ("temperature", -1),
        ("top_p", -0.1),
        ("top_k", 1.5),
        ("min_p", 2),
        ("max_tokens", 0),
        ("seed", -1),
        ("stop", ""),
        ("presence_penalty", math.inf),
    ],
)
def test_a_bad_sampling_value_is_named(name, value):
    with pytest.raises(RequestError, match=f"{name} must be .*, not {value!r}"):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("route", "quant"),
    [("native", "int8"), *(pytest.param(route, None, marks=pytest.mark.slow) for route in ("xla", "pallas-interpret"))],
)
def test_nan_fails_one_request_and_leaves_no_trace_in_its_pages(editable, route, quant):
    edit_tensors(editable, lambda tensors: tensors["model.embed_tokens.weight"][0].fill(np.nan))
    llm = LLM(editable, route=route, quant=quant, max_batch=2)
    params = SamplingParams(max_tokens=8)
    expected = llm.generate(["Hello", "x"], params)
    with pytest.raises(GenerationError, match=r"prompt 1: .*NaN") as caught:
        llm.generate(["Hello", [0] + [4] * 20, "x"], params)
    first, failed, last = caught.value.completions
    assert failed is None
    assert [first.token_ids, last.token_ids] == [completion.token_ids for completion in expected]


def test_a_dropped_stream_returns_its_pages(llm):
    stream = llm.stream("Hello")
    allocator = llm.engine.scheduler.cache.pages
    next(stream)
    assert allocator.held > 0
    del stream
    assert allocator.held == 0


def test_an_interrupted_run_loses_nothing(llm):
    params = SamplingParams(max_tokens=200)
    expected = llm.generate("Hello", params)[0].text
    stream = llm.stream("Hello", params)
    start = next(stream) + next(stream)
    interrupt_a_run(llm)
    assert start + "".join(stream) == expected


def test_threads_share_one_llm(llm):
    params = SamplingParams(max_tokens=30)
    with ThreadPoolExecutor(5) as threads:
        results = list(threads.map(lambda prompt: llm.generate([prompt], params)[0], PROMPTS))
    assert answers(results) == answers(llm.generate(PROMPTS, params))
