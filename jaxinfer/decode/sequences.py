"""A batch of sequences as the decoding loop sees it."""

from collections.abc import Iterable
from enum import IntEnum
from numbers import Integral
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.sampling import RunPlan, SamplingRule
from jaxinfer.backends.route import Route
from jaxinfer.decode.processors import Processors
from jaxinfer.defaults import MAX_TOP_LOGPROBS
from jaxinfer.errors import ContextError, RequestError
from jaxinfer.kv_cache.paged import pages_for
from jaxinfer.models.hooks import BatchedIntervention, LayerHook


class TopLogprobs(NamedTuple):
    """The likeliest tokens at recent positions. Position p is at p % window, and the host reads them after a run."""

    tokens: Array  # [batch, window, count], best first
    logprobs: Array

    @staticmethod
    def count(vocab_size: int) -> int:
        return min(MAX_TOP_LOGPROBS, vocab_size)

    def record(self, route: Route, logits: Array, positions: Array, kept: Array) -> tuple["TopLogprobs", Array]:
        """Stores the top of [batch, nodes, vocab] logits, where `kept`. Also returns each node's log-sum-exp."""
        batch, window, count = self.tokens.shape
        flat = logits.reshape(kept.size, -1)
        logsumexp, tokens = route.summarize(flat, count, kept.ravel())
        logprobs = jnp.take_along_axis(flat, tokens, axis=-1, mode="clip") - logsumexp[:, None]
        cells = jnp.repeat(jnp.arange(batch), kept.shape[1]), jnp.where(kept, positions % window, window).ravel()
        new = self.tokens.at[cells].set(tokens, mode="drop"), self.logprobs.at[cells].set(logprobs, mode="drop")
        return TopLogprobs(*new), logsumexp.reshape(kept.shape)


class Status(IntEnum):
    """Whether a sequence is still running, or why it ended."""

    RUNNING = 0
    STOPPED = 1  # on an end token
    AT_LIMIT = 2
    BROKEN = 3  # the logits were not finite
    BAD_INTERVENTION = 4  # an intervention's result was not finite


class Penalties(NamedTuple):
    """Each row's penalties on repeated tokens."""

    repetition: Array  # divides the positive logit, or multiplies the negative one, of any token so far; 1 is off
    frequency: Array  # subtracted for each time that a token was generated
    presence: Array  # subtracted once if a token was generated


class Bias(NamedTuple):
    """Each row's `logit_bias`. Both fields are [batch, count], and padded with zeros."""

    tokens: Array
    values: Array


class RequestSettings(NamedTuple):
    """What each request asked for, as arrays with a row for each. A field that is None costs nothing."""

    rule: SamplingRule
    penalties: Penalties
    end_tokens: Array  # [batch, count], padded with -1
    scopes: Array  # uint32 [batch, 2]: a hash of `cache_salt`
    bias: Bias | None = None
    speculative: Array | None = None  # if False, the row's tree has only its root
    wants_top_logprobs: Array | None = None
    min_lengths: Array | None = None  # the length below which a row chooses no end token
    adapter_indices: Array | None = None  # [batch, 1]; see `Adapters.indices`
    in_group: Array | None = None  # whether other requests sample from the same prompt


