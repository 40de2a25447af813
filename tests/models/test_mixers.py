"""A mixer that is defined here, outside the package, runs through the engine."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.bench.synthetic import random_model
from jaxinfer.engine import draft_policy
from jaxinfer.kv_cache.pool import PoolLayout
from jaxinfer.models.layer import Layer, layer_record
from jaxinfer.models.mixers.base import Mixer
from jaxinfer.models.weight_spec import Segment, WeightSpec
from tests.drafting import free_costs
from tests.generating import answers, set_traits

PROMPTS = [[5, 6, 7, 8] * 12, [9, 3], [20, 21, 22] * 3]
PARAMS = SamplingParams(max_tokens=24, temperature=0.7, seed=1)


@layer_record
class TallyLayer(Layer):
    votes: jax.Array
    tally_out: jax.Array


@dataclass(frozen=True)
class TallyLayout(PoolLayout):
    width: int

    kind = "tallies"
    description = "that tally"

    @property
    def bytes_per_slot(self):
        return 4 * self.layers * self.width

    def allocate(self, count, route):
        return jnp.ones((count, self.layers, self.width), jnp.int32)

    def blank_entry(self, batch, max_nodes):
        return jnp.zeros((batch, max_nodes, self.width), jnp.int32)

    def commit(self, route, pool, rows, entries, path):
        before = jnp.where(rows.lengths[:, None, None] > 0, pool[rows.slots], 0)
        added = jnp.sum(jnp.stack(entries, axis=1) * path[:, None, :, None], axis=2)
        return pool.at[jnp.where(path.any(axis=1), rows.slots, len(pool))].set(before + added, mode="drop")


@dataclass(frozen=True)
class Tally(Mixer):
    """Counts each feature's positive values so far. A token that is lost or counted twice changes all that follow."""

    width: int

    weights_type = TallyLayer

    def weight_specs(self, layer, hidden_size):
        yield WeightSpec("votes", layer, (Segment(self.width),), hidden_size, "segments")
        yield WeightSpec("tally_out", layer, (Segment(hidden_size),), self.width, "inputs")

    def pool_layout(self, dtype):
        return TallyLayout(1, self.width)

    def shard(self, shards):
        return Tally(self.width // shards)

    def obstacles_to_sharding(self, shards):
        if self.width % shards:
            yield f"{self.width} tallies"

    def apply(self, context, x):
        votes = context.project("votes", context.normed(x, context.weights.attention_norm)) > 0
        tallies, entry = context.read_cache(context.by_node(votes.astype(jnp.int32)), after_past, over_sequences)
        features = (tallies % 3 - 1).astype(jnp.float32).reshape(len(x), -1)
        return context.project_back(x, "tally_out", MatmulInput(features, context.live)), entry


def after_past(past, votes, mask):
    entry = past.pending.joined(votes) if past.pending else votes
    cached = jnp.where(past.rows.lengths[:, None] > 0, past.pool[past.rows.slots, past.layer], 0)
    return cached[:, None] + mask.astype(jnp.int32) @ entry, entry


def over_sequences(layout, votes, positions, shared):
    return jnp.cumsum(votes, axis=1), None


@pytest.fixture(scope="module")
def tallying(model):
    """Its two tallies have different widths, so each needs a pool."""
    attention, _ = model.config.blocks
    blocks = replace(attention, mixer=Tally(24)), attention, replace(attention, mixer=Tally(40))
    config = replace(model.config, blocks=blocks)
    params = random_model(config, model.route, "float32", None).params
    confident = replace(params, final_norm=10 * params.final_norm)  # or no guess would be likely enough to verify
    return replace(model, config=config, params=confident)


@pytest.fixture(scope="module")
def plain(tallying):
    return LLM(tallying, draft="none", max_batch=1, prefix_cache=False).generate(PROMPTS, PARAMS)


def test_decoding_with_a_cache_agrees_with_a_pass_over_the_whole_sequence(tallying, plain):
    tokens = np.array([PROMPTS[0] + plain[0].token_ids])
    expected = jaxinfer.logprobs(tallying, tokens)
    np.testing.assert_allclose(plain[0].logprobs, expected[0, -PARAMS.max_tokens :], atol=1e-4)


def test_drafting_mixed_passes_and_the_prefix_cache_change_no_token(tallying, plain, monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", free_costs)
    set_traits(monkeypatch, mixes_passes=True)
    llm = LLM(tallying, draft=tallying, max_batch=4)
    drafted = llm.generate(PROMPTS, PARAMS)
    assert answers(drafted) == answers(plain)
    assert max(completion.stats.steps for completion in drafted) < PARAMS.max_tokens / 2

    again = llm.generate(PROMPTS, PARAMS)
    assert answers(again) == answers(plain)
    assert again[0].stats.cached_tokens > 0
