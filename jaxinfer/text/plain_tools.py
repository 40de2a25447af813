"""Writes into the messages what a chat template cannot show: the answer's schema, and tools if it knows no tools."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxinfer.text.history import with_calls_as_text
from jaxinfer.text.messages import Message
from jaxinfer.text.tool_schemas import Tool

# What a reply with tools on offer must be in the end: any text, a call, or JSON of that schema.
Demand = Literal["text", "call"] | Mapping[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

{answer} To call functions, reply with nothing but this:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
# In words, as a small model copies any tag that it sees.
_RESULT = "The function returned: {content}\n"


def with_answer_schema(messages: Sequence[Message], demand: Demand) -> Sequence[Message]:
    """Adds the answer's JSON Schema, if there is one, to the system message.

    A model that may either call a tool or answer in JSON must be told of the JSON. Prose is masked, so it would
    otherwise call tools for ever.
    """
    return _with_system_text(messages, _wording(demand)[0]) if isinstance(demand, Mapping) else messages


def tools_as_plain_messages(messages: Sequence[Message], tools: Sequence[Tool], demand: Demand) -> Sequence[Message]:
    """Writes tools, their calls and their results as text."""
    answer, after_results = _wording(demand)
    plain: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "".join(_RESULT.format(content=message["content"]) for message in run)
            plain.append({"role": "user", "content": results + after_results})
        else:
            plain += (with_calls_as_text(message, "<tool_call>", "</tool_call>") for message in run)
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), answer=answer)
    return _with_system_text(plain, instructions) if tools else plain


def _wording(demand: Demand) -> tuple[str, str]:
    """Returns a sentence for the instructions, and a sentence to follow tool results.

    Of the wordings that were tried, SmolLM2-1.7B obeyed these best.
    """
    if isinstance(demand, Mapping):
        schema = json.dumps(demand, ensure_ascii=False)
        opening = ', starting with {"' if demand.get("type") == "object" else ""
        return (
            f"When you have the results, answer with JSON that follows this schema: {schema}",
            f"Do not repeat the call. If that is enough, reply with nothing but the JSON answer{opening}",
        )
    if demand == "call":
        return (
            "Every reply must call one. First call those that get the facts that you need. Never make up a value.",
            "Now call the next function, with that result.",
        )
    return (
        "Answer in plain words when you have the results, or need no function.",
        "Answer in plain words if that is enough.",
    )


def _with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
