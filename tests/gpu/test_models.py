"""Whole models on the Mosaic kernels: interpreted, and with their PTX executed."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.backends.gpu.kernels import NAMES, Card
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.route import Route
from jaxinfer.backends.select import choose_route
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.hub import open_source
from jaxinfer.kv_cache.paged import PagedLayout
from jaxinfer.loading.model import with_chosen_kernels
from jaxinfer.text.tokenizer import require_tokenizer
from scripts.gpu.cross_compile import CARDS
from tests.checkpoints import SMOLLM
from tests.gpu.cuda_process import in_cuda_process, needs_cuda_plugin
from tests.gpu.executed import executing


@pytest.fixture(autouse=True)
def as_users_run_the_interpreter(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")


@pytest.fixture(autouse=True)
def nan_in_unused_pages(monkeypatch):
    allocate = PagedLayout.allocate

    def poisoned(layout, pages, route):
        pool = allocate(layout, pages, route)
        return pool + np.nan if route.name == "pallas-interpret" else pool

    monkeypatch.setattr(PagedLayout, "allocate", poisoned)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize(
    ("shape", "quant", "layers"),
    [("tiny", "int4", 1), ("tiny-hybrid", "fp8", 2), ("tiny-experts", "mxfp4", 2), ("tiny-sparse", None, 2)],
)
def test_drafting_changes_no_bit_of_a_logprob(shape, quant, layers):
    config = replace(SHAPES[shape], blocks=SHAPES[shape].blocks[:layers])
    model = with_chosen_kernels(random_model(config, choose_route("pallas-interpret"), "bfloat16", quant))
    assert model.route.is_batch_invariant
    prompt = np.array([[5, 9, 2, 7] * 5])
    options = {"max_tokens": 6, "presence_penalty": -9.0}
    plain, drafted = (jaxinfer.generate(model, prompt, [20], draft=draft, **options) for draft in ("none", "lookup"))
    np.testing.assert_array_equal(drafted.logprobs, plain.logprobs)
    assert drafted.steps[0] < plain.steps[0]
    reference = jaxinfer.generate(replace(model, route=Route()), prompt, [20], draft="none", **options)
    np.testing.assert_array_equal(drafted.tokens, reference.tokens)
    np.testing.assert_allclose(drafted.logprobs, reference.logprobs, atol=0.05)


def write_with_sparse_attention(card):
    """The executed kernels' plain and drafted outputs, and the `xla` route's. The prompt is past the budget."""
    reference = random_model(SHAPES["tiny-sparse"], Route(), "float32", None)
    model = with_chosen_kernels(replace(reference, route=PallasRoute(Card(CARDS[card].capability), NAMES)))
    assert model.route.is_batch_invariant

    def write(model, draft):
        options = {"max_tokens": 6, "presence_penalty": -9.0, "draft": draft}
        return jax.device_get(jaxinfer.generate(model, np.array([[5, 9, 2, 7, 3] * 5]), [25], **options))

    expected = write(reference, "none")
    with executing(card):
        return write(model, "none"), write(model, "lookup"), expected


@pytest.mark.slow
@needs_cuda_plugin
@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
def test_executed_sparse_attention_writes_what_the_xla_route_writes(card):
    plain, drafted, expected = in_cuda_process(write_with_sparse_attention, card)
    np.testing.assert_array_equal(drafted.logprobs, plain.logprobs)
    assert drafted.steps[0] < plain.steps[0]
    np.testing.assert_array_equal(plain.tokens, expected.tokens)
    np.testing.assert_allclose(plain.logprobs, expected.logprobs, atol=1e-3)


def write_on_both_routes(card, quant):
    """The drafted output of the executed kernels, their names, and the `xla` route's output in two precisions."""
    text = "red green blue cat dog bird one two. " * 3 + "red green"
    prompt = np.array([require_tokenizer(open_source(SMOLLM)).encode(text)])
    reference = jaxinfer.load(SMOLLM, quant, dtype="bfloat16", route="xla")
    model = with_chosen_kernels(replace(reference, route=PallasRoute(Card(CARDS[card].capability), NAMES)))
    assert model.route.is_batch_invariant  # so nothing fell back to XLA

    def write(model, draft):
        return jax.device_get(jaxinfer.generate(model, prompt, [prompt.size], max_tokens=12, draft=draft))

    expected = write(reference, "none")
    exact = write(jaxinfer.load(SMOLLM, quant, dtype="float32", route="xla"), "none")
    with executing(card) as launches:
        actual = write(model, "lookup")
    return actual, {launch.kernel.name for launch in launches}, expected, exact


@pytest.mark.slow
@needs_cuda_plugin
@pytest.mark.parametrize("quant", [None, "int4"])
@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
def test_real_weights_write_what_the_xla_route_writes(card, quant):
    actual, kernels, expected, exact = in_cuda_process(write_on_both_routes, card, quant)
    assert {f"{quant or 'bfloat16'}_matmul", "attention_blocks", "split_heads", "new_tree"} <= kernels
    assert actual.lengths[0] == 12
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_allclose(actual.logprobs, exact.logprobs, atol=0.1)  # `xla` rounds to bfloat16 elsewhere
    assert actual.steps[0] < 6
