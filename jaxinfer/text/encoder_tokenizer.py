"""Turns a text, or a query and a document, into an encoder's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tokenizers.normalizers import Lowercase

from jaxinfer.errors import ContextError, RequestError, prefix_errors_with
from jaxinfer.text.codecs import Slot
from jaxinfer.text.tokenizer import Tokenizer, check_unicode

_FIRST_CUT = 1 << 14  # characters; a longer text is tokenized only as far as is needed
_TOKENS_PER_CUT = 64  # far more than cutting a text can change


class TokenRun(NamedTuple):
    """The first `length` of some tokens. The list is not cut, so that all of a query's pairs can share it."""

    tokens: Sequence[int]
    length: int
    token_type: int = 0


@dataclass(frozen=True)
class EncoderInput:
    """One sequence, with its special tokens."""

    runs: Sequence[TokenRun]
    first_pooled: int = 0  # the tokens before this position are a prompt that pooling leaves out

    def __len__(self) -> int:
        return sum(run.length for run in self.runs)


@dataclass(frozen=True)
class TextSettings:
    """What sentence-transformers' files say about a model's texts."""

    max_length: int
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    has_token_types: bool = False


class EncoderTokenizer:
    """An encoder's tokenizer, with its prompts and its longest input. A special token's spelling is plain text."""

    def __init__(self, tokenizer: Tokenizer, settings: TextSettings) -> None:
        self.tokenizer = tokenizer
        self._settings = settings
        self.max_length = settings.max_length
        self.prompts = settings.prompts

    def choose_prompt(self, prompt: str | None, prompt_name: str | None) -> str:
        if prompt is not None and prompt_name is not None:
            raise RequestError("give either a prompt or a prompt_name")
        if prompt is not None:
            if not isinstance(prompt, str):
                raise RequestError(f"prompt must be text, not {prompt!r:.80}")
            return prompt
        if prompt_name is not None and prompt_name not in list(self.prompts):
            known = ", ".join(map(repr, self.prompts)) or "none"
            raise RequestError(f"the model has no prompt named {prompt_name!r:.80}; it has {known}")
        return self.prompts.get(prompt_name or self._settings.default_prompt_name or "", "")

    def encode(self, text: str, prompt: str = "", truncate_to: int | None = None) -> EncoderInput:
        """With `truncate_to`, a text loses its end to fit that length and the model's. Otherwise a long text raises."""
        tokens = self._tokens(text, prompt)
        room = self._room([tokens], self._single, truncate_to)
        encoded = self._fill(self._single, [tokens], [room])
        if prompt and not self._settings.pools_prompt:
            first_pooled = len(self._opening) + len(self._tokens("", prompt))
            encoded = replace(encoded, first_pooled=first_pooled)
        if encoded.first_pooled >= len(encoded):
            raise RequestError("the text has no tokens")
        return encoded

    def encode_ids(self, ids: Sequence[int], truncate_to: int | None = None) -> EncoderInput:
        """Takes ids that have their special tokens. Without those, the ids are likely to be another tokenizer's."""
        opening = self._opening
        closing = [slot.token for slot in self._single[len(opening) + 1 :]]
        end = len(ids) - len(closing)
        if end < len(opening) or [*ids[: len(opening)], *ids[end:]] != opening + closing:
            raise RequestError(
                f"this model's token ids start with {opening} and end with {closing}, and these do not; send text. "
                "LangChain sends the ids of OpenAI's tokenizer, unless it has check_embedding_ctx_length=False"
            )
        tokens = list(ids[len(opening) : end])
        return self._fill(self._single, [tokens], [self._room([tokens], self._single, truncate_to)])

    def encode_pairs(
        self, query: str, documents: Sequence[str], truncate_to: int | None = None, document_tokens: int | None = None
    ) -> list[EncoderInput]:
        """The query with each document. `truncate_to` shortens the longer of the two first.

        Before that, `document_tokens` cuts each document to that length.
        """
        query_tokens = self._tokens(query, self.choose_prompt(None, None))
        pairs = []
        for index, document in enumerate(documents):
            with prefix_errors_with(f"document {index}"):
                tokens = self._tokens(document)[:document_tokens]
                room = self._room([query_tokens, tokens], self._pair, truncate_to)
            # The shorter text keeps at least half of the room, and the longer text has the rest.
            shorter = min(len(query_tokens), len(tokens), room // 2)
            kept = (room - shorter, shorter) if len(query_tokens) > len(tokens) else (shorter, room - shorter)
            pairs.append(self._fill(self._pair, [query_tokens, tokens], kept))
        return pairs

    @cached_property
    def _single(self) -> list[Slot]:
        return self.tokenizer.special_token_template(1)

    @cached_property
    def _pair(self) -> list[Slot]:
        return self.tokenizer.special_token_template(2)

    @cached_property
    def _opening(self) -> list[int | None]:
        """The special tokens before a single text."""
        tokens = [slot.token for slot in self._single]
        return tokens[: tokens.index(None)]

    def _tokens(self, text: str, prompt: str = "") -> list[int]:
        """The text's tokens. Of a text far past `max_length`, these are only the first, but still too many."""
        if not isinstance(text, str):
            raise RequestError(f"expected a text, not {text!r:.80}")
        characters = _FIRST_CUT
        while True:
            start = text[:characters]
            if self._settings.lower_case:
                check_unicode(prompt + start)
                prompt, start = map(Lowercase().normalize_str, (prompt, start))
            tokens = self.tokenizer.encode_content(start, prefix=prompt)
            if characters >= len(text) or len(tokens) > self.max_length + _TOKENS_PER_CUT:
                return tokens
            characters *= 4

    def _room(self, texts: Sequence[Sequence[int]], template: Sequence[Slot], truncate_to: int | None) -> int:
        """How many tokens the texts may have together. Raises if they have more, and are not to be truncated."""
        special = len(template) - len(texts)
        length = special + sum(map(len, texts))
        if truncate_to is None and length > self.max_length:
            message = f"the input has at least {length} tokens, and the model takes {self.max_length}"
            raise ContextError(f"{message}; split the text, or set truncate", length, self.max_length)
        limit = min(truncate_to or self.max_length, self.max_length)
        if limit < len(template):
            raise RequestError(f"a length of {limit} leaves no room for text beside the {special} special tokens")
        return limit - special

    def _fill(self, template: Sequence[Slot], texts: Sequence[list[int]], limits: Sequence[int]) -> EncoderInput:
        """Puts the texts in the template's slots, each with at most its limit of tokens."""
        remaining_texts = zip(texts, limits, strict=True)
        runs = []
        for slot in template:
            tokens, limit = next(remaining_texts) if slot.token is None else ([slot.token], 1)
            token_type = slot.token_type if self._settings.has_token_types else 0
            runs.append(TokenRun(tokens, min(len(tokens), limit), token_type))
        return EncoderInput(runs)
