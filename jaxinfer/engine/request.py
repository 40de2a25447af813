"""A request's state on the host. The device's copy is rebuilt from it for every run."""

import secrets
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.backends.reference.sampling import SamplingRule
from jaxinfer.decode.sequences import Bias, Penalties, RequestSettings
from jaxinfer.decode.stats import SpeculationStats
from jaxinfer.defaults import MAX_BIASED_TOKENS, MAX_STOP_TOKENS
from jaxinfer.engine.interventions import RequestIntervention
from jaxinfer.engine.lora_bank import ServedLora
from jaxinfer.engine.pictures import PictureSpan
from jaxinfer.kv_cache.allocator import Key, extend_keys, scope_of
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.constraint import Constraint
from jaxinfer.text.parsers.events import Event
from jaxinfer.text.parsers.reply_spec import ReplySpec


class Token(NamedTuple):
    """A generated or scored token, with its log-probability."""

    id: int
    logprob: float
    source: str  # what guessed it: one of `Drafter.sources`, or "target"
    top_logprobs: dict[int, float]  # the likeliest ids at its position
    text: str = ""  # the text that the token added, which is empty while a character or a stop string is incomplete
    events: Sequence[Event] = ()  # of a reply: what the parser learned from it
    weights_version: int = 0


class Prediction(NamedTuple):
    """The target's likeliest tokens at one position, best first."""

    tokens: np.ndarray
    logprobs: np.ndarray


class RowState(NamedTuple):
    """The part of the decoding loop's state that follows a request from one batch to the next."""

    draft: Any  # its row of `DraftState.rows`; None until it first runs after being admitted
    stats: SpeculationStats


