"""Finds what the assistant wrote in a rendered conversation, under any chat template.

A turn starts where the prompt for that turn ends, and ends with the token that stops it. Many templates rewrite earlier
turns, so that prompt need not be a prefix of the whole text. So an anchor is put at the end of the message before the
turn, and the two texts are compared only from there on.
"""

import bisect
import contextlib
import re
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.text.chat_template import Ending
from jaxinfer.text.common_prefix import common_prefix_length
from jaxinfer.text.history import with_one_call_a_turn
from jaxinfer.text.messages import Message

Render = Callable[[Sequence[Message], Ending], str]

_SECRET = secrets.token_hex(8)
_ANCHOR = re.compile(f"{_SECRET}(\\d+)x")
_BEGUN_TAG = re.compile(r"<[^<>]*\Z")


class Turn(NamedTuple):
    """The characters of one assistant's message, without its header and with its end token."""

    start: int
    end: int


class _Rendered(NamedTuple):
    text: str
    anchors: dict[int, int]  # by a message's index: where its content ends in the text

    @classmethod
    def of(cls, anchored_text: str) -> "_Rendered":
        text, *rest = _ANCHOR.split(anchored_text)
        anchors = {}
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            anchors[int(index)] = len(text)
            text += following
        return cls(text, anchors)


def assistant_turns(
    messages: Sequence[Message], text: str, ending: Ending, render: Render, controls: re.Pattern[str]
) -> list[Turn]:
    """Returns the turns in `text`, which is `render(messages, ending)`. A message with a `weight` of 0 is left out."""
    messages = _as_rendered(messages, text, ending, render)
    anchored = [_with_anchor(messages, index) for index in range(len(messages))]
    whole = _Rendered.of(render(anchored, ending))
    if whole.text != text:
        raise RequestError("cannot tell which tokens are the assistant's, as this chat template rewrites the messages")
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if indices[:1] == [0]:
        raise RequestError(
            "the first message is the assistant's, and has no prompt; put a system or user message first"
        )
    usual_end = _end_of_a_past_turn(render, controls)
    starts = [_start_in(whole, _Rendered.of(render(anchored[:index], "new turn"))) for index in indices]

    turns = []
    previous_end = 0
    for number, (index, (anchor, start)) in enumerate(zip(indices, starts, strict=True)):
        next_start = starts[number + 1][1] if number + 1 < len(starts) else len(text)
        next_input = (place for other, place in whole.anchors.items() if other > index and other not in indices)
        limit = min([next_start, *(place for place in next_input if place > start)])
        closed = _Rendered.of(render(anchored[: index + 1], "closed"))
        as_last_turn = closed.text[closed.anchors.get(anchor, 0) + start - whole.anchors.get(anchor, 0) :].rstrip()
        end = start + _length_of_turn(text[start:limit], as_last_turn, usual_end, controls)
        if not previous_end <= start < end:
            raise RequestError(f"the chat template leaves out message {index}, which is the assistant's")
        previous_end = end
        if messages[index].get("weight", 1) != 0:
            turns.append(Turn(start, end))
    return turns


def _as_rendered(messages: Sequence[Message], text: str, ending: Ending, render: Render) -> Sequence[Message]:
    """If the template shows only one call in a turn, parallel calls have become several turns."""
    split = with_one_call_a_turn(messages)
    with contextlib.suppress(RequestError):
        if len(split) > len(messages) and render(split, ending) == text:
            return split
    return messages


def _with_anchor(messages: Sequence[Message], index: int) -> Message:
    """A template may move the opening system message, and may test whether an assistant's content is empty."""
    message = messages[index]
    content = message["content"].rstrip()
    is_followed_by_assistant = index + 1 < len(messages) and messages[index + 1]["role"] == "assistant"
    needs_no_anchor = message["role"] == "assistant" or (message["role"] == "system" and index == 0)
    if needs_no_anchor and not (content and is_followed_by_assistant):
        return message
    return {**message, "content": f"{content}{_SECRET}{index}x{message['content'][len(content) :]}"}


def _start_in(whole: _Rendered, prompt: _Rendered) -> tuple[int, int]:
    """Returns the prompt's last anchor, or -1, and where the prompt ends in the whole text."""
    anchor = max(prompt.anchors.keys() & whole.anchors.keys(), key=prompt.anchors.__getitem__, default=-1)
    place = whole.anchors.get(anchor, 0)
    opening = prompt.text[prompt.anchors.get(anchor, 0) :]
    shared = opening[: common_prefix_length(opening, whole.text[place : place + len(opening)])]
    if shared != opening:  # a prompt's "<think>" shares two characters with a turn's "<tool_call>"
        shared = _BEGUN_TAG.sub("", shared)
    return anchor, place + len(shared)


def _end_of_a_past_turn(render: Render, controls: re.Pattern[str]) -> str | None:
    """The control token that follows an assistant's content, if the conversation goes on."""
    question = {"role": "user", "content": "Go on."}
    try:
        text = render([question, {"role": "assistant", "content": _SECRET}, question], "new turn")
    except RequestError:  # the template demands more of a message
        return None
    end = controls.match(text.partition(_SECRET)[2].lstrip())
    return end[0] if end else None


def _length_of_turn(text: str, as_last_turn: str, usual_end: str | None, controls: re.Pattern[str]) -> int:
    """`text` starts with the turn. `as_last_turn` is that turn as the template writes it at a conversation's end."""
    final_controls = [found[0] for found in controls.finditer(as_last_turn) if found.end() == len(as_last_turn)]
    if ends := [found.end() for found in controls.finditer(text) if found[0] in (usual_end, *final_controls)]:
        return ends[-1]
    # No token ends the turn, so look for the longest ending of it. The start may differ, by a dropped thought.
    dropped = bisect.bisect_left(range(len(as_last_turn)), True, key=lambda count: as_last_turn[count:] in text)
    length = text.index(as_last_turn[dropped:]) + len(as_last_turn) - dropped
    next_role = controls.match(text, length)  # which is then the token that stops the turn
    return next_role.end() if next_role else length
