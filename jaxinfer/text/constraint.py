"""Which tokens may come next in a constrained reply. llguidance decides that for a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import llguidance
import numpy as np

from jaxinfer.text.grammar import LIMITS, GrammarBuilder
from jaxinfer.text.tokenizer import Tokenizer


def mask_words(token_count: int) -> int:
    """A mask has a bit for each token: token t is bit t % 32 of word t // 32."""
    return -(-token_count // 32)


class Vocabulary:
    """A model's tokens, as llguidance reads them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, token_count: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self.end_tokens = tokenizer, [token for token in end_tokens if 0 <= token < token_count]
        self.tokens = [tokenizer.spell(token) for token in range(token_count)]
        self._special = {*tokenizer.grammar_tokens, *self.end_tokens}
        self.special_token_ids = [token for token in self._special if token < token_count]
        self.eos_token_id = self.end_tokens[0] if self.end_tokens else None
        self._byte_tokens = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}
        self.everything, self.not_ends = self.mask_of(range(token_count)), ~self.mask_of(self.end_tokens)
        self._compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.end_tokens or None)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that a grammar forces, as it would be in the middle of a reply."""
        for before in ("", "\n"):  # alone, it may gain a space from SentencePiece
            ids = self._tokenizer.encode_content(before + data.decode())
            spellings = list(map(self._tokenizer.spell, ids))
            while sum(map(len, spellings)) > len(data):
                del ids[0], spellings[0]
            if b"".join(spellings) == data and max(ids, default=0) < len(self.tokens) and self._special.isdisjoint(ids):
                return ids
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]  # as for a tag that is text

    def mask_of(self, tokens: Sequence[int]) -> np.ndarray:
        bits = np.zeros(32 * mask_words(len(self.tokens)), bool)
        bits[np.asarray(tokens, int)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def matcher(self, builder: GrammarBuilder, expression: str) -> llguidance.LLMatcher:
        """Compiles a grammar. Other threads run meanwhile."""
        matcher = llguidance.LLMatcher(self._compiled, builder.finish(expression), log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise builder.explain(matcher.get_error())
        return matcher


@dataclass(frozen=True)
class TokenRules:
    """The limits on a request's tokens that need no grammar."""

    vocabulary: Vocabulary
    allowed: np.ndarray  # a mask
    banned: Sequence[tuple[int, ...]]  # sequences of tokens


class Constraint:
    """What a request may generate after some tokens. It never changes, so each node of a draft tree can have its own.

    It depends on those tokens alone, which is why drafting changes no constrained reply.
    """

    def __init__(self, rules: TokenRules, matcher: llguidance.LLMatcher | None, recent: tuple[int, ...] = ()) -> None:
        self._rules, self._matcher, self._recent = rules, matcher, recent
        self._children: dict[int, Constraint] = {}  # the accepted path is walked twice: in its tree, and as output
        self.mask = rules.allowed.copy()
        for *start, last in rules.banned:
            if not start or recent[-len(start) :] == tuple(start):
                self.mask[last // 32] &= ~np.uint32(1 << last % 32)

        self.is_complete = False  # the grammar is satisfied, and allows nothing more
        self.error: str | None = None  # why no token is allowed
        if matcher:
            grammatical = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(self.mask)]
            grammatical = grammatical & rules.vocabulary.everything
            if matcher.is_error():  # llguidance would allow the end token
                self.error, grammatical = matcher.get_error().partition("\n")[0], np.zeros_like(grammatical)
            self.is_complete = not self.error and not (grammatical & rules.vocabulary.not_ends).any()
            self.mask &= grammatical
        if not (self.error or self.is_complete or self.mask.any()):
            self.error = "it allows no token there"

    def copy(self) -> "Constraint":
        """For another request. If they shared one, the slower would keep all the faster one's states alive."""
        return Constraint(self._rules, self._matcher and self._matcher.deep_copy(), self._recent)

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 32] >> token % 32 & 1)

    def after(self, token: int) -> "Constraint":
        if token not in self._children:
            matcher = self._matcher and self._matcher.deep_copy()
            if matcher:
                matcher.consume_token(token)
            longest = max(map(len, self._rules.banned), default=1)
            self._children[token] = Constraint(self._rules, matcher, (*self._recent, token)[-longest:])
        return self._children[token]

    def goes_on_after(self, token: int) -> bool:
        """Whether the token is allowed, and the model must then choose another."""
        if not self.allows(token) or token in self._rules.vocabulary.end_tokens:
            return False
        return not (self.after(token).is_complete or self.after(token).error)

    @cached_property
    def forced(self) -> int | None:
        """The next token, if only one is allowed."""
        words = np.flatnonzero(self.mask)
        if len(words) != 1 or (bits := int(self.mask[words[0]])).bit_count() != 1:
            return None
        return 32 * int(words[0]) + bits.bit_length() - 1
