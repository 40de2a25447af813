"""Compiles what a request's settings and its conversation demand of its output into a `Constraint`."""

import math
import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher

from jaxinfer.errors import RequestError
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.constraint import SLOW_MASK_S, Constraint, TokenRules, Vocabulary
from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.parsers.call_format import with_enforceable_parameters
from jaxinfer.text.parsers.reply_check import ReplyCheck
from jaxinfer.text.parsers.reply_grammar import answer_may_look_like_call, call_or_other_text, reply_grammar
from jaxinfer.text.parsers.reply_spec import ReplySpec, native_call_format
from jaxinfer.text.schema.lark import JsonGrammar
from jaxinfer.text.schema.normalize import check_keywords, normalized
from jaxinfer.text.schema.unique_keys import UniqueKeys, needs_unique_keys
from jaxinfer.text.schema.validation import Validator
from jaxinfer.text.tokenizer import Tokenizer

_MOST_LEAD_INS = 16  # places in a continued message at which its JSON may begin


def needs_masks(params: SamplingParams) -> bool:
    return params.has_grammar or bool(params.allowed_token_ids or params.bad_words)


def _are_copies(first: SamplingParams, other: SamplingParams) -> bool:
    """Whether both hold the very same objects, but for their seeds."""
    return all(value is getattr(other, name) for name, value in vars(first).items() if name != "seed")


