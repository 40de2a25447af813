"""New weights for a running engine, and its cache's memory between rounds."""

import gc
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, ModelError, SamplingParams
from tests.checkpoints import copy_checkpoint, edit_tensors
from tests.generating import answers

PROMPT = "A prompt that is long enough to fill several pages of the cache"
PARAMS = SamplingParams(max_tokens=20)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = copy_checkpoint(tiny, tmp_path_factory.mktemp("trained"))
    rng = np.random.default_rng(0)
    edit_tensors(
        folder, lambda all: all.update({k: x * rng.uniform(0, 2, x.shape).astype(x.dtype) for k, x in all.items()})
    )
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"quant": "int8"}, pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow)]
)
def test_new_weights_answer_as_if_loaded_with_no_stale_prefix(tiny, trained, options, tmp_path):
    llm = LLM(tiny, cache_dir=tmp_path, **options)
    before = llm.generate(PROMPT, PARAMS)
    llm.engine.scheduler.cache.offloader.folder.flush()
    llm.update_params(jaxinfer.load(trained).params)
    after = llm.generate(PROMPT, PARAMS)
    assert answers(after) == answers(LLM(trained, **options).generate(PROMPT, PARAMS)) != answers(before)
    assert after[0].stats.cached_tokens == 0

    llm.update_params(jaxinfer.load(tiny, **options))
    again = llm.generate(PROMPT, PARAMS)
    assert (answers(again), again[0].stats.cached_tokens) == (answers(before), 48)  # from the disk


def test_nothing_compiles_however_the_weights_are_held(tiny, model, compilations):
    llm = LLM(tiny)
    expected = answers(llm.generate(PROMPT, PARAMS))
    old = weakref.ref(llm.model.params.embedding)
    donated = jax.jit(lambda model: jax.tree.map(lambda x: x * 1, model), donate_argnums=0)(llm.model)
    on_host = jax.tree.map(lambda x: np.asarray(x, np.float64), model)
    compilations.clear()
    for given in (donated, on_host, jax.device_put(model, jax.devices()[0])):
        llm.update_params(given)
        assert answers(llm.generate(PROMPT, PARAMS)) == expected
    gc.collect()
    assert not compilations and old() is None


def test_an_open_stream_goes_on_under_the_new_weights(tiny, trained):
    llm = LLM(tiny)
    params = SamplingParams(max_tokens=100)
    stream = llm.stream(PROMPT, params)
    next(stream)
    so_far = list(stream._request.tokens)
    llm.update_params(jaxinfer.load(trained))
    "".join(stream)
    whole = stream.completion.prompt_token_ids + stream.completion.token_ids
    (rest,) = LLM(trained).generate([so_far], SamplingParams(max_tokens=len(whole) - len(so_far)))
    assert whole == so_far + rest.token_ids


def test_a_prompt_that_is_half_scored_starts_again(tiny, trained):
    llm = LLM(tiny)
    text = "x y " * 70
    stream = llm.stream(text, SamplingParams(max_tokens=1, prompt_logprobs=True))
    llm.engine.step()
    assert 0 < len(stream._request.scored) < 279
    llm.update_params(jaxinfer.load(trained))
    "".join(stream)
    assert [stream.completion.prompt_logprobs] == LLM(trained).score(text)


def test_the_cache_s_memory_is_freed_until_the_next_request(tiny):
    def in_use():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    llm = LLM(tiny)
    expected = answers(llm.generate(PROMPT, PARAMS))
    before = in_use()
    llm.release_cache()
    llm.release_cache()
    assert before - in_use() >= llm.cache_bytes > 0
    assert answers(llm.generate(PROMPT, PARAMS)) == expected


def test_weights_that_do_not_fit_are_named_and_change_nothing(tiny, model):
    llm = LLM(tiny)
    params = model.params
    expected = answers(llm.generate(PROMPT, PARAMS))
    gone = params.final_norm + 0
    gone.delete()
    for given, message in [
        (replace(params, final_norm=gone), "donated or deleted"),
        (jax.eval_shape(lambda: params), "is a ShapeDtypeStruct"),
        ({"embedding": params.embedding}, "not dict"),
        (replace(params, layers=params.layers[:1]), r"the new weights lack layers\[1\]"),
        (replace(params, final_norm=params.final_norm[1:]), r"the new final_norm is float32 \[\d+\], and the old"),
        (replace(params, final_norm=params.final_norm.astype(int)), "the new final_norm is int32"),
        (jaxinfer.load(tiny, "int8"), "the new embedding is int8/64"),
        (replace(model, config=replace(model.config, norm_epsilon=1.0)), "another config"),
    ]:
        with pytest.raises(ModelError, match=message):
            llm.update_params(given)
    with pytest.raises(ModelError, match="outside jit"):
        jax.eval_shape(llm.update_params, params)
    (again,) = llm.generate(PROMPT, PARAMS)
    assert (answers([again]), again.stats.cached_tokens) == (expected, 48)