@dataclass
class RequestBlocks:
    """The pages of the KV cache that a running request holds, and how far they are filled."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens in those pages
    draft_cached: int | None = None  # the same count for a draft model, which may lag
    published: int = 0  # pages that are in the prefix cache, and never written again
    since_ns: int = field(default_factory=time.time_ns)
    # For `HybridCacheManager`.
    slot: int = 0
    next_checkpoint_at: int | None = None  # the position where prefill stops next, to save a state checkpoint
    final_checkpoint_at: int = 0  # the position of the checkpoint near the prompt's end
    prefix_hit_length: int = 0  # of the longest prefix whose pages were found in the cache
    interim_checkpoints: list[Key] = field(default_factory=list)
    shared_checkpoints_at: tuple[int, ...] = ()  # the positions of the checkpoints for other conversations
    last_checkpoint_at: int = 0
    resume_checkpoint: Key | None = None  # where a long prefill goes on, if it is aborted and sent again


class Request:
    """One prompt with its sampling settings, the tokens generated so far, and its part of the cache."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        context_length: int,
        end_tokens: tuple[int, ...],
        reply: ReplySpec | None = None,
        constraint: Constraint | None = None,
        lora: ServedLora | None = None,
        in_group: bool = False,
    ) -> None:
        self.params = params
        self.end_tokens = end_tokens
        self.reply = reply  # to a conversation; otherwise the output continues the prompt's text
        self.constraint = constraint  # on the token after `tokens`
        self.next_constraint: Future[Constraint] | None = None  # the request waits while another thread computes this
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.lora = lora
        self.in_group = in_group
        self.tokens = list(prompt)  # the output is appended
        self.prompt_length = len(prompt)
        self.limit = min(len(prompt) + params.max_tokens, context_length)
        self.shared_lengths: Sequence[int] = ()  # of the prefixes with which other conversations are likely to start
        self.pictures: Sequence[PictureSpan] = ()
        self.interventions: Sequence[RequestIntervention] = ()
        self.read_layers: tuple[int, ...] = ()
        self.hidden_states: list[np.ndarray] = []  # each [layers, width], from `first_to_read` on
        self.unscored = 1  # the prompt's first tokens, which `params.prompt_logprobs` leaves out
        self.scored: list[Token] = []  # the prompt's later tokens, as far as they are scored
        self.predictions: list[Prediction] | None = None  # for each generated token, if the drafter learns from them
        self.arrived_at = time.perf_counter()
        self.is_finished = False

        self.row_state = RowState(None, SpeculationStats.new_row())
        self.blocks = RequestBlocks()
        self.keys: list[Key] = []  # the prefix hash of each full page
        self.cached_tokens = 0  # how many prompt tokens the prefix cache supplied
        self.most_cached = 0  # so that reusing its own pages after a preemption does not count as a hit

    @property
    def scope(self) -> bytes:
        """The namespace of the request's cached pages. Sharing needs the same `cache_salt` and adapter weights."""
        return scope_of(self.params.cache_salt, self.lora.digest if self.lora else b"")

    def extend_keys(self) -> None:
        """Gives a key to each full page that has none yet."""
        extend_keys(self.keys, self.tokens, self.scope, self._changes)

    def shares_prefix(self, other: "Request", length: int) -> bool:
        """Whether the first `length` tokens of both requests have the same keys and values."""

        def prefix(request: Request) -> tuple[object, ...]:
            changes = [(start, digest) for start, digest in request._changes if start < length]
            return request.scope, changes, request.tokens[:length]

        return prefix(self) == prefix(other)

    @property
    def _changes(self) -> list[tuple[int, bytes]]:
        """The first position and the digest of all that changes the states and not the tokens."""
        changes = [(span.start, span.encoding.digest) for span in self.pictures]
        for intervention in self.interventions:
            picture = self.picture_cut_at(intervention.start)  # whose earlier tokens attend to the changed tokens
            first = picture.start if picture else intervention.start
            changes.append((first, b"%d:" % intervention.start + intervention.digest))
        return changes

    def count_cache_hit(self) -> None:
        """Notes that the cache has just supplied the tokens up to `blocks.cached`."""
        self.cached_tokens += max(min(self.blocks.cached, self.prompt_length) - self.most_cached, 0)

    def pictures_in_next(self, tokens: int) -> list[PictureSpan]:
        """The pictures that have a token among that many after the cached tokens."""
        start = self.blocks.cached
        return [span for span in self.pictures if span.indices_within(start, start + tokens)]

    def position_offset_at(self, index: int) -> int:
        """The position of the token with that index, less the index. In a picture, it is that of the first token."""
        return sum(span.position_offset for span in self.pictures if span.end <= index)

    def picture_cut_at(self, index: int) -> PictureSpan | None:
        """The picture that needs a pass to itself, and that a pause after `index` tokens would cut."""
        return next((span for span in self.pictures if span.layout.two_way and span.start < index < span.end), None)

    @cached_property
    def settings(self) -> RequestSettings:
        """The request's row of the settings that the loop reads. A new per-request setting is one more field here."""
        params = self.params
        bias = self.params.logit_bias or {}

        # NumPy arrays stand in for JAX's, hence Any.
        def array(value: Any, dtype: type = np.float32) -> Any:
            return np.array(value, dtype)

        def padded(values: Iterable[float], size: int, dtype: type, padding: int = 0) -> Any:
            return array([*values, *[padding] * size][:size], dtype)

        seed = array(divmod(self.seed, 1 << 32), np.uint32)
        lookup_scope = scope_of(params.cache_salt, ascii(params.lora).encode() if self.lora else b"")
        # Under a grammar, the host decides whether a stop token may end the output.
        stop_tokens = () if self.constraint and self.constraint.has_grammar else params.stop_token_ids or ()
        end_tokens = *(() if params.ignore_eos else self.end_tokens), *stop_tokens
        return RequestSettings(
            rule=SamplingRule(
                array(params.temperature), array(params.top_k, np.int32), array(params.top_p), array(params.min_p), seed
            ),
            penalties=Penalties(
                *map(array, (params.repetition_penalty, params.frequency_penalty, params.presence_penalty))
            ),
            end_tokens=padded(end_tokens, len(self.end_tokens) + MAX_STOP_TOKENS, np.int32, padding=-1),
            scopes=array(divmod(int.from_bytes(lookup_scope[:8]), 1 << 32), np.uint32),
            bias=Bias(padded(bias, MAX_BIASED_TOKENS, np.int32), padded(bias.values(), MAX_BIASED_TOKENS, np.float32)),
            speculative=array(params.speculative, bool),
            wants_top_logprobs=array(self.wants_top_logprobs, bool),
            min_lengths=array(min(self.prompt_length + params.min_tokens, self.limit), np.int32),
            adapter_indices=array([self.lora.bank_index if self.lora else -1], np.int32),
            in_group=array(self.in_group, bool),
        )

    @property
    def wants_top_logprobs(self) -> bool:
        return bool(self.params.top_logprobs) or self.predictions is not None

    @property
    def can_run(self) -> bool:
        return not self.is_finished and self.next_constraint is None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncached(self) -> int:
        """How many tokens prefill has yet to compute. Once there is output, the last token is left to decoding."""
        return len(self.tokens) - bool(self.generated) - self.blocks.cached

    @property
    def next_to_score(self) -> int:
        return self.unscored + len(self.scored)

    @property
    def is_scoring(self) -> bool:
        return self.params.prompt_logprobs and self.next_to_score < self.prompt_length

    @property
    def first_to_read(self) -> int:
        return 0 if self.params.prompt_hidden_states else self.prompt_length - 1

    @property
    def next_to_read(self) -> int:
        return self.first_to_read + len(self.hidden_states)

    @property
    def reusable(self) -> int:
        """How many leading tokens the prefix cache may supply: those whose logits and hidden states are not needed."""
        without_logits = (self.next_to_score if self.is_scoring else len(self.tokens)) - 1
        return min(without_logits, self.next_to_read) if self.read_layers else without_logits