class ConstraintCompiler:
    """Makes constraints for one model. Any thread may call it.

    If the model `spans_hosts`, every mask is computed within its step, as all hosts must run the same batches.
    """

    def __init__(
        self, tokenizer: Tokenizer, unpadded_vocab_size: int, end_tokens: Sequence[int], *, spans_hosts: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._token_count = unpadded_vocab_size
        self._end_tokens = end_tokens
        self._spans_hosts = spans_hosts
        self._vocabulary: Vocabulary | None = None
        self._last: tuple[SamplingParams, ReplySpec | None, Constraint] | None = None
        self._lock = threading.Lock()

    def warm_up(self) -> Vocabulary:
        """Returns the vocabulary's index. The first call builds the index, which takes about a second."""
        with self._lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._token_count, self._end_tokens)
            return self._vocabulary

    def compile(self, params: SamplingParams, reply: ReplySpec | None) -> Constraint | None:
        """Returns the request's constraint, or None if its output is unconstrained.

        Raises `RequestError` if the constraint cannot be enforced.
        """
        if not (needs_masks(params) or (reply and reply.constrains_calls)):
            return None
        # The prompts of one call share their params, and so one compiled grammar. Different calls never share a
        # grammar, as a quick compile would tell one caller what another caller had asked for.
        last = self._last
        if last and _are_copies(last[0], params) and last[1] == reply and not (reused := last[2].copy()).error:
            return reused
        try:
            constraint = self._compile(params, reply)
        except (RecursionError, UnicodeError) as error:
            cause = "it nests too deeply" if isinstance(error, RecursionError) else "it is not valid Unicode"
            raise RequestError(f"the constraint cannot be enforced: {cause}") from None
        self._last = params, reply, constraint
        return constraint.copy()

    def _compile(self, params: SamplingParams, reply: ReplySpec | None) -> Constraint:
        vocabulary = self.warm_up()
        matchers = list[LLMatcher]()
        check = ReplyCheck()
        unique_keys = None
        if params.has_grammar or (reply and reply.constrains_calls):
            if params.ignore_eos:
                raise RequestError("ignore_eos cannot go with a grammar, which decides where the output ends")
            schema = None
            if isinstance(params.json_schema, dict):
                check_keywords(params.json_schema, "the JSON schema")
                schema = normalized(params.json_schema)
            declared_functions = reply.functions if reply else ()
            functions = [
                with_enforceable_parameters(function, native_call_format(self._tokenizer))
                for function in declared_functions
            ]
            reply = reply and replace(reply, functions=functions)
            matchers = self._matchers(params, schema, reply)
            begun = _continue_from(reply.begun, matchers, vocabulary, is_json=schema is not None) if reply else ""
            validators = {function.name: Validator(function.parameters) for function in functions}
            answer = None if schema is None else Validator(schema)
            check = ReplyCheck(answer, validators, bool(reply and reply.must_call and not begun), begun)
            if any(map(needs_unique_keys, [schema or {}, *(function.parameters for function in functions)])):
                unique_keys = self._unique_keys(begun, in_thought=bool(reply and reply.starts_in == "reasoning"))

        allowed = vocabulary.mask_of(params.allowed_token_ids) if params.allowed_token_ids else vocabulary.everything
        # An ambiguous grammar can go from quick masks to very slow ones in one token.
        slow_mask_s = math.inf if self._spans_hosts else 0 if params.grammar else SLOW_MASK_S
        rules = TokenRules(
            vocabulary, allowed, self._banned_sequences(params.bad_words or ()), check, reply, slow_mask_s
        )
        constraint = Constraint(rules, matchers, unique_keys)
        if constraint.error:
            raise RequestError(f"the constraint cannot be met at its first token: {constraint.error}")
        return constraint

    def _matchers(
        self, params: SamplingParams, schema: dict[str, Any] | None, reply: ReplySpec | None
    ) -> list[LLMatcher]:
        """Builds the grammar's matchers. A token is allowed only if every matcher allows it."""
        vocabulary = self.warm_up()
        builder = GrammarBuilder(self._tokenizer)
        answer = _answer_grammar(builder, params, schema)
        matchers = [vocabulary.matcher(builder, reply_grammar(builder, reply, answer) if reply else str(answer))]
        if reply and answer and answer_may_look_like_call(self._tokenizer, reply):
            builder = GrammarBuilder(self._tokenizer)
            matchers.append(vocabulary.matcher(builder, call_or_other_text(builder, reply), forces=False))
        return matchers

    def _unique_keys(self, begun: str, *, in_thought: bool) -> UniqueKeys:
        vocabulary = self.warm_up()
        tokenizer = self._tokenizer
        thought_tokens = [tokenizer.added[tag] for tag in tokenizer.thought_tokens]
        unique_keys = UniqueKeys.at_start(vocabulary.tokens, thought_tokens, in_thought=in_thought)
        for token in vocabulary(begun.encode()):
            unique_keys = unique_keys.after(token)
        return unique_keys

    def _banned_sequences(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """The token sequences that spell the bad words, with and without a leading space, or as added tokens."""
        vocabulary = self.warm_up()
        spellings = set(words)
        for bare in (word.lstrip(" ") for word in words):
            spellings |= {bare, f" {bare}"} if bare[:1].strip() else set()
        banned = [tuple(ids) for text in sorted(spellings) if (ids := vocabulary(text.encode(errors="replace")))]
        added_ids = [self._tokenizer.added.get(word, self._token_count) for word in words]
        return banned + [(token,) for token in added_ids if token < self._token_count]


def _continue_from(begun: str, matchers: Sequence[LLMatcher], vocabulary: Vocabulary, *, is_json: bool) -> str:
    """Advances the matchers over `begun`, the message so far, skipping any lead-in such as "Answer: ".

    Returns the text that the matchers consumed.
    """
    is_bare_json = is_json and begun.lstrip().startswith(("{", "["))
    has_open_object = is_json and begun.count("{") > begun.count("}")
    starts = [0] if begun else []
    if has_open_object and not is_bare_json:
        starts += [found.start() for found in re.finditer(r"[{\[]", begun)][:_MOST_LEAD_INS]
    for start in starts:
        ids = vocabulary(begun[start:].encode())
        if all(matcher.deep_copy().try_consume_tokens(ids) == len(ids) for matcher in matchers):
            for matcher in matchers:
                matcher.consume_tokens(ids)
            return begun[start:]
    if is_bare_json or has_open_object:
        raise RequestError("the last message does not begin JSON that the schema allows, written as json.dumps would")
    return ""


def _answer_grammar(builder: GrammarBuilder, params: SamplingParams, schema: dict[str, Any] | None) -> str | None:
    if schema is not None:
        return JsonGrammar(builder, schema, "the JSON schema").whole()
    if params.regex is not None:
        return builder.regex(params.regex)
    if params.choices:
        return builder.choices(params.choices)
    return None if params.grammar is None else builder.lark_or_gbnf(params.grammar)
