"""A model drafts for itself here. It is right whenever its cache, its masks and its noise are."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import SamplingParams
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.decode import constrained
from jaxinfer.decode.budget import Costs
from jaxinfer.decode.loop import LoopState, budget_for, decode, prefill
from jaxinfer.engine.request import Request
from jaxinfer.engine.tree_masks import fit_trees, forced_tokens
from jaxinfer.spec.draft_model import ModelDrafter
from jaxinfer.text.constraint import mask_words
from tests.checkpoints import torch_logits
from tests.drafting import cpu_like, greedy_rows

WIDTH = 144
CPU = cpu_like(2)
PROMPTS = [list(range(10, 30)), [5, 6]]


def sharpened(model, factor):
    return replace(model, params=replace(model.params, final_norm=model.params.final_norm * factor))


@jax.jit
def start(target, small, sequences):
    state = LoopState.alone(target, ModelDrafter(small), sequences)
    cache = replace(state.draft.cache, pools=jax.tree.map(lambda pool: pool + jnp.nan, state.draft.cache.pools))
    return prefill(target, ModelDrafter(small), state._replace(draft=state.draft._replace(cache=cache)), 96)


@jax.jit
def advance(target, small, state, costs, steps=WIDTH):
    return decode(target, ModelDrafter(small), costs, state, steps)


@jax.jit
def propose(small, state, costs=CPU):
    budget = budget_for(small, costs, state)
    return ModelDrafter(small).propose(state.draft, state.sequences, budget)[0]


def rows(prompts=PROMPTS, temperature=0.0):
    sequences = greedy_rows(prompts, WIDTH)
    rule = sequences.rule._replace(temperature=jnp.full(2, temperature, "float32"), seed=jnp.ones((2, 2), "uint32"))
    return sequences.with_settings(rule=rule)


def test_the_draft_model_s_cache_equals_the_target_s_after_skipping_and_catching_up(model):
    small = sharpened(model, 10)
    state = start(model, small, rows())
    for draft_cost, steps in [(0.05, 4), (100, 3), (0.05, 2), (100, 40), (0.05, 3)]:
        state = advance(model, small, state, cpu_like(2, draft_cost), steps)
        lag = state.cache.lengths - state.draft.cache.lengths
        assert (lag >= steps).all() if draft_cost > 1 else (lag < 16).all()
    ours, theirs = (
        np.asarray(cache.pools[0]).reshape(2, 2, 2, 2, WIDTH, -1) for cache in (state.draft.cache, state.cache)
    )
    for row, length in enumerate(state.draft.cache.lengths):
        np.testing.assert_array_equal(ours[:, :, :, row, :length], theirs[:, :, :, row, :length])
        assert np.isnan(ours[:, :, :, row, length:]).all()


def test_the_chances_down_a_branching_tree_follow_the_model(model, oracle):
    small = sharpened(model, 4)
    state = start(model, small, rows())
    proposal = jax.tree.map(np.asarray, propose(small, state, Costs(np.ones(33), np.full(33, 1e-3))))
    tokens, parents, chances, sources = (field[0] for field in proposal[:4])
    paths = {0: [*PROMPTS[0], tokens[0]]}
    for node in np.flatnonzero(chances)[1:]:
        paths[node] = [*paths[parents[node]], tokens[node]]
        expected = jax.nn.softmax(1.07 * 4 * torch_logits(oracle, [paths[parents[node]]])[0, -1])[tokens[node]]
        assert sources[node] == 0 or chances[node] == pytest.approx(float(expected), abs=0.03)
    assert max(map(len, paths.values())) >= len(PROMPTS[0]) + 3
    assert len(set(parents[list(paths)[1:]])) < len(paths) - 1
    assert sources.sum() >= 3


@pytest.mark.parametrize("temperature", [0.0, 10.0])
def test_the_draft_model_shares_the_target_s_noise(model, temperature):
    model = sharpened(model, 20)
    state = advance(model, model, start(model, model, rows(temperature=temperature)), cpu_like(2, 0.02))
    assert state.stats.accepted[:, 0].sum() > 0.75 * state.sequences.steps.sum()
    assert (state.sequences.steps < WIDTH / 3).all()  # lookup alone takes over 120


def test_the_draft_model_stops_when_unsure_and_skips_a_long_copy(model):
    passes = {}
    for name, factor in (("sure", 30), ("unsure", 0.01)):
        small = sharpened(model, factor)
        passes[name] = propose(small, start(model, small, rows())).seconds / CPU.draft[2]
    assert passes["sure"] > 2.5
    assert passes["unsure"] == pytest.approx(1)

    state = start(model, model, rows([list(range(10, 50)) * 2] * 2))
    copying = state.sequences._replace(tokens=state.sequences.tokens.at[:, 80].set(10))
    proposal = propose(model, state._replace(sequences=copying))
    assert proposal.seconds == 0
    assert proposal.tokens[0, :8].tolist() == list(range(10, 18))


@pytest.mark.parametrize("damage", ["shuffled", "nan"])
def test_a_useless_model_is_given_up(model, damage):
    head = model.params.head[::-1] * 30 if damage == "shuffled" else model.params.head * jnp.nan
    small = replace(model, params=replace(model.params, head=head))
    state = start(model, small, rows(temperature=1.0))
    drafted, plain = (advance(model, small, state, cpu_like(2, cost)) for cost in (0.1, 100))
    np.testing.assert_array_equal(drafted.sequences.tokens, plain.sequences.tokens)
    seconds = (drafted.stats.draft_s + drafted.stats.verify_s)[1]
    assert drafted.stats.draft_s[1] > 0
    assert seconds < (WIDTH - 3) * CPU.verify[2] / 0.9


def test_on_a_gpu_the_draft_model_catches_up_between_steps(model):
    target = replace(sharpened(model, 30), route=GpuRoute())
    state = start(target, target, rows(temperature=10.0))
    behind = replace(state.draft.cache, lengths=jnp.zeros(2, jnp.int32))
    lagging = state._replace(draft=state.draft._replace(cache=behind))
    assert propose(target, lagging).lags
    actual, expected = (advance(target, target, begun, CPU).sequences for begun in (lagging, state))
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    assert (actual.steps < WIDTH // 3).all()  # sampled text leaves lookup nothing


def test_on_a_gpu_a_step_under_a_grammar_catches_the_draft_model_up(model):
    target = replace(sharpened(model, 30), route=GpuRoute())
    drafter = ModelDrafter(target)
    state = start(target, target, rows(temperature=10.0))
    behind = replace(state.draft.cache, lengths=jnp.zeros(2, jnp.int32))
    state = state._replace(draft=state.draft._replace(cache=behind))
    words = mask_words(model.unpadded_vocab_size)
    forced = forced_tokens([], 2, CPU.tree_nodes(2), words, most=0)

    state, proposed = jax.jit(constrained.propose)(target, drafter, state, CPU, forced)
    assert proposed.lags
    requests = [Request(prompt, SamplingParams(), WIDTH, ()) for prompt in PROMPTS]
    fitted = fit_trees(requests, forced, proposed, words, len(drafter.sources))
    state, _ = jax.jit(constrained.verify)(target, drafter, state, CPU, forced, proposed, fitted)
    np.testing.assert_array_equal(state.draft.cache.lengths, state.cache.lengths)
