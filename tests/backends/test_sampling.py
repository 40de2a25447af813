import jax
import numpy as np
import pytest
import torch
import transformers

from jaxinfer.backends.reference.sampling import SamplingRule
from jaxinfer.backends.route import Route
from tests.backends.conftest import route_named
from tests.statistics import fits

DRAWS = 4000
FILTERS = [(1.0, 0, 1.0, 0.0), (0.7, 5, 1.0, 0.0), (1.3, 0, 0.8, 0.0), (1.0, 0, 1.0, 0.1), (2.0, 12, 0.7, 0.3)]
LOGITS = 2 * np.random.default_rng(0).normal(size=37).astype(np.float32)


def draw(route, logits, temperature, top_k, top_p, min_p, count=DRAWS):
    values = [np.array([value], type(value)) for value in (temperature, top_k, top_p, min_p)]
    rule = SamplingRule(*values, seed=np.array([[7, 2**32 - 5]], np.uint32))
    positions = np.arange(count)[None]
    return np.asarray(jax.jit(route.sample)(np.tile(logits, (1, count, 1)), rule, positions, positions >= 0))[0]


@pytest.mark.parametrize("values", FILTERS)
def test_draws_follow_the_distribution_that_transformers_filters(route, values):
    temperature, top_k, top_p, min_p = values
    scores = torch.tensor(LOGITS)[None] / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    assert fits(draw(route, LOGITS, *values), scores.softmax(-1)[0].numpy())


def test_every_route_draws_the_same_tokens(native):
    logits = 3 * np.random.default_rng(1).normal(size=49_155).astype(np.float32)
    for values in [*FILTERS, (0.0, 3, 0.5, 0.0), (1e-30, 0, 1.0, 0.0), (1.0, 10**6, 1e-30, 0.0), (1.0, 0, 1.0, 1.0)]:
        np.testing.assert_array_equal(draw(native, logits, *values, count=8), draw(Route(), logits, *values, count=8))


@pytest.mark.parametrize("count", [8, 20])
def test_the_summary_of_logits_has_their_log_sum_and_their_top_tokens(route, count):
    logits = np.random.default_rng(2).normal(size=(3, 1001)).astype(np.float32)
    logits[2, 500] = np.nan
    log_total, best = route.summarize(logits, count, np.ones(3, bool))
    np.testing.assert_allclose(log_total, np.log(np.exp(logits.astype(np.float64)).sum(-1)), rtol=1e-6)
    np.testing.assert_array_equal(best[:2], np.argsort(-logits[:2])[:, :count])


def test_a_gpu_names_no_token_twice_where_few_are_possible():
    logits = np.where(np.arange(40) < 3, 0, -np.inf).astype(np.float32)[None]
    assert len(set(route_named("pallas-interpret").summarize(logits, 20, np.ones(1, bool))[1][0].tolist())) == 20


def test_a_mask_gives_the_token_that_logits_of_minus_infinity_give(route):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(1, 40, 70)).astype(np.float32)
    allowed = rng.random((1, 40, 96)) < 0.3
    allowed[0, 0] = True
    masks = np.packbits(allowed, axis=-1, bitorder="little").view(np.uint32)
    rule = SamplingRule(
        *(np.array([value], kind) for value, kind in zip((1, 9, 0.9, 0), "fiff", strict=True)),
        np.ones((1, 2), np.uint32),
    )
    arguments = rule, np.arange(40, dtype=np.int32)[None], np.ones((1, 40), bool)
    expected = route.sample(np.where(allowed[..., :70], logits, -np.inf), *arguments)
    np.testing.assert_array_equal(route.sample(logits, *arguments, masks=masks), expected)
    assert (route.sample(logits, *arguments) != expected).any()
