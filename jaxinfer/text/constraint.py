"""Which tokens may come next in a constrained reply. llguidance decides that for a grammar."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property

import llguidance
import numpy as np

from jaxinfer.text.grammar import LIMITS, GrammarBuilder
from jaxinfer.text.parsers.reply_check import ReplyCheck
from jaxinfer.text.parsers.reply_spec import ReplySpec
from jaxinfer.text.schema.unique_keys import UniqueKeys
from jaxinfer.text.tokenizer import Tokenizer

MASK_PATIENCE_S = 0.01  # how long a batch waits for one request's masks, before it goes on without them
SLOW_MASK_S = 0.003  # see `TokenRules.slow_mask_s`

_BACKGROUND = ThreadPoolExecutor(1024, "jaxinfer-masks")  # it starts a thread only if none is idle


def mask_words(unpadded_vocab_size: int) -> int:
    """The number of 32-bit words in a mask. Token t is bit t % 32 of word t // 32."""
    return -(-unpadded_vocab_size // 32)


class Vocabulary:
    """A model's tokens, as llguidance reads them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, unpadded_vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.end_tokens = [token for token in end_tokens if 0 <= token < unpadded_vocab_size]
        self.tokens = [tokenizer.spell(token) for token in range(unpadded_vocab_size)]
        self._special = {*tokenizer.grammar_tokens, *self.end_tokens}
        self.special_token_ids = [token for token in self._special if token < unpadded_vocab_size]
        self.eos_token_id = self.end_tokens[0] if self.end_tokens else None
        self._byte_tokens = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}
        self.everything = self.mask_of(range(unpadded_vocab_size))
        self.not_ends = ~self.mask_of(self.end_tokens)
        self._compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.end_tokens or None)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that a grammar forces, as it would be in the middle of a reply."""
        for before in ("", "\n"):  # with nothing before it, the text may gain a space from SentencePiece
            ids = self._tokenizer.encode_content(before + data.decode())
            spellings = list(map(self._tokenizer.spell, ids))
            while sum(map(len, spellings)) > len(data):
                del ids[0], spellings[0]
            if b"".join(spellings) == data and max(ids, default=0) < len(self.tokens) and self._special.isdisjoint(ids):
                return ids
        return self.encode_as_byte_tokens(data)  # as for a tag that is text

    def encode_as_byte_tokens(self, data: bytes) -> list[int]:
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def mask_of(self, tokens: Sequence[int]) -> np.ndarray:
        bits = np.zeros(32 * mask_words(len(self.tokens)), bool)
        bits[np.asarray(tokens, int)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def matcher(self, builder: GrammarBuilder, expression: str, *, forces: bool = True) -> llguidance.LLMatcher:
        """Compiles a grammar. Other threads run meanwhile.

        With `forces`, text that the grammar fixes is allowed only in its usual tokenization.
        """
        grammar = builder.finish(expression, forces=forces)
        matcher = llguidance.LLMatcher(self._compiled, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise builder.explain(matcher.get_error())
        return matcher


@dataclass(frozen=True)
class TokenRules:
    """The part of a constraint that is the same at every position."""

    vocabulary: Vocabulary
    allowed: np.ndarray  # a mask
    banned: Sequence[tuple[int, ...]]  # sequences of tokens
    check: ReplyCheck
    reply: ReplySpec | None  # has the tools' schemas as they are enforced; the reply's parser must use the same
    # After a mask that takes this long, the next mask is computed in a background thread. At 0, every mask is.
    slow_mask_s: float


class Constraint:
    """What a request may generate after some tokens. It is immutable, so each node of a draft tree can have its own.

    It depends on those tokens alone, which is why drafting changes no constrained reply.
    """

    def __init__(
        self,
        rules: TokenRules,
        matchers: Sequence[llguidance.LLMatcher],
        unique_keys: UniqueKeys | None = None,
        recent: tuple[int, ...] = (),
    ) -> None:
        started = time.thread_time()
        self.rules = rules
        self._matchers = matchers
        self._unique_keys = unique_keys
        self._recent = recent
        # Cached, as the accepted path is walked twice: in the draft tree, and as output.
        self._children: dict[int, Future[Constraint]] = {}
        self.mask = rules.allowed.copy()
        banned = [last for *start, last in rules.banned if not start or recent[-len(start) :] == tuple(start)]
        for token in banned + (unique_keys.forbidden_tokens() if unique_keys else []):
            self.mask[token // 32] &= ~np.uint32(1 << token % 32)

        self.error: str | None = None  # why no token is allowed
        grammar_mask = rules.vocabulary.everything
        for matcher in matchers:
            grammar_mask = grammar_mask & np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(self.mask)]
            if matcher.is_error():  # llguidance would allow the end token
                self.error = matcher.get_error().partition("\n")[0]
                grammar_mask = np.zeros_like(grammar_mask)
        self.mask &= grammar_mask
        # The grammar is satisfied, and allows nothing more.
        self.is_complete = not (self.error or (grammar_mask & rules.vocabulary.not_ends).any()) and self._is_accepting()
        if not (self.error or self.is_complete or self.mask.any()):
            self.error = "it allows no token there"
        self._seconds = time.thread_time() - started

    @property
    def has_grammar(self) -> bool:
        return bool(self._matchers)

    def copy(self) -> "Constraint":
        """A copy for another request.

        With a shared constraint, the slower request would keep every later state alive.
        """
        matchers = [matcher.deep_copy() for matcher in self._matchers]
        return Constraint(self.rules, matchers, self._unique_keys, self._recent)

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 32] >> token % 32 & 1)

    def after(self, token: int) -> "Constraint":
        return self.start_after(token).result()

    def start_after(self, token: int, deadline: float = math.inf) -> Future["Constraint"]:
        """Starts computing the constraint after `token`, and returns its future.

        If that may be slow, a background thread computes it, and this call waits at most until `deadline`, which is a
        time of `time.monotonic`.
        """
        if token not in self._children and self._seconds < self.rules.slow_mask_s:
            computed = Future[Constraint]()
            computed.set_result(self._next(token))
            self._children[token] = computed
        elif token not in self._children:
            self._children[token] = _BACKGROUND.submit(self._next, token)
        child = self._children[token]
        if not child.done() and deadline < math.inf and self._seconds < MASK_PATIENCE_S:
            wait([child], max(deadline - time.monotonic(), 0))
        return child

    def can_continue_after(self, token: int, deadline: float) -> bool:
        """Whether the token is allowed, another token must follow it, and the next mask is ready by the deadline."""
        if not self.allows(token) or token in self.rules.vocabulary.end_tokens:
            return False
        is_late = self._seconds >= MASK_PATIENCE_S or time.monotonic() > deadline
        if is_late and token not in self._children and self._seconds >= self.rules.slow_mask_s:
            return False
        child = self.start_after(token, deadline)
        return child.done() and not (child.result().is_complete or child.result().error)

    def may_end(self, *, tokens_back: int = 0, then: bytes = b"") -> bool:
        """Whether the grammar accepts the output, with its last `tokens_back` tokens removed and `then` appended."""
        for matcher in (matcher.deep_copy() for matcher in self._matchers):
            if tokens_back and not matcher.rollback(tokens_back):
                return False
            if not (
                matcher.consume_tokens(self.rules.vocabulary.encode_as_byte_tokens(then)) and matcher.is_accepting()
            ):
                return False
        return True

    def _is_accepting(self) -> bool:
        return self.has_grammar and all(matcher.is_accepting() for matcher in self._matchers)

    def _next(self, token: int) -> "Constraint":
        matchers = [matcher.deep_copy() for matcher in self._matchers]
        for matcher in matchers:
            matcher.consume_token(token)
        longest = max(map(len, self.rules.banned), default=1)
        unique_keys = self._unique_keys and self._unique_keys.after(token)
        return Constraint(self.rules, matchers, unique_keys, (*self._recent, token)[-longest:])

    @cached_property
    def forced_token(self) -> int | None:
        """The next token, if only one is allowed."""
        words = np.flatnonzero(self.mask)
        if len(words) != 1 or (bits := int(self.mask[words[0]])).bit_count() != 1:
            return None
        return 32 * int(words[0]) + bits.bit_length() - 1
