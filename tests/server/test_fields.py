"""A field is honoured or refused. Only one that is like none of ours is ignored."""

import pytest

from jaxinfer import RequestError
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.errors import ApiError
from jaxinfer.server.messages_body import MessagesBody
from jaxinfer.server.responses_body import ResponsesBody

MESSAGES = [{"role": "user", "content": "Hi"}]
LEAST = {ChatBody: {"messages": MESSAGES}, ResponsesBody: {"input": "Hi"}}
LEAST[MessagesBody] = {"messages": MESSAGES, "max_tokens": 1}
SCHEMA = {"type": "object", "required": ["a"]}


def params_of(kind, fields):
    return kind.parse(LEAST[kind] | fields).sampling()[0]


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (ChatBody, {"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices is not supported; use"),
        (ChatBody, {"structured_outputs": {"json_schema": SCHEMA}}, "json_schema is not supported; use json$"),
        (ChatBody, {"lora": "a"}, "lora is not supported; use model"),
        (ChatBody, {"regex": "a"}, "regex is not supported; use structured_outputs"),
        (ChatBody, {"temprature": 0}, "use temperature"),
        (ChatBody, {"maxTokens": 5}, "use max_tokens"),
        (ChatBody, {"topP": 0.5}, "use top_p"),
        (ChatBody, {"system": "Be brief."}, "use messages"),
        (ChatBody, {"enable_thinking": False}, "use reasoning_effort"),
        (ChatBody, {"response_format": {"type": "text", "schema": SCHEMA}}, "takes no schema"),
        (ChatBody, {"structured_outputs": SCHEMA}, "structured_outputs.type is not supported"),
        (ChatBody, {"guided_choice": []}, "use structured_outputs"),
        (ChatBody, {"response_format": {"type": "json_object", "required": ["a"]}}, "response_format.required"),
        (
            ChatBody,
            {"tools": [{"type": "function", "function": {"name": "f", "input_schema": SCHEMA}}]},
            "use parameters",
        ),
        (ChatBody, {"messages": [MESSAGES[0] | {"images": ["a"]}]}, r"messages\[0\].images"),
        (ResponsesBody, {"max_tokens": 5}, "max_tokens is not supported; use max_output_tokens"),
        (ResponsesBody, {"messages": MESSAGES}, "messages is not supported; use input"),
        (ResponsesBody, {"text": {"format": {"type": "json_object", "json_schema": SCHEMA}}}, "use schema"),
        (ResponsesBody, {"metadata": {"a": "x" * 513}}, "values of up to 512"),
        (ResponsesBody, {"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "16 keys"),
        (MessagesBody, {"tools": [{"name": "f", "parameters": SCHEMA}]}, "use input_schema"),
        (MessagesBody, {"tool_choice": {"name": "f"}}, 'needs the type "tool"'),
    ],
)
def test_a_field_that_is_like_one_of_ours_is_refused(kind, fields, message):
    with pytest.raises((ApiError, RequestError), match=message):
        params_of(kind, fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"name": "n", "schema": SCHEMA}}}},
        {"structured_outputs": {"json": {"name": "n", "strict": True, "schema": SCHEMA}}},
    ],
)
def test_a_schema_in_another_usual_place_is_enforced(fields):
    assert params_of(ChatBody, fields).json_schema == SCHEMA


def test_a_field_that_is_like_none_of_ours_or_is_off_changes_nothing(caplog):
    fields = {"trace_parent": "a", "promptCacheKey": "b", "top_a": 0, "stop_sequences": [], "lora": ""}
    fields |= {"extra_body": {}, "max_tokens": 5, "max_new_tokens": 5}
    assert params_of(ChatBody, fields) == params_of(ChatBody, {})
    assert "'trace_parent'" in caplog.text


def test_a_request_s_bias_keeps_the_tokens_that_the_model_suppresses():
    body = ChatBody.parse({"messages": MESSAGES, "logit_bias": {"3": 1}}).with_defaults({"logit_bias": {7: -1e6}})
    assert body.sampling()[0].logit_bias == {3: 1, 7: -1e6}


def test_strict_counts_beside_the_function_too():
    tools = [{"type": "function", "function": {"name": "f"}, "strict": True}]
    assert ChatBody.parse({"messages": MESSAGES, "tools": tools}).conversation().tools[0]["function"]["strict"]
