"""Mistral's calls: `[TOOL_CALLS]name[ARGS]{...}`. Some of its models put `[CALL_ID]` and an id after the name."""

from collections.abc import Mapping, Sequence

from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.parsers.call_format import CallFormat, Function, arguments_grammar
from jaxinfer.text.parsers.events import Arguments
from jaxinfer.text.parsers.reader import Parse, Reader, symbol

_CALLS, _ID, _ARGUMENTS = map(symbol, ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))


class MistralCalls(CallFormat):
    """Calls that are marked by Mistral's control tokens."""

    openings = (_CALLS,)
    trigger = "[TOOL_CALLS]"

    def parse(self, reader: Reader, functions: Mapping[str, Function]) -> Parse[None]:
        if not (yield from reader.take(_CALLS)):
            return
        if (yield from reader.take("[", "{")):  # the JSON of older models
            return
        name, tag = yield from reader.until(_ID, _ARGUMENTS, _CALLS)
        if tag == _ID:
            yield from reader.until(_ARGUMENTS)
        if name.strip() and (yield from reader.take(_ARGUMENTS)):
            reader.start_call(name.strip())
            yield from reader.json_value(Arguments)
            reader.end_call()

    def grammar(self, builder: GrammarBuilder, functions: Sequence[Function], *, parallel: bool) -> str:
        text = builder.text
        between = f"({text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {text('[ARGS]')}"
        calls = (
            f"{builder.literal(function.name)} {between} {arguments_grammar(builder, function)}"
            for function in functions
        )
        call = builder.rule(" | ".join(calls))
        return f"{call} ({text(self.trigger)} {call})*" if parallel else call
