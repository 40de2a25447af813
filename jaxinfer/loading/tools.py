"""Tools, their calls and their results as plain messages, for a chat template that knows none of them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

Answer in plain words when you have the results, or need no function. To call functions, reply with nothing but this:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
# In words, as a small model copies any tag that it sees.
_RESULT, _AFTER_RESULTS = "The function returned: {content}\n", "Answer in plain words if that is enough."


def spell_out(messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    plain: list[Mapping[str, Any]] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "".join(_RESULT.format(content=message["content"]) for message in run)
            plain.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if plain[0]["role"] == "system":
        return [{**plain[0], "content": f"{plain[0]['content']}\n\n{instructions}"}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def _with_calls_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call.get("function", call) for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": f"{message['content']}<tool_call>{calls}</tool_call>"}