class Sequences(NamedTuple):
    """A batch of sequences on the device: their tokens, lengths and settings. Fields are [batch] unless marked."""

    tokens: Array  # [batch, width]: the prompt, then the output
    logprobs: Array  # [batch, width], of the generated tokens, and of a scored prompt
    sources: Array  # int8 [batch, width]: 1 + an index into `Drafter.sources`, or 0 if nothing guessed the token
    page_table: Array  # [batch, pages of a row]: where the row is cached, in the target's pool and in any other
    lengths: Array
    prompt_lengths: Array
    limits: Array  # the length at which a row ends
    status: Array
    steps: Array
    settings: RequestSettings
    top_logprobs: TopLogprobs | None = None
    scores_prompt: Array | None = None  # whether a row wants its prompt's log-probabilities; needs `top_logprobs`
    pauses: Array | None = None  # prefill caches no more tokens than this
    plan: RunPlan | None = None  # static
    next_masks: Array | None = None  # for a drafter under a grammar, uint32 [batch, words]: what may come next
    processors: Processors | None = None
    position_offsets: Array | None = None  # see `rope_positions`
    interventions: tuple[BatchedIntervention, ...] = ()
    # By layer, [batch, window, width]: the hidden states of recent tokens. Position p is at p % window.
    hidden_states: dict[int, Array] | None = None

    @classmethod
    def greedy(cls, tokens: Array, lengths: Array, end_tokens: tuple[int, ...] = ()) -> "Sequences":
        """Prompts that are decoded greedily to an end token or the end of their buffer, each in pages of its own."""
        batch, width = tokens.shape

        def column(value: float, dtype: type = jnp.float32) -> Array:
            return jnp.full(batch, value, dtype)

        settings = RequestSettings(
            rule=SamplingRule(column(0), column(0, jnp.int32), column(1), column(0), jnp.zeros((batch, 2), jnp.uint32)),
            penalties=Penalties(column(1), column(0), column(0)),
            # Never empty: JAX 0.11.2 crashes on an empty constant inside shard_map.
            end_tokens=jnp.array([end_tokens or (-1,)] * batch, jnp.int32),
            scopes=jnp.zeros((batch, 2), jnp.uint32),
        )
        return cls(
            tokens=tokens,
            logprobs=jnp.zeros(tokens.shape, jnp.float32),
            sources=jnp.zeros(tokens.shape, jnp.int8),
            page_table=jnp.arange(batch * pages_for(width), dtype=jnp.int32).reshape(batch, -1),
            lengths=lengths,
            prompt_lengths=jnp.copy(lengths),
            limits=column(width, jnp.int32),
            status=column(Status.RUNNING.value, jnp.int32),
            steps=column(0, jnp.int32),
            settings=settings,
        )

    def with_settings(self, **fields: Any) -> "Sequences":
        return self._replace(settings=self.settings._replace(**fields))

    @property
    def rule(self) -> SamplingRule:
        return self.settings.rule

    @property
    def scopes(self) -> Array:
        return self.settings.scopes

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING.value

    @property
    def failed(self) -> Array:
        return self.status >= Status.BROKEN.value

    @property
    def last_tokens(self) -> Array:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def rope_positions(self, cached: Array) -> Array:
        """The position of each row's token after `cached` tokens. With M-RoPE, a picture's tokens share positions."""
        return cached if self.position_offsets is None else cached + self.position_offsets

    def before_pause(self, cached: Array, counts: Array) -> Array:
        """How many of `counts` more tokens prefill may cache."""
        return counts if self.pauses is None else jnp.minimum(counts, self.pauses - cached)

    def tokens_at(self, positions: Array) -> Array:
        """Gathers the tokens at [batch, n] positions. A position outside the buffer reads the buffer's nearest end."""
        return jnp.take_along_axis(self.tokens, jnp.maximum(positions, 0), axis=1, mode="clip")

    def with_sources(self, positions: Array, sources: Array, guessed: Array) -> "Sequences":
        """Notes which source guessed the token at each position, where `guessed`. The arguments are [batch, n]."""
        cells = jnp.arange(len(positions))[:, None], jnp.where(guessed, positions, self.tokens.shape[1])
        return self._replace(sources=self.sources.at[cells].set((sources + 1).astype(jnp.int8), mode="drop"))

    def with_hidden_states(self, hook: LayerHook, positions: Array, kept: Array) -> "Sequences":
        """Stores the hidden states of a pass's `kept` tokens. The arguments are [batch, nodes]."""

        def store(layer: int, buffer: Array) -> Array:
            window = buffer.shape[1]
            cells = jnp.arange(len(kept))[:, None], jnp.where(kept, positions % window, window)
            return buffer.at[cells].set(hook.read(layer), mode="drop")

        if self.hidden_states is None:
            return self
        return self._replace(hidden_states={layer: store(layer, old) for layer, old in self.hidden_states.items()})


def is_in_mask(masks: Array, tokens: Array) -> Array:
    """Whether each token's bit is set in its bitmask: uint32 [..., words] and [..., n] -> bool [..., n]."""
    words = jnp.take_along_axis(masks, tokens // 32, axis=-1, mode="fill", fill_value=0)
    return (words >> (tokens % 32).astype(jnp.uint32)) & 1 == 1


def check_token_ids(ids: Iterable[Any], vocab_size: int) -> None:
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise RequestError(f"a token id must be a whole number, not {token!r:.80}")
        if not 0 <= int(token) < vocab_size:
            raise RequestError(f"token id {token} is outside the vocabulary, 0 to {vocab_size - 1}")


def check_context(prompt_length: int, context_length: int, *, new_tokens: int) -> None:
    if prompt_length + new_tokens > context_length:
        including = ", output included" if new_tokens else ""
        message = f"the prompt has {prompt_length} tokens, and the context holds {context_length}{including}"
        raise ContextError(message, prompt_length, context_length - new_tokens)
