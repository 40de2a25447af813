"""Candidates for the next token, and estimates of the probability that the target accepts each.

The target picks the argmax of its logits plus temperature * noise, and the noise is known. If its logits are the draft
model's plus an error, the probabilities are a softmax of the draft's noisy scores.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.sampling import SamplingRule, gumbel_noise
from jaxinfer.backends.route import Route
from jaxinfer.spec.vocabulary import Vocabulary

GUESSES = 8  # at each node

_MODEL_CANDIDATES = 16
# How a trained drafter's probabilities reweight lookup's candidates in `blend`. Neither constant is fitted to data.
_DISAGREEMENT = 0.6
_AGREEMENT = 3.0


class Calibration(NamedTuple):
    """How a draft model's log-probabilities become chances. docs/drafting.md says what each set was fitted to."""

    sharpness: float
    lookup_weight: float
    coverage: float = 1.0  # the chance that the target's token is among the candidates at all


SIBLING = Calibration(1.07, 0.75)
OWN_COPY = Calibration(2.75, 0.0)
OTHER_FAMILY = Calibration(0.83, 3.4, 0.93)


class Candidates(NamedTuple):
    """Possible next tokens with their acceptance probabilities, both [..., count]. A chance of 0 marks padding."""

    tokens: Array
    chances: Array

    @classmethod
    def none(cls, *shape: int) -> "Candidates":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def scaled(self, factor: Array | float) -> "Candidates":
        return self._replace(chances=self.chances * jnp.asarray(factor)[..., None])

    def of_nodes(self, nodes: Array) -> "Candidates":
        """Gathers the candidates of the [batch, n] `nodes`: [batch, max_nodes, count] -> [batch, n, count]."""
        return Candidates(*(jnp.take_along_axis(field, nodes[..., None], axis=1, mode="clip") for field in self))

    def best(self, count: int) -> "Candidates":
        chances, order = jax.lax.top_k(self.chances, count)
        return Candidates(jnp.take_along_axis(self.tokens, order, axis=-1, mode="clip"), chances)


def merge(*sources: Candidates) -> Candidates:
    """Concatenates candidate lists. A repeated token gets the sum of its chances at its first index, and 0 after."""
    tokens, chances = (jnp.concatenate(parts, axis=-1) for parts in zip(*sources, strict=True))
    same = tokens[..., :, None] == tokens[..., None, :]
    return Candidates(tokens, jnp.where(_is_repeat(tokens), 0, jnp.where(same, chances[..., None, :], 0).sum(axis=-1)))


def draft_model_candidates(
    route: Route,
    logits: Array,
    live: Array,
    guesses: Candidates,
    rule: SamplingRule,
    positions: Array,
    vocabulary: Vocabulary,
    calibration: Calibration,
) -> Candidates:
    """Combines a draft model's logits with lookup's candidates, `guesses`, for the token at each of `positions`.

    `logits` is [batch, nodes, pieces], where pieces are the draft model's own tokens. Returns the best [batch, nodes,
    GUESSES] candidates, as the target's tokens. If a lookup candidate takes several pieces to spell, it gets the
    log-probability of its first piece.
    """
    top_pieces, logsumexp = _top_ids_and_logsumexp(route, logits, live)
    pieces = jnp.concatenate([top_pieces, vocabulary.first_pieces(guesses.tokens)], axis=-1)
    tokens = jnp.concatenate([vocabulary.to_tokens(top_pieces), guesses.tokens], axis=-1)
    lookup_chances = jnp.sum(
        (tokens[..., None] == guesses.tokens[..., None, :]) * guesses.chances[..., None, :], axis=-1
    )
    is_candidate = ~_is_repeat(tokens) & jnp.concatenate(
        [jnp.ones_like(top_pieces, bool), guesses.chances > 0], axis=-1
    )

    temperature = rule.temperature[:, None, None]
    logprobs = jnp.take_along_axis(logits, pieces, axis=-1, mode="clip") - logsumexp
    noisy_logprobs = logprobs + temperature * gumbel_noise(rule.seed, positions, tokens)
    scores = calibration.sharpness * noisy_logprobs + calibration.lookup_weight * lookup_chances
    chances = jax.nn.softmax(scores, where=is_candidate & _within_filters(logprobs, top_pieces.shape[-1], rule))
    return Candidates(tokens, jnp.nan_to_num(chances) * calibration.coverage).best(GUESSES)


