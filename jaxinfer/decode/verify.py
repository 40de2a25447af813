"""Trees of draft tokens, and their verification: sample at every node, and accept the path that was guessed right."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.sampling import if_needed, planned_feature, with_masks
from jaxinfer.decode.processors import TokenPath
from jaxinfer.decode.sequences import Sequences, Status, TopLogprobs, is_in_mask
from jaxinfer.models.decoder import output_logits
from jaxinfer.models.model import Model

SUCCESSORS = 8

_LAST_RESORT = -1e30  # the logit of a token that is chosen only if a mask allows no other
_SCORED_AT_ONCE = 32  # prompt tokens; every prefill reserves memory for that many logits, even if it scores none


class Tree(NamedTuple):
    """Each row's last token and the guesses after it, [batch, nodes]. Node 0 is the root; parents precede children."""

    tokens: Array
    parents: Array
    live: Array  # False for padding; a live node's parent is live

    @classmethod
    def root(cls, tokens: Array) -> "Tree":
        """The tree of plain decoding, from [batch] tokens."""
        column = tokens[:, None]
        return cls(column, jnp.zeros_like(column), jnp.ones_like(column, bool))

    def ancestry(self) -> Array:
        """bool [batch, nodes, nodes]: whether j is i or an ancestor of i. Empty for a dead i."""
        nodes = self.tokens.shape[1]
        mask = jnp.broadcast_to(jnp.eye(nodes, dtype=bool), (*self.tokens.shape, nodes))
        jump = self.parents
        for _ in range((nodes - 1).bit_length()):  # each round doubles the reach
            mask |= jnp.take_along_axis(mask, jump[..., None], axis=1, mode="clip")
            jump = jnp.take_along_axis(jump, jump, axis=1, mode="clip")
        return mask & self.live[..., None]

    def accepted(self, choices: Array, ancestry: Array) -> Array:
        """Returns a mask of the path from the root along which each node is the target's choice at its parent."""
        index = jnp.arange(self.tokens.shape[1])
        matches_choice = self.live & (index > 0) & (self.tokens == jnp.take_along_axis(choices, self.parents, axis=1))
        # If a drafter proposes a token twice under one parent, the first is taken.
        earlier_sibling = (self.parents[:, :, None] == self.parents[:, None, :]) & (index[:, None] > index)
        is_right = (index == 0) | (matches_choice & ~jnp.any(earlier_sibling & matches_choice[:, None, :], axis=-1))
        return self.live & jnp.all(is_right[:, None, :] | ~ancestry, axis=-1)


class Verdict(NamedTuple):
    """The result of verifying a tree: the accepted path, and the target's predictions at each node."""

    path: Array  # bool [batch, nodes]: the nodes whose choice became output
    choices: Array  # [batch, nodes]: the token that the target chose to follow each live node
    successors: Array  # [batch, nodes, SUCCESSORS]: the likeliest next tokens at each node
    probabilities: Array  # of the successors; 0 at a node that is not live


