"""Compiles what a request's settings and its conversation demand of its output into a `Constraint`."""

import threading
from collections.abc import Sequence
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.constraint import Constraint, TokenRules, Vocabulary
from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.parsers.reply import ReplySpec, reply_grammar
from jaxinfer.text.tokenizer import Tokenizer


def needs_masks(params: SamplingParams) -> bool:
    return params.has_grammar or bool(params.allowed_token_ids or params.bad_words)


class ConstraintCompiler:
    """Makes constraints for one model. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, token_count: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._token_count, self._end_tokens = tokenizer, token_count, end_tokens
        self._vocabulary: Vocabulary | None = None
        self._last: tuple[SamplingParams, ReplySpec | None, Constraint] | None = None
        self._lock = threading.Lock()

    def warm_up(self) -> Vocabulary:
        """Indexes the vocabulary, which takes about a second, unless that is done."""
        with self._lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._token_count, self._end_tokens)
            return self._vocabulary

    def compile(self, params: SamplingParams, reply: ReplySpec | None) -> Constraint | None:
        """None if the output is free. It raises `RequestError` if the demand cannot be enforced."""
        if not (needs_masks(params) or (reply and reply.constrains_calls)):
            return None
        # The prompts of one call share their params, and so one compiled grammar. Other callers never do, as they
        # could tell from the time that it took what this one had asked for.
        if (last := self._last) and last[0] is params and last[1] == reply and not (same := last[2].copy()).error:
            return same
        try:
            constraint = self._compile(params, reply)
        except (RecursionError, UnicodeError) as error:
            raise RequestError(f"the constraint nests too deeply, or is not valid Unicode: {error!s:.80}") from None
        self._last = params, reply, constraint
        return constraint.copy()

    def _compile(self, params: SamplingParams, reply: ReplySpec | None) -> Constraint:
        has_grammar = params.has_grammar or bool(reply and reply.constrains_calls)
        if has_grammar and params.ignore_eos:
            raise RequestError("ignore_eos cannot go with a grammar, which decides where the output ends")
        vocabulary, matcher = self.warm_up(), None
        if has_grammar:
            builder = GrammarBuilder(self._tokenizer)
            answer = _answer_grammar(builder, params)
            matcher = vocabulary.matcher(builder, reply_grammar(builder, reply, answer) if reply else str(answer))
            if reply and reply.begun:
                _continue_from(reply.begun, matcher, vocabulary, is_json=params.json_schema is not None)
        allowed = vocabulary.mask_of(params.allowed_token_ids) if params.allowed_token_ids else vocabulary.everything
        spellings = {before + word.lstrip() for word in params.bad_words or () for before in ("", " ")}
        banned = [tuple(ids) for text in sorted(spellings) if (ids := vocabulary(text.encode(errors="replace")))]
        constraint = Constraint(TokenRules(vocabulary, allowed, banned), matcher)
        if constraint.error:
            raise RequestError(f"the constraint cannot be met at its first token: {constraint.error}")
        return constraint


def _continue_from(begun: str, matcher: Any, vocabulary: Vocabulary, *, is_json: bool) -> None:
    """Has the grammar go on from the message so far. If that is only a lead-in, such as "Answer: ", it starts after."""
    ids = vocabulary(begun.encode())
    if matcher.deep_copy().try_consume_tokens(ids) == len(ids):
        matcher.consume_tokens(ids)
    elif is_json and begun.lstrip().startswith(("{", "[")):
        raise RequestError("the last message does not begin JSON that the schema allows, written as json.dumps would")


def _answer_grammar(builder: GrammarBuilder, params: SamplingParams) -> str | None:
    if isinstance(params.json_schema, dict):
        return builder.json(params.json_schema, "the JSON schema")
    if params.regex is not None:
        return builder.regex(params.regex)
    if params.choices:
        return builder.choices(params.choices)
    return None if params.grammar is None else builder.lark_or_gbnf(params.grammar)
