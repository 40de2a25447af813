"""gpt-oss's Harmony format: a reply is several messages, each with a header that names its channel or recipient.

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f json<|message|>{}

Only control tokens divide the messages, so a message may quote any tag.
"""

import re
from collections.abc import Sequence

from jaxinfer.text.grammar import ANY_TEXT, GrammarBuilder
from jaxinfer.text.parsers.call_format import Function, arguments_grammar
from jaxinfer.text.parsers.events import Arguments, Content, Reasoning
from jaxinfer.text.parsers.reader import Parse, Reader, symbol
from jaxinfer.text.tokenizer import Tokenizer

_START, _CHANNEL, _MESSAGE = map(symbol, ("<|start|>", "<|channel|>", "<|message|>"))
_ENDS = tuple(map(symbol, ("<|end|>", "<|call|>", "<|return|>")))
_RECIPIENT = re.compile(f"to=(?:functions\\.)?([^\\s{_CHANNEL}{symbol('<|constrain|>')}]+)")


def uses_harmony(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.special_id(mark) is not None for mark in ("<|channel|>", "<|message|>", "<|end|>"))


def parse(reader: Reader, *, in_content: bool, has_tools: bool) -> Parse[None]:
    """Parses a Harmony reply into events.

    The reply starts inside a header, as the template ends with the assistant's name. With `in_content`, it starts
    inside the final message.
    """
    if in_content:
        yield from reader.until(*_ENDS, emit=Content)
    seen: set[type] = set()
    while True:
        reader.commit()
        header, tag = yield from reader.until(_MESSAGE)
        if not tag:
            if not (seen or _CHANNEL in header or _START in header):
                reader.emit(Content, header)  # text that never opened a message is the answer
            return
        reader.consume(1)
        reader.commit()
        if (recipient := _RECIPIENT.search(header)) and has_tools:
            reader.start_call(recipient[1])
            yield from reader.until(*_ENDS, emit=Arguments)
            reader.end_call()
            continue
        part = Reasoning if f"{_CHANNEL}analysis" in header else Content
        reader.emit(part, "\n" if part in seen else "")
        seen.add(part)
        yield from reader.until(*_ENDS, emit=part)


def grammar(builder: GrammarBuilder, answer: str | None, functions: Sequence[Function]) -> str:
    """The expression for any number of thoughts, and then the answer or one call."""
    text = builder.text
    channel = text("<|channel|>")
    message = text("<|message|>")
    as_json = f'{text("<|constrain|>")}? "json"'
    thought = f'{channel} "analysis" {message} {ANY_TEXT} {text("<|end|>")} {text("<|start|>")} "assistant"'
    endings = [f'{channel} "final" (" " {as_json})? {message} {answer}'] if answer else []
    for function in functions:
        recipient = builder.literal(f" to=functions.{function.name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary") " " {as_json}'
        endings.append(f"{header} {message} {arguments_grammar(builder, function)}")
    return f"({thought})* ({' | '.join(endings)})"