def verify(
    model: Model,
    sequences: Sequences,
    tree: Tree,
    ancestry: Array,
    logits: Array,
    masks: Array | None = None,
    bad_interventions: Array | bool = False,
) -> tuple[Sequences, Verdict]:
    """Chooses a token at every node, and appends the choices along the path that the drafts got right.

    `masks` is uint32 [batch, nodes, words], with a bit for each token that a node may choose. `bad_interventions`
    marks the nodes at which an intervention failed.
    """
    batch, nodes, vocab_size = logits.shape
    depths = ancestry.sum(axis=-1, dtype=jnp.int32) - 1
    positions = sequences.lengths[:, None] + depths  # where each node's choice would stand

    plan = sequences.plan
    choosable = logits[..., : model.unpadded_vocab_size]
    sample = functools.partial(model.route.sample, rule=sequences.rule, positions=positions, live=tree.live, plan=plan)
    if sequences.processors is None:
        choices = with_penalties(functools.partial(sample, masks=masks), choosable, sequences, tree, ancestry)
        unusable = jnp.bool(False)
    else:
        penalized = with_penalties(lambda scores: scores, with_masks(choosable, masks), sequences, tree, ancestry)
        rows = TokenPath(sequences.tokens, sequences.lengths, sequences.prompt_lengths)
        at_once = model.route.traits.branches_wait_for_host
        processed = sequences.processors.apply(penalized, rows, tree.tokens, ancestry, at_once=at_once)
        # A vectorized maximum may skip NaN.
        unusable = jnp.isnan(processed).any(axis=-1) | ~jnp.isfinite(processed.max(axis=-1))
        choices = sample(jnp.where(unusable[..., None], 0, processed))

    count = min(SUCCESSORS, vocab_size)
    logsumexp, successors = model.route.summarize(logits.reshape(-1, vocab_size), count, tree.live.ravel())
    token_ids = jnp.concatenate([choices[..., None], successors.reshape(batch, nodes, count)], axis=-1)
    logprobs = jnp.take_along_axis(logits, token_ids, axis=-1, mode="clip") - logsumexp.reshape(batch, nodes, 1)

    # The status that a row would have after each node's choice.
    broken = unusable | bad_interventions | ~jnp.isfinite(logprobs[..., 0])
    if masks is not None:  # sampling picks some token even if none is allowed
        broken |= ~is_in_mask(masks, choices[..., None])[..., 0]
    ended = jnp.any(choices[..., None] == sequences.settings.end_tokens[:, None], axis=-1)
    at_limit = positions + 1 >= sequences.limits[:, None]
    outcomes = [Status.BAD_INTERVENTION.value, Status.BROKEN.value, Status.STOPPED.value, Status.AT_LIMIT.value]
    status = jnp.select([broken & bad_interventions, broken, ended, at_limit], outcomes, Status.RUNNING.value)

    ends_row = status != Status.RUNNING.value
    after_the_end = jnp.any(ancestry & ~jnp.eye(nodes, dtype=bool) & ends_row[:, None, :], axis=-1)
    path = tree.accepted(choices, ancestry) & ~after_the_end

    emitted = path & ~broken
    cells = jnp.arange(batch)[:, None], jnp.where(emitted, positions, sequences.tokens.shape[1])
    sequences = sequences._replace(
        tokens=sequences.tokens.at[cells].set(choices, mode="drop"),
        logprobs=sequences.logprobs.at[cells].set(logprobs[..., 0], mode="drop"),
        lengths=sequences.lengths + emitted.sum(axis=1, dtype=jnp.int32),
        status=jnp.maximum(sequences.status, jnp.where(path, status, 0).max(axis=1).astype(jnp.int32)),
    )
    top_logprobs = sequences.top_logprobs
    wanted = sequences.settings.wants_top_logprobs
    if top_logprobs is not None and wanted is not None:
        kept = emitted & wanted[:, None]

        def record() -> TopLogprobs:
            return top_logprobs.record(model.route, logits, positions, kept)[0]

        recorded = if_needed(planned_feature(plan, "top_logprobs"), kept.any(), record, lambda: top_logprobs)
        sequences = sequences._replace(top_logprobs=recorded)
    probabilities = jnp.where(tree.live[..., None], jnp.exp(logprobs[..., 1:]), 0)
    return sequences, Verdict(path, choices, token_ids[..., 1:], probabilities)


