"""Drafters from outside the project."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, Drafter, ModelError, Proposal, SamplingParams
from jaxinfer.decode.loop import LoopState, decode, prefill
from jaxinfer.spec import as_drafter
from tests.drafting import Braggart, cpu_like, greedy_rows
from tests.generating import answers

PARAMS = [SamplingParams(max_tokens=20 + 9 * n, temperature=0.4 * n, seed=n, presence_penalty=-3) for n in range(3)]
PROMPTS = ["Hello", "abc " * 20, "x"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vandal(Drafter):
    """Breaks every rule of a tree, at random, and repeats recent tokens so that some guesses are right."""

    def new_shared(self, target):
        return jax.random.key(0)

    def propose(self, state, sequences, budget):
        key, *keys = jax.random.split(state.shared, 6)
        shape = len(sequences.lengths), 20
        recent = sequences.tokens_at(sequences.lengths[:, None] - jax.random.randint(keys[0], shape, 1, 4))
        tokens = recent + jax.random.choice(keys[1], jnp.array([0, 0, 0, 0, -300, 300]), shape)
        chances = jax.random.choice(keys[2], jnp.array([0.5, 1, 1, 7, jnp.inf, 0, -1, jnp.nan]), shape)
        parents, sources = (jax.random.randint(key, shape, -1, 5) for key in keys[3:])
        return Proposal(tokens, parents, chances, sources), state._replace(shared=key)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counting(Drafter):
    """Counts each request's tokens in its row, and offers a guess only while the count is right."""

    def new_row(self):
        return {"seen": 1}

    def propose(self, state, sequences, budget):
        right = state.rows["seen"] == sequences.lengths - sequences.prompt_lengths
        return Proposal.chain(sequences.last_tokens[:, None], right[:, None]), state._replace(step=state.rows["seen"])

    def observe(self, state, sequences, tree, verdict):
        return state._replace(rows={"seen": state.step + verdict.path.sum(axis=1)})


def test_no_proposal_changes_an_answer(tiny):
    drafted = LLM(tiny, draft=Vandal(), max_batch=1).generate(PROMPTS, PARAMS)
    assert answers(drafted) == answers(LLM(tiny, draft="none", max_batch=1).generate(PROMPTS, PARAMS))
    assert {source for completion in drafted for source in completion.token_sources} == {"target", "Vandal"}


def test_a_row_of_state_follows_its_request_as_the_batch_changes(tiny, monkeypatch):
    monkeypatch.setattr("jaxinfer.decode.stats._PRIOR_HITS", 1e9)  # so that every offer is verified
    for completion in LLM(tiny, draft=Counting(), max_batch=2).generate(PROMPTS, PARAMS):
        assert completion.stats.offered_by_depth == [completion.stats.steps]
        assert completion.stats.accepted_by_depth[0] - completion.token_sources.count("Counting") in (
            0,
            1,
        )  # the last may be cut


def test_a_confident_and_useless_drafter_is_soon_ignored(model):
    @jax.jit
    def run(model):
        state = prefill(model, Braggart(0), LoopState.alone(model, Braggart(0), greedy_rows([[5, 6, 7]], 132)), 4)
        return decode(model, Braggart(0), cpu_like(), state, 200)

    state = run(model)
    assert state.sequences.steps[0] == 128
    assert 128 < state.stats.verify_s[0] < 128 / 0.9


def test_mistakes_are_named(tiny, model):
    class Unregistered(Braggart):
        pass

    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class Flat(Drafter):
        def propose(self, state, sequences, budget):
            return Proposal(np.zeros(3, int), np.zeros(3, int), np.ones(3)), state

    with pytest.raises(ModelError, match="Unregistered must be a pytree"):
        LLM(tiny, draft=Unregistered(0))
    with pytest.raises(ModelError, match="unknown drafter 7"):
        LLM(tiny, draft=7)
    with pytest.raises(TypeError, match=r"\[batch, nodes\], and are \[3\]"):
        jaxinfer.generate(model, [[5]], [1], draft=Flat())


def test_jit_cannot_take_one_built_in_drafter_for_another():
    assert jax.tree.structure(as_drafter("lookup")) != jax.tree.structure(as_drafter("none"))
