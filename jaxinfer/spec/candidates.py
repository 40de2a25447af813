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
# How a trained drafter's view weighs on lookup's guess. They are chosen, not fitted.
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
    """Possible next tokens with their acceptance probabilities, both [..., count]. Zero marks an empty place."""

    tokens: Array
    chances: Array

    @classmethod
    def none(cls, *shape: int) -> "Candidates":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def scaled(self, factor: Array | float) -> "Candidates":
        return self._replace(chances=self.chances * jnp.asarray(factor)[..., None])

    def of_nodes(self, nodes: Array) -> "Candidates":
        """Selects the lists of [batch, n] nodes from [batch, room, count]."""
        return Candidates(*(jnp.take_along_axis(field, nodes[..., None], axis=1, mode="clip") for field in self))

    def best(self, count: int) -> "Candidates":
        chances, order = jax.lax.top_k(self.chances, count)
        return Candidates(jnp.take_along_axis(self.tokens, order, axis=-1, mode="clip"), chances)


def merge(*sources: Candidates) -> Candidates:
    """Joins lists. A token that several name gets the sum of its chances, at its first place."""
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
    """[batch, nodes, pieces] -> the best [batch, nodes, GUESSES], for the token at each of `positions`.

    A guess of lookup's that has several pieces is as likely as its first.
    """
    likeliest, log_total = _likeliest(route, logits, live)
    pieces = jnp.concatenate([likeliest, vocabulary.first_pieces(guesses.tokens)], axis=-1)
    tokens = jnp.concatenate([vocabulary.to_tokens(likeliest), guesses.tokens], axis=-1)
    support = jnp.sum((tokens[..., None] == guesses.tokens[..., None, :]) * guesses.chances[..., None, :], axis=-1)
    distinct = ~_is_repeat(tokens) & jnp.concatenate([jnp.ones_like(likeliest, bool), guesses.chances > 0], axis=-1)

    temperature = rule.temperature[:, None, None]
    logprobs = jnp.take_along_axis(logits, pieces, axis=-1, mode="clip") - log_total
    noisy = logprobs + temperature * gumbel_noise(rule.seed, positions, tokens)
    scores = calibration.sharpness * noisy + calibration.lookup_weight * support
    chances = jax.nn.softmax(scores, where=distinct & _within_filters(logprobs, likeliest.shape[-1], rule))
    return Candidates(tokens, jnp.nan_to_num(chances) * calibration.coverage).best(GUESSES)


def head_candidates(
    route: Route, logits: Array, live: Array, vocabulary: Array | None, rule: SamplingRule, positions: Array
) -> Candidates:
    """As `draft_model_candidates`, without lookup, for a head whose rows are the tokens of `vocabulary`."""
    likeliest, log_total = _likeliest(route, logits, live)
    logprobs = jnp.take_along_axis(logits, likeliest, axis=-1, mode="clip") - log_total
    tokens = likeliest if vocabulary is None else jnp.take(vocabulary, likeliest, mode="clip")

    noisy = logprobs + rule.temperature[:, None, None] * gumbel_noise(rule.seed, positions, tokens)
    chances = jax.nn.softmax(noisy, where=_within_filters(logprobs, likeliest.shape[-1], rule))
    chances *= jnp.exp(logprobs).sum(axis=-1, keepdims=True)
    return Candidates(tokens, jnp.where(live[..., None], jnp.nan_to_num(chances), 0)).best(GUESSES)


def blend(draft_candidates: Candidates, guesses: Candidates) -> Candidates:
    """Merges a trained drafter's candidates with lookup's, as independent evidence."""
    same = draft_candidates.tokens[..., None] == guesses.tokens[..., None, :]
    support = jnp.sum(draft_candidates.chances[..., None], axis=-2, where=same)
    weights = 1 - _DISAGREEMENT * draft_candidates.chances.sum(axis=-1, keepdims=True) + _AGREEMENT * support
    added = weights * guesses.chances / (1 - guesses.chances.sum(axis=-1, keepdims=True))
    return merge(draft_candidates, Candidates(guesses.tokens, added)).scaled(1 / (1 + added.sum(axis=-1))).best(GUESSES)


def _is_repeat(tokens: Array) -> Array:
    """Whether each token also stands earlier in its list."""
    return jnp.tril(tokens[..., :, None] == tokens[..., None, :], k=-1).any(axis=-1)


def _likeliest(route: Route, logits: Array, live: Array) -> tuple[Array, Array]:
    count = min(_MODEL_CANDIDATES, logits.shape[-1])
    log_total, tokens = route.summarize(logits.reshape(live.size, -1), count, live.ravel())
    return tokens.reshape(*live.shape, count), log_total.reshape(*live.shape, 1)


def _within_filters(logprobs: Array, count: int, rule: SamplingRule) -> Array:
    """Whether top-k, top-p and min-p would keep each candidate. The first `count` are the model's likeliest."""
    temperature, top_k, top_p, min_p = (value[:, None, None] for value in rule[:4])
    weights = jnp.exp((logprobs - logprobs[..., :1]) / jnp.where(temperature > 0, temperature, 1))
    likelier = logprobs[..., None, :count] > logprobs[..., None]
    share_ahead = jnp.sum(likelier * weights[..., None, :count], axis=-1) / weights[..., :count].sum(-1, keepdims=True)
    kept = ((top_k <= 0) | (likelier.sum(axis=-1) < top_k)) & (share_ahead <= top_p) & (weights >= min_p)
    return kept | (temperature == 0)
