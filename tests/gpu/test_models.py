"""Whole models on the interpreted Mosaic kernels."""

import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import functional
from jaxinfer.backends.route import Route
from jaxinfer.backends.select import choose_route
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.hub import open_source
from jaxinfer.kv_cache.paged import PoolLayout
from jaxinfer.loading.model import with_chosen_kernels
from jaxinfer.text.tokenizer import require_tokenizer
from tests.checkpoints import SMOLLM

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def as_users_run_the_interpreter(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")


@pytest.fixture(autouse=True)
def nan_in_unused_pages(monkeypatch):
    allocate = PoolLayout.allocate

    def poisoned(layout, pages, route):
        pool = allocate(layout, pages, route)
        return pool + np.nan if route.name == "pallas-interpret" else pool

    monkeypatch.setattr(PoolLayout, "allocate", poisoned)


@pytest.mark.parametrize(("shape", "quant"), [("tiny", "int4"), ("tiny-hybrid", "fp8"), ("tiny-experts", "mxfp4")])
def test_drafting_changes_no_bit_of_a_logprob(shape, quant):
    model = with_chosen_kernels(random_model(SHAPES[shape], choose_route("pallas-interpret"), "bfloat16", quant))
    assert model.route.is_batch_invariant
    prompt, options = np.array([[5, 9, 2, 7] * 5]), {"max_tokens": 6, "presence_penalty": -9.0}
    plain, drafted = (functional.generate(model, prompt, [20], draft=draft, **options) for draft in ("none", "lookup"))
    np.testing.assert_array_equal(drafted.logprobs, plain.logprobs)
    assert drafted.steps[0] < plain.steps[0]
    reference = functional.generate(replace(model, route=Route()), prompt, [20], draft="none", **options)
    np.testing.assert_array_equal(drafted.tokens, reference.tokens)
    np.testing.assert_allclose(drafted.logprobs, reference.logprobs, atol=0.05)


@pytest.mark.parametrize("quant", [None, "int4"])
def test_real_weights_write_what_the_xla_route_writes(quant):
    """It takes 20 minutes in bfloat16, and an hour in int4."""
    text = "red green blue cat dog bird one two. " * 3 + "red green"
    prompt = np.array([require_tokenizer(open_source(SMOLLM)).encode(text)])

    def write(route, draft):
        model, started = jaxinfer.load(SMOLLM, quant, dtype="bfloat16", route=route), time.perf_counter()
        result = jax.device_get(functional.generate(model, prompt, [prompt.size], max_tokens=16, draft=draft))
        print(model.route.description, result, f"{time.perf_counter() - started:.0f} s")
        return result, model.route

    (expected, _), (actual, route) = write("xla", "none"), write("pallas-interpret", "lookup")
    assert route.is_batch_invariant  # so nothing fell back to XLA
    assert actual.lengths[0] == 16
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=0.1)
    assert actual.steps[0] < 8
