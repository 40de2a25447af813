"""From the target's logits at every node to the tokens that each row gains."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.alternatives import Alternatives
from jaxinfer.decode.penalties import with_penalties
from jaxinfer.decode.sequences import Sequences, Status
from jaxinfer.decode.tree import Tree
from jaxinfer.models.decoder import output_logits
from jaxinfer.models.model import Model
from jaxinfer.ops.sampling import if_needed, planned

SUCCESSORS = 8

_SCORED_AT_ONCE = 32  # every prefill reserves memory for their logits, whether or not it scores


class Verdict(NamedTuple):
    """What the target thought of a tree."""

    path: Array  # bool [batch, nodes]: the nodes whose choice became output
    choices: Array  # [batch, nodes]: the token that it chose to follow each live node
    successors: Array  # [batch, nodes, SUCCESSORS]: the likeliest next tokens at each node
    probabilities: Array  # theirs; 0 at a node that is not live


def verify(model: Model, sequences: Sequences, tree: Tree, ancestry: Array, logits: Array) -> tuple[Sequences, Verdict]:
    """Chooses a token at every node, and appends the choices along the path that the drafts got right."""
    batch, nodes, vocab_size = logits.shape
    depths = ancestry.sum(axis=-1, dtype=jnp.int32) - 1
    positions = sequences.lengths[:, None] + depths  # where each node's choice would stand

    plan = sequences.plan
    sample = functools.partial(model.route.sample, rule=sequences.rule, positions=positions, live=tree.live, plan=plan)
    choices = with_penalties(sample, logits[..., : model.token_count], sequences, tree, ancestry)

    count = min(SUCCESSORS, vocab_size)
    log_total, successors = model.route.summarize(logits.reshape(-1, vocab_size), count, tree.live.ravel())
    of_interest = jnp.concatenate([choices[..., None], successors.reshape(batch, nodes, count)], axis=-1)
    logprobs = jnp.take_along_axis(logits, of_interest, axis=-1, mode="clip") - log_total.reshape(batch, nodes, 1)

    # The status that a row would have after each node's choice.
    broken = ~jnp.isfinite(logprobs[..., 0])
    # JAX 0.11.2 crashes on an empty constant inside shard_map.
    ended = jnp.any(choices[..., None] == jnp.array(model.end_tokens or (-1,), jnp.int32), axis=-1)
    at_limit = positions + 1 >= sequences.limits[:, None]
    outcomes = [Status.BROKEN.value, Status.STOPPED.value, Status.AT_LIMIT.value]
    status = jnp.select([broken, ended, at_limit], outcomes, Status.RUNNING.value)

    final = status != Status.RUNNING.value
    after_the_end = jnp.any(ancestry & ~jnp.eye(nodes, dtype=bool) & final[:, None, :], axis=-1)
    path = tree.accepted(choices, ancestry) & ~after_the_end

    emitted = path & ~broken
    slots = jnp.arange(batch)[:, None], jnp.where(emitted, positions, sequences.tokens.shape[1])
    sequences = sequences._replace(
        tokens=sequences.tokens.at[slots].set(choices, mode="drop"),
        logprobs=sequences.logprobs.at[slots].set(logprobs[..., 0], mode="drop"),
        lengths=sequences.lengths + emitted.sum(axis=1, dtype=jnp.int32),
        status=jnp.maximum(sequences.status, jnp.where(path, status, 0).max(axis=1).astype(jnp.int32)),
    )
    if (alternatives := sequences.alternatives) is not None:
        kept = emitted & alternatives.wanted[:, None]
        sequences = sequences._replace(
            alternatives=if_needed(
                planned(plan, "top_logprobs"),
                kept.any(),
                lambda: alternatives.record(model.route, logits, positions, kept)[0],
                lambda: alternatives,
            )
        )
    probabilities = jnp.where(tree.live[..., None], jnp.exp(logprobs[..., 1:]), 0)
    return sequences, Verdict(path, choices, of_interest[..., 1:], probabilities)


def score_prompt(model: Model, sequences: Sequences, hidden: Array, cached: Array, counts: Array) -> Sequences:
    """Notes how likely the prompt's tokens were, from the hidden states of the `counts` tokens after the cached."""
    alternatives, offsets = sequences.alternatives, jnp.arange(hidden.shape[1])
    if alternatives is None or sequences.scores_prompt is None:
        return sequences
    positions = cached[:, None] + offsets + 1
    kept = (offsets < counts[:, None]) & (positions < sequences.prompt_lengths[:, None])
    kept &= sequences.scores_prompt[:, None]
    size = math.gcd(len(offsets), _SCORED_AT_ONCE)

    def score(block: Array, scores: tuple[Array, Alternatives]) -> tuple[Array, Alternatives]:
        states, places, live = (
            jax.lax.dynamic_slice_in_dim(whole, block * size, size, axis=1) for whole in (hidden, positions, kept)
        )
        logits = output_logits(model, states, live)
        recorded, log_total = scores[1].record(model.route, logits, places, live)
        given = jnp.take_along_axis(logits, sequences.tokens_at(places)[..., None], axis=-1)[..., 0]
        slots = jnp.arange(len(live))[:, None], jnp.where(live, places, sequences.tokens.shape[1])
        return scores[0].at[slots].set(given - log_total, mode="drop"), recorded

    blocks = jnp.where(kept, offsets // size + 1, 0).max()
    logprobs, recorded = jax.lax.fori_loop(0, blocks, score, (sequences.logprobs, alternatives))
    return sequences._replace(logprobs=logprobs, alternatives=recorded)
