"""A reply as a whole: thinking, then content and calls. Its parser and its grammar agree on where each part is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jaxinfer.text.grammar import ANY_TEXT, GrammarBuilder
from jaxinfer.text.parsers import harmony
from jaxinfer.text.parsers.call_format import CallFormat, Function
from jaxinfer.text.parsers.events import Content, Event, Reasoning
from jaxinfer.text.parsers.gemma import GemmaCalls
from jaxinfer.text.parsers.json_calls import BARE_LIST, GRANITE, HERMES, LLAMA, MISTRAL_LIST, TAGGED_LIST
from jaxinfer.text.parsers.mistral import MistralCalls
from jaxinfer.text.parsers.qwen_xml import XmlCalls
from jaxinfer.text.parsers.reader import SYMBOLS, Parse, Reader, symbol
from jaxinfer.text.tokenizer import REPLY_TAGS, THOUGHT_TAGS, Tokenizer

THINK, END_THINK = THOUGHT_TAGS[0]
_THOUGHT_SYMBOLS: dict[object, list[str]] = {tags: [symbol(tag) for tag in tags] for tags in THOUGHT_TAGS}

# A model's own format is the first whose sign is in its chat template.
_FORMATS_BY_SIGN = {
    "<parameter=": XmlCalls(is_constrained=True),
    "<|tool_call>": GemmaCalls(),
    "[ARGS]": MistralCalls(),
    "[TOOL_CALLS]": MISTRAL_LIST,
    "<tool_call>": HERMES,
    "<|tool_call|>": GRANITE,
}
# Where no grammar holds it to its own, a model may write any of these.
_ANY_FORMAT = XmlCalls(), HERMES, MistralCalls(), MISTRAL_LIST, GRANITE, GemmaCalls(), BARE_LIST


@dataclass(frozen=True)
class ReplySpec:
    """What a conversation allows its reply to be. JSON can hold it, for other hosts."""

    functions: Sequence[Function] = ()
    must_call: bool = False
    parallel_calls: bool = True
    starts_in: Literal["turn", "reasoning", "content"] = "turn"  # the prompt may have opened one of the parts
    begun: str = ""  # the content so far, of a message that is continued

    @property
    def constrains_calls(self) -> bool:
        return self.must_call or any(function.strict for function in self.functions)


def reply_grammar(builder: GrammarBuilder, spec: ReplySpec, answer: str | None) -> str:
    """The expression for a reply whose content matches `answer`, if there is one. Thinking is free."""
    tokenizer = builder.tokenizer
    if harmony.uses_harmony(tokenizer):
        if spec.starts_in == "content":
            return answer or ANY_TEXT
        return harmony.grammar(builder, None if spec.must_call else answer or ANY_TEXT, spec.functions)

    body = answer
    if spec.functions:
        calls = _own_format(tokenizer)
        rest = builder.rule(calls.grammar(builder, spec.functions, parallel=spec.parallel_calls))
        body = f"{builder.text(calls.lead)} {builder.text(calls.trigger)} {rest}"
        if answer and not spec.must_call:
            body = f"{answer} | {body}"
        elif not spec.must_call and calls.trigger:
            body = f"{ANY_TEXT} | {builder.text_ending_in(calls.trigger)} {rest}"
        elif not spec.must_call:
            body = rf"/\s*[^{{\s](?s:.*)/ | {rest}"

    # Only a token can open a thought, as the lexer could not tell a tag in text from the start of the content.
    opening, closing = tokenizer.thought_tokens or ("", END_THINK)
    thought = rf"{builder.text_ending_in(closing)} /\n{{1,2}}/?"
    if spec.starts_in == "reasoning":
        return f"{thought} ({body})"
    return f"({builder.text(opening)} {thought})? ({body})" if opening and spec.starts_in == "turn" else f"({body})"


class ReplyParser:
    """Parses a reply as it is generated. It is fed text, and the control tokens between."""

    def __init__(self, tokenizer: Tokenizer, spec: ReplySpec, *, constrains_content: bool = False) -> None:
        self.is_harmony = harmony.uses_harmony(tokenizer)
        self._spec, self._functions = spec, {function.name: function for function in spec.functions}
        self._constrains_content, is_constrained = constrains_content, constrains_content or spec.constrains_calls
        self._is_constrained = is_constrained
        self._formats = () if not spec.functions else (_own_format(tokenizer),) if is_constrained else _ANY_FORMAT

        # Under a grammar, the parser must find a thought just where the grammar did.
        symbols = _THOUGHT_SYMBOLS.get(tokenizer.thought_tokens, [])
        self._openings = symbols[:1] + [THINK] * (not is_constrained)
        self._closings = symbols[1:] + [END_THINK] * (not (is_constrained and symbols))

        # Decoding leaves special tokens out, and cannot tell a control token from its spelling.
        marks = {tag: tag for tag in REPLY_TAGS if tokenizer.special_id(tag) is not None}
        marks |= {spelling: one for spelling, one in SYMBOLS.items() if spelling not in REPLY_TAGS or one in symbols}
        self.marks = {tokenizer.added[spelling]: marks[spelling] for spelling in marks.keys() & tokenizer.added.keys()}

        shown = {mark: tokenizer.decode([token]) for token, mark in self.marks.items() if len(mark) == 1}
        self._reader = Reader(shown, parallel_calls=spec.parallel_calls)
        in_content, has_tools = spec.starts_in == "content", bool(spec.functions)
        as_harmony = harmony.parse(self._reader, in_content=in_content, has_tools=has_tools)
        self._parse = as_harmony if self.is_harmony else self._parse_reply()

    def push(self, text: str, *, last: bool = False) -> list[Event]:
        """Takes text, or one of `marks`. Returns the events that are now certain."""
        reader = self._reader
        reader.pending, reader.has_ended, reader.events = reader.pending + text, last, []
        next(self._parse, None)
        return reader.events

    def _parse_reply(self) -> Parse[None]:
        reader, starts_in = self._reader, self._spec.starts_in
        opening = (yield from reader.take(*self._openings)) if starts_in == "turn" else ""
        is_thinking = bool(opening) or starts_in == "reasoning"
        while is_thinking:
            if opening == symbol("<|channel>"):  # Gemma 4 names its one channel
                yield from reader.take("thought")
            yield from reader.skip_space()
            yield from reader.until(*self._closings, emit=Reasoning, strip=True)
            yield from reader.take(*self._closings)
            yield from reader.skip_space("\n" if self._constrains_content else None)
            reader.commit()
            # SmolLM3 may think twice before it answers. A grammar allows only one thought.
            opening = "" if self._is_constrained else (yield from reader.take(*self._openings))
            if is_thinking := bool(opening):
                reader.events.append(Reasoning("\n\n"))
        reader.rewind()

        yield from self._parse_calls(self._formats)
        # Content that follows a grammar is all of the reply, and may quote a call.
        tagged = [] if self._constrains_content and not reader.calls else [one for one in self._formats if one.openings]
        openings = [opening for one in tagged for opening in one.openings]
        while opening := (yield from reader.until(*openings, emit=Content, strip=True))[1]:
            reader.commit()
            if not (yield from self._parse_calls(tagged)):
                reader.consume(reader.pending.index(opening) + len(opening), Content)

    def _parse_calls(self, formats: Sequence[CallFormat]) -> Parse[bool]:
        """Reads calls in the first format that fits, and returns whether one did."""
        reader, before = self._reader, self._reader.calls
        for one in formats:
            yield from one.parse(reader, self._functions)
            reader.rewind()
            if reader.calls > before:
                yield from reader.skip_space()
                return True
        return False


def _own_format(tokenizer: Tokenizer) -> CallFormat:
    if not tokenizer.knows_tools:
        return TAGGED_LIST
    return next((one for sign, one in _FORMATS_BY_SIGN.items() if sign in tokenizer.template_text), LLAMA)
