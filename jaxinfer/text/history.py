"""Reshapes a conversation where a chat template would drop or refuse some of its messages."""

import base64
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.messages import Message

_PROBE = "probe7f3a"
_CALLS_TOKEN = "<|tool_call|>"  # Granite's, whose template takes calls only as content
LFM_SIGN = "List of tools: "  # in LFM2's templates, most of which take calls only as content
_KIMI_SIGN = "<|tool_call_argument_begin|>"
_SYSTEM_LABEL = "[System message]"
_SHORT_ID_LENGTH = 9  # Mistral's templates take no other length


class HistoryFitter:
    """Learns what one template cannot show by rendering a few made-up conversations, and works around that."""

    def __init__(self, render: Callable[[Sequence[Message]], str], template_text: str) -> None:
        """`render` gives "" if the template refuses the messages."""
        self._render = render
        self._calls_token = _CALLS_TOKEN * (_CALLS_TOKEN in template_text)
        self._asks_for_tags = "<tool_call>" in template_text  # as SmolLM3's does, which takes calls only as content
        self._asks_for_python = LFM_SIGN in template_text
        self._needs_named_ids = _KIMI_SIGN in template_text

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        for role in {message["role"] for message in messages} - {"system", "user", "assistant", "tool"}:
            if self._drops_role(role):
                raise RequestError(f"the chat template leaves out messages whose role is {role!r:.80}")
        if any(message["role"] == "tool" for message in messages) and self._drops_results:
            messages = [{**message, "role": "user"} if message["role"] == "tool" else message for message in messages]
        if any(message["role"] == "system" for message in messages) and not self._shows_any_system_message:
            messages = self._with_one_system_message(messages)
        if any(message.get("tool_calls") for message in messages) and self._needs_short_ids:
            messages = list(map(_with_short_ids, messages))
        if self._needs_named_ids:
            messages = _with_named_ids(messages)
        most_calls = max(len(message.get("tool_calls") or ()) for message in messages)
        if most_calls and not self._shows_a_call and self._asks_for_tags:
            return list(map(_with_calls_in_tags, messages))
        if most_calls and not self._shows_a_call and self._asks_for_python:
            return list(map(_with_calls_in_python, messages))
        if most_calls and not self._shows_a_call:
            return [with_calls_as_text(message, self._calls_token) for message in messages]
        return with_one_call_a_turn(messages) if most_calls > 1 and not self._shows_two_calls else messages

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Whether the text that an assistant wrote before a call is rendered after the call's result."""
        return f"{_PROBE}text" in self._render_calls(1, text=f"{_PROBE}text").partition(f"{_PROBE}result")[2]

    def _with_one_system_message(self, messages: Sequence[Message]) -> list[Message]:
        """Joins the system messages that open the conversation. A later system message becomes a user message.

        The later message stays in its place. Moving it to the top would change the prefix of every cached page. After
        a tool's result, a user message makes some templates drop the reasoning so far, so there it joins the result.
        """
        opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        rest: list[Message] = []
        for message in messages[len(opening) :]:
            if message["role"] != "system":
                rest.append(message)
            elif rest[-1]["role"] == "tool" and self._user_message_drops_reasoning:
                rest[-1] = {**rest[-1], "content": f"{rest[-1]['content']}\n\n{_SYSTEM_LABEL}\n{message['content']}"}
            else:
                rest.append({**message, "role": "user"})
        if not opening:
            return rest
        system_text = "\n\n".join(message["content"] for message in opening)
        if self._shows_first_system_message or not rest or rest[0]["role"] != "user":
            return [{"role": "system", "content": system_text}, *rest]
        return [{**rest[0], "content": f"{system_text}\n\n{rest[0]['content']}"}, *rest[1:]]

    @cached_property
    def _user_message_drops_reasoning(self) -> bool:
        question, call, result = _made_up_calls(1)
        history = [question, {**call, "reasoning_content": f"{_PROBE}thought"}, result]
        before, after = (f"{_PROBE}thought" in self._render(turns) for turns in (history, [*history, question]))
        return before and not after

    @cached_property
    def _needs_short_ids(self) -> bool:
        return bool(self._render_calls(1)) and not self._render_calls(1, id_prefix="call_with_a_long_id_")

    @cached_property
    def _shows_any_system_message(self) -> bool:
        return self._shows_messages("system", "system", "user", "assistant", "system", "user", in_order=True)

    @cached_property
    def _shows_first_system_message(self) -> bool:
        return self._shows_messages("system", "user")

    @cached_property
    def _shows_a_call(self) -> bool:
        """Whether the template renders tool calls. Also true if it refuses the made-up call: it may take real calls."""
        text = self._render_calls(1)
        return not text or f"{_PROBE}0" in text

    @cached_property
    def _shows_two_calls(self) -> bool:
        return f"{_PROBE}1" in self._render_calls(2) or not self._render_calls(1)

    @cached_property
    def _drops_results(self) -> bool:
        text = self._render_calls(1)
        return bool(text) and f"{_PROBE}result" not in text

    def _drops_role(self, role: str) -> bool:
        """Whether the template omits messages of that role in silence. A refusal of the role raises its own error."""
        text_as_last = self._render([{"role": "user", "content": "go"}, {"role": role, "content": _PROBE}])
        text_as_first = self._render([{"role": role, "content": _PROBE}, {"role": "user", "content": "go"}])
        return bool(text_as_last) and _PROBE not in text_as_last + text_as_first

    def _shows_messages(self, *roles: str, in_order: bool = False) -> bool:
        messages = [{"role": role, "content": f"{_PROBE}{index}"} for index, role in enumerate(roles)]
        text = self._render(messages)
        places = [text.find(message["content"]) for message in messages]
        return min(places) >= 0 and (not in_order or places == sorted(places))

    def _render_calls(self, count: int, **options: str) -> str:
        return self._render(_made_up_calls(count, **options))