def score_prompt(model: Model, sequences: Sequences, hidden: Array, cached: Array, counts: Array) -> Sequences:
    """Records the log-probabilities of the prompt's tokens, in the rows that ask for them.

    `hidden` has the hidden states of each row's `counts` tokens that follow its first `cached` tokens.
    """
    top_logprobs = sequences.top_logprobs
    offsets = jnp.arange(hidden.shape[1])
    if top_logprobs is None or sequences.scores_prompt is None:
        return sequences
    positions = cached[:, None] + offsets + 1
    kept = (offsets < counts[:, None]) & (positions < sequences.prompt_lengths[:, None])
    kept &= sequences.scores_prompt[:, None]
    block_size = math.gcd(len(offsets), _SCORED_AT_ONCE)

    def score(block: Array, scores: tuple[Array, TopLogprobs]) -> tuple[Array, TopLogprobs]:
        slice_block = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=block * block_size, slice_size=block_size, axis=1
        )
        states = slice_block(hidden)
        block_positions = slice_block(positions)
        live = slice_block(kept)
        logits = output_logits(model, states, live)
        recorded, logsumexp = scores[1].record(model.route, logits, block_positions, live)
        token_logits = jnp.take_along_axis(logits, sequences.tokens_at(block_positions)[..., None], axis=-1)[..., 0]
        cells = jnp.arange(len(live))[:, None], jnp.where(live, block_positions, sequences.tokens.shape[1])
        return scores[0].at[cells].set(token_logits - logsumexp, mode="drop"), recorded

    blocks = jnp.where(kept, offsets // block_size + 1, 0).max()
    logprobs, recorded = jax.lax.fori_loop(0, blocks, score, (sequences.logprobs, top_logprobs))
    return sequences._replace(logprobs=logprobs, top_logprobs=recorded)


def with_penalties(
    choose: Callable[[Array], Array], logits: Array, sequences: Sequences, tree: Tree, ancestry: Array
) -> Array:
    """Applies biases, penalties and `min_tokens` to the logits, and returns `choose` of the result.

    The penalties at a node count the draft tokens on its path as generated.
    """
    repetition, frequency, presence = (value[:, None, None] for value in sequences.settings.penalties)
    batch, nodes, vocab_size = logits.shape
    bias = sequences.settings.bias
    min_lengths = sequences.settings.min_lengths
    end_tokens = sequences.settings.end_tokens

    def apply(logits: Array) -> Array:
        rows = jnp.arange(batch)[:, None]
        positions = jnp.arange(sequences.tokens.shape[1])

        def count_before(ends: Array) -> Array:
            counted = (positions < ends[:, None]).astype(jnp.int32)
            return jnp.zeros((batch, vocab_size), jnp.int32).at[rows, sequences.tokens].add(counted)[:, None]

        drafted = ancestry.at[:, :, 0].set(False).astype(jnp.int32)  # the root is among the row's tokens
        on_path = jnp.zeros(logits.shape, jnp.int32)
        on_path = on_path.at[rows[..., None], jnp.arange(nodes)[:, None], tree.tokens[:, None, :]].add(drafted)
        seen = count_before(sequences.lengths) + on_path
        generated = seen - count_before(sequences.prompt_lengths)

        logits = jnp.where(seen > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits = jnp.where(generated > 0, logits - frequency * generated - presence, logits)
        if min_lengths is not None:
            is_end = jnp.any(jnp.arange(vocab_size)[:, None] == end_tokens[:, None], axis=-1)
            is_early = sequences.lengths[:, None] + drafted.sum(axis=-1) < min_lengths[:, None]
            logits = jnp.where(is_early[..., None] & is_end[:, None], jnp.minimum(logits, _LAST_RESORT), logits)
        if bias is None:
            return logits
        return logits + jnp.zeros((batch, vocab_size), logits.dtype).at[rows, bias.tokens].add(bias.values)[:, None]

    needed = jnp.any((repetition != 1) | (frequency != 0) | (presence != 0))
    if bias is not None:
        needed |= jnp.any(bias.values != 0)
    if min_lengths is not None:
        needed |= jnp.any(sequences.lengths < min_lengths)
    is_used = planned_feature(sequences.plan, "penalties")
    return if_needed(is_used, needed, lambda: choose(apply(logits)), lambda: choose(logits))
