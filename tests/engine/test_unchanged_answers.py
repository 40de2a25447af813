"""The CPU route's promise, on a real model. JAXINFER_TEST_PROMPTS and JAXINFER_TEST_MODEL choose others."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from tests.checkpoints import SMOLLM

GREEDY_AND_SEEDED = [{}, {"temperature": 0.7, "seed": 1}]


def assert_same_answers(model, quant, draft, prompts, all_params):
    options = {"quant": quant, "route": "native", "cache_tokens": 8192, "prefix_cache": False}
    plain, drafted = (LLM(model, draft=drafter, **options) for drafter in ("none", draft))
    for params in all_params:
        expected = [plain.chat(prompt, params) for prompt in prompts]
        alone = [drafted.chat(prompt, params) for prompt in prompts]
        for results in (alone, drafted.generate(prompts, params), plain.generate(prompts, params)):
            assert [result.token_ids for result in results] == [completion.token_ids for completion in expected]
            assert [result.logprobs for result in results] == [completion.logprobs for completion in expected]
        assert sum(completion.stats.steps for completion in alone) < sum(
            completion.stats.steps for completion in expected
        )


@pytest.mark.parametrize(
    "test",
    [
        "test_llm.py::test_neither_drafting_nor_batching_nor_queueing_changes_a_bit[int8-float32]",
        pytest.param(
            "engine/test_unchanged_answers.py::test_a_real_model_s_answers_are_unchanged_on_a_few_prompts",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["tiny", "smollm2"],
)
def test_under_the_compiler_flags_that_users_run(test):
    """The other tests turn XLA's optimiser off, and it is the optimiser that fuses and reorders arithmetic."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "",
        f"{Path(__file__).parents[1]}/{test}",
        "-p",
        "no:cacheprovider",
    ]
    result = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout[-3000:]


@pytest.mark.slow
def test_a_real_model_s_answers_are_unchanged_on_a_few_prompts():
    prompts = [prompt.for_model() for prompt in read_prompts(BUILT_IN_PROMPTS)[1::8]]
    assert_same_answers(
        SMOLLM, "int8", "lookup", prompts, [SamplingParams(max_tokens=32, **settings) for settings in GREEDY_AND_SEEDED]
    )


@pytest.mark.parametrize(
    ("quant", "kv_dtype"),
    [
        ("int4", "int8"),
        ("fp8", "fp8"),
        *(pytest.param(quant, None, marks=pytest.mark.slow) for quant in ("nvfp4", "mxfp4")),
    ],
)
def test_every_format_on_a_tiny_model(tiny, quant, kv_dtype):
    model = jaxinfer.load(tiny, quant, kv_dtype=kv_dtype)
    prompts = np.tile([[5, 6, 7], [9, 8, 9]], 7)
    options = {"key": jax.random.key(0), "temperature": np.array([0, 0.5]), "presence_penalty": -9, "max_tokens": 40}
    plain, drafted = (
        jaxinfer.generate(model, prompts, [21, 4], draft=draft, **options) for draft in ("none", "lookup")
    )
    np.testing.assert_array_equal(drafted.tokens, plain.tokens)
    np.testing.assert_array_equal(drafted.logprobs, plain.logprobs)
    assert np.all(drafted.steps < plain.steps)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["int8", "int4", "fp8", "nvfp4", "mxfp4", None])
def test_a_real_model_s_answers_are_unchanged_on_all_prompts(quant):
    prompts = [
        prompt.for_model() for prompt in read_prompts(Path(os.environ.get("JAXINFER_TEST_PROMPTS", BUILT_IN_PROMPTS)))
    ]
    all_params = [SamplingParams(max_tokens=128, **settings) for settings in GREEDY_AND_SEEDED]
    assert_same_answers(os.environ.get("JAXINFER_TEST_MODEL", DEFAULT_MODEL), quant, "auto", prompts, all_params)
