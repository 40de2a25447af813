"""Gemma 4's calls: `<|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>`. Keys are bare, and a token quotes strings."""

import json
from collections.abc import Mapping, Sequence

from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.parsers.call_format import CallFormat, Function, arguments_grammar
from jaxinfer.text.parsers.events import Arguments
from jaxinfer.text.parsers.reader import Parse, Reader, symbol

_OPENING = "<|tool_call>"
_CLOSING = "<tool_call|>"
_CALL, _END_CALL, _QUOTE = map(symbol, (_OPENING, _CLOSING, '<|"|>'))


class GemmaCalls(CallFormat):
    """Calls in Gemma 4's notation, or with JSON for arguments, which is what a grammar can hold to a schema."""

    openings = (_CALL,)
    trigger = _OPENING
    ends_thought = True

    def parse(self, reader: Reader, functions: Mapping[str, Function]) -> Parse[None]:
        if not ((yield from reader.take(_CALL)) and (yield from reader.take("call:"))):
            return
        name, tag = yield from reader.until("{", _END_CALL, _CALL)
        if tag == "{" and name.strip():
            reader.start_call(name.strip())
            yield from _parse_arguments(reader)
            if reader.end_call() and (yield from reader.take(_END_CALL)):
                reader.commit()

    def grammar(self, builder: GrammarBuilder, functions: Sequence[Function], *, parallel: bool) -> str:
        calls = (
            f"{builder.literal(f'call:{function.name}')} {arguments_grammar(builder, function)}"
            for function in functions
        )
        call = builder.rule(f"({' | '.join(calls)}) {builder.text(_CLOSING)}")
        return f"{call} ({builder.text(_OPENING)} {call})*" if parallel else call


def _parse_arguments(reader: Reader) -> Parse[None]:
    """Emits the arguments as a JSON object. The object is left unclosed if the call ends first."""
    brackets = list[str]()
    is_key = False
    while True:
        mark = yield from reader.take(*"{}[],:", _QUOTE)
        if mark == _QUOTE:
            reader.emit(Arguments, '"')
            yield from reader.until(_QUOTE, emit=lambda text: Arguments(json.dumps(text, ensure_ascii=False)[1:-1]))
            reader.emit(Arguments, '"' if (yield from reader.take(_QUOTE)) else "")
        elif mark:
            reader.emit(Arguments, f"{mark} " if mark in ",:" else mark)
            brackets = brackets[:-1] if mark in "}]" else [*brackets, mark] if mark in "{[" else brackets
            if not brackets:
                return
            is_key = mark != ":" and brackets[-1] == "{"
        elif (yield from reader.peek('"')):
            yield from reader.json_value(Arguments)
        else:
            word, _ = yield from reader.until(*(":" if is_key else ",}]"), _END_CALL)
            if not (word := word.strip()):
                return
            reader.emit(Arguments, json.dumps(word, ensure_ascii=False) if is_key else {"None": "null"}.get(word, word))