def head_candidates(
    route: Route, logits: Array, live: Array, vocabulary: Array | None, rule: SamplingRule, positions: Array
) -> Candidates:
    """As `draft_model_candidates`, without lookup, for a head whose rows are the tokens of `vocabulary`."""
    top_ids, logsumexp = _top_ids_and_logsumexp(route, logits, live)
    logprobs = jnp.take_along_axis(logits, top_ids, axis=-1, mode="clip") - logsumexp
    tokens = top_ids if vocabulary is None else jnp.take(vocabulary, top_ids, mode="clip")

    noisy_logprobs = logprobs + rule.temperature[:, None, None] * gumbel_noise(rule.seed, positions, tokens)
    chances = jax.nn.softmax(noisy_logprobs, where=_within_filters(logprobs, top_ids.shape[-1], rule))
    chances *= jnp.exp(logprobs).sum(axis=-1, keepdims=True)
    return Candidates(tokens, jnp.where(live[..., None], jnp.nan_to_num(chances), 0)).best(GUESSES)


def blend(draft_candidates: Candidates, guesses: Candidates) -> Candidates:
    """Merges a trained drafter's candidates with lookup's candidates, `guesses`, as independent evidence."""
    is_same_token = draft_candidates.tokens[..., None] == guesses.tokens[..., None, :]
    drafter_chances = jnp.sum(draft_candidates.chances[..., None], axis=-2, where=is_same_token)
    weights = 1 - _DISAGREEMENT * draft_candidates.chances.sum(axis=-1, keepdims=True) + _AGREEMENT * drafter_chances
    odds = weights * guesses.chances / (1 - guesses.chances.sum(axis=-1, keepdims=True))
    return merge(draft_candidates, Candidates(guesses.tokens, odds)).scaled(1 / (1 + odds.sum(axis=-1))).best(GUESSES)


def _is_repeat(tokens: Array) -> Array:
    """Whether each token also stands earlier in its list."""
    return jnp.tril(tokens[..., :, None] == tokens[..., None, :], k=-1).any(axis=-1)


def _top_ids_and_logsumexp(route: Route, logits: Array, live: Array) -> tuple[Array, Array]:
    """Returns each node's top token ids, [batch, nodes, count], and its logits' log-sum-exp, [batch, nodes, 1]."""
    count = min(_MODEL_CANDIDATES, logits.shape[-1])
    logsumexp, tokens = route.summarize(logits.reshape(live.size, -1), count, live.ravel())
    return tokens.reshape(*live.shape, count), logsumexp.reshape(*live.shape, 1)


def _within_filters(logprobs: Array, count: int, rule: SamplingRule) -> Array:
    """Whether top-k, top-p and min-p would keep each candidate. The first `count` are the model's likeliest."""
    temperature, top_k, top_p, min_p = (value[:, None, None] for value in rule[:4])
    weights = jnp.exp((logprobs - logprobs[..., :1]) / jnp.where(temperature > 0, temperature, 1))
    likelier = logprobs[..., None, :count] > logprobs[..., None]
    share_ahead = jnp.sum(likelier * weights[..., None, :count], axis=-1) / weights[..., :count].sum(-1, keepdims=True)
    kept = ((top_k <= 0) | (likelier.sum(axis=-1) < top_k)) & (share_ahead <= top_p) & (weights >= min_p)
    return kept | (temperature == 0)
