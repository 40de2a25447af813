"""Every tool, item and block that OpenAI's and Anthropic's SDKs can send, with all its fields, is served or listed.

Most cases stay out of CI, as the installed SDKs gain types between releases.
"""

import types
import typing
from typing import get_args, get_origin

import anthropic.types.beta
import openai.types.chat
import openai.types.responses
import pytest
import typing_extensions

from jaxinfer import RequestError
from jaxinfer.server import fields
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.errors import ApiError
from jaxinfer.server.messages_body import MessagesBody
from jaxinfer.server.responses_body import ResponsesBody

ASKED = [{"role": "user", "content": "Hi"}]
WRAPPERS = (typing.Required, typing.NotRequired, typing.Annotated)


def choices(kind):
    """The alternatives of a union, less None and the SDKs' own classes for responses."""
    if get_origin(kind) in WRAPPERS:
        return choices(get_args(kind)[0])
    if get_origin(kind) in (typing.Union, types.UnionType):
        return [inner for option in get_args(kind) for inner in choices(option)]
    return [] if kind is type(None) or hasattr(kind, "model_fields") else [kind]


def example(kind):
    kind = choices(kind)[0]
    if typing_extensions.is_typeddict(kind):
        return {name: example(hint) for name, hint in typing_extensions.get_type_hints(kind).items() if choices(hint)}
    if get_origin(kind) is typing.Literal:
        return get_args(kind)[0]
    if get_origin(kind):
        return {} if get_origin(kind) is dict else [example(get_args(kind)[0])]
    return {str: "a", int: 1, float: 1.0, bool: False}.get(kind, {})


def converse(body):
    if isinstance(body, ResponsesBody):
        messages = body.messages(lambda _: ASKED[0])
        return body.conversation(messages, body.toolbox(messages))
    return body.conversation()


def in_message(block):
    return {"messages": [{"role": "user", "content": [block]}, *ASKED], "max_tokens": 1}


def as_result(block):
    return in_message({"type": "tool_result", "tool_use_id": "a", "content": [block]})


beta = anthropic.types.beta
RESULT_BLOCK = get_args(choices(typing_extensions.get_type_hints(beta.BetaToolResultBlockParam)["content"])[1])[0]
PLACES = {
    "chat tools": (
        ChatBody,
        openai.types.chat.ChatCompletionToolUnionParam,
        lambda tool: {"messages": ASKED, "tools": [tool]},
    ),
    "responses tools": (ResponsesBody, openai.types.responses.ToolParam, lambda tool: {"input": "Hi", "tools": [tool]}),
    "responses items": (
        ResponsesBody,
        openai.types.responses.ResponseInputItemParam,
        lambda item: {"input": [item, *ASKED]},
    ),
    "messages tools": (
        MessagesBody,
        beta.BetaToolUnionParam,
        lambda tool: {"messages": ASKED, "max_tokens": 1, "tools": [tool]},
    ),
    "messages blocks": (MessagesBody, beta.BetaContentBlockParam, in_message),
    "messages results": (MessagesBody, RESULT_BLOCK, as_result),
}
# Each stands for state on the vendor's servers, without which the conversation would be another.
REFUSED = {
    "responses items": {"compaction", "compaction_trigger", "configuration_update", "reasoning_deadline"}
    | {"program", "program_output", "video_metadata_call", "video_read_call"}
    | {"video_metadata_call_output", "video_read_call_output"},
    "messages blocks": {"compaction", "container_upload", "fallback"},
}


@pytest.mark.parametrize(
    "place", [pytest.param(place, marks=[pytest.mark.slow] * (place != "chat tools")) for place in PLACES]
)
def test_each_type_is_served_with_all_its_fields(place, monkeypatch, caplog):
    monkeypatch.setattr(fields, "_warnings", set())
    body_type, union, make_body = PLACES[place]
    refused = {}
    for given in map(example, choices(union)):
        try:
            converse(body_type.parse(make_body(given)))
        except (ApiError, RequestError) as error:
            refused[given["type"]] = str(error)
    assert refused.keys() == REFUSED.get(place, set()), refused
    assert "unknown field" not in caplog.text