def _made_up_calls(count: int, *, text: str = "", id_prefix: str = "call0000") -> list[Message]:
    """A question, an assistant's message with `count` calls, and their results."""
    calls = [
        {"id": f"{id_prefix}{index}", "type": "function", "function": {"name": f"{_PROBE}{index}", "arguments": {}}}
        for index in range(count)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"{_PROBE}result"} for call in calls]
    return [{"role": "user", "content": "go"}, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


def with_alternating_roles(messages: Sequence[Message]) -> list[Message]:
    """Joins each user message to a user message or tool result just before it.

    This is for a template that refuses a user message in those places.
    """
    joined: list[Message] = []
    for message in messages:
        if joined and message["role"] == "user" and joined[-1]["role"] in ("user", "tool"):
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def with_calls_as_text(message: Message, opening: str, closing: str = "") -> Message:
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([_function_of(call) for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": f"{message['content']}{opening}{calls}{closing}"}


def _with_calls_in_tags(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = (json.dumps(_function_of(call), ensure_ascii=False) for call in message["tool_calls"])
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = call.get("function")
    return nested if isinstance(nested, Mapping) else call


def _with_calls_in_python(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message

    def in_python(function: Mapping[str, Any]) -> str:
        arguments = function.get("arguments")
        pairs = arguments.items() if isinstance(arguments, Mapping) else ()
        written = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)
        return f"{function.get('name')}({', '.join(written)})"

    calls = ", ".join(in_python(_function_of(call)) for call in message["tool_calls"])
    return {"role": message["role"], "content": f"{message['content']}<|tool_call_start|>[{calls}]<|tool_call_end|>"}


def _with_named_ids(messages: Sequence[Message]) -> list[Message]:
    """Kimi's templates write a call's id and not its name, so the id must be functions.NAME:INDEX."""
    numbers = itertools.count()
    new_ids = dict[str, str]()
    renamed = []
    for message in messages:
        if calls := message.get("tool_calls"):
            ids = [f"functions.{_function_of(call).get('name')}:{next(numbers)}" for call in calls]
            new_ids |= {str(call.get("id")): new for call, new in zip(calls, ids, strict=True)}
            message = {**message, "tool_calls": [{**call, "id": new} for call, new in zip(calls, ids, strict=True)]}
        elif (old := str(message.get("tool_call_id"))) in new_ids:
            message = {**message, "tool_call_id": new_ids[old]}
        renamed.append(message)
    return renamed


def with_one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Splits a message with several calls into one message for each call, each followed by its result."""
    waiting = list(messages)
    split = []
    while waiting:
        if len(calls := (message := waiting.pop(0)).get("tool_calls") or ()) < 2:
            split.append(message)
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.pop(0))
        later_turn = {key: message[key] for key in ("role", "weight") if key in message} | {"content": ""}
        for index, call in enumerate(calls):
            split.append({**(later_turn if index else message), "tool_calls": [call]})
            split += results[index : index + 1]
        split += results[len(calls) :]
    return split


def _with_short_ids(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": _short_id(call.get("id"))} for call in calls]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(call_id: object) -> str:
    """Nine letters or digits. They depend on the id alone, so every turn of a conversation gives the same prompt."""
    if isinstance(call_id, str) and re.fullmatch(f"[a-zA-Z0-9]{{{_SHORT_ID_LENGTH}}}", call_id):
        return call_id
    digest = hashlib.sha256(ascii(call_id).encode()).digest()
    return base64.b32encode(digest).decode()[:_SHORT_ID_LENGTH]
