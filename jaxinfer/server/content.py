"""What the three chat APIs' messages share: their parts, their calls, and a note for what the model cannot be shown.

A client sends its whole history with each request. Refusing one item of that history would refuse every later turn, so
the model gets a note in the item's place.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import Fields, Json
from jaxinfer.server.limits import MAX_DEPTH, nests_too_deep
from jaxinfer.server.schema import Items

_CUT_OFF_NOTE = "[The arguments of this call were cut off or were not valid JSON, so they are not shown.]"
_MEDIA_TYPES = "media_types"  # a message's key, until `for_template`


class TextPart(Fields):
    """A piece of text in a message."""

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    unused = {"cache_control", "citations", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"}


class _Refusal(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class MediaPart(BaseModel):
    """A picture, a sound or a file. Its data is not read."""

    type: Literal["image", "image_url", "input_image", "input_audio", "file", "input_file"]

    @property
    def text(self) -> str:
        kind = "A picture" if "image" in self.type else "A sound" if "audio" in self.type else "A file"
        return f"[{kind} was left out here, as this model reads only text.]"


def hosted_step_note(step_type: str) -> str:
    return f"[A {step_type} was left out here, as that tool is not available.]"


def as_text_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[
    Items[Annotated[TextPart | _Refusal | MediaPart, Field(discriminator="type")]], BeforeValidator(as_text_parts)
]


def join_texts(parts: Sequence[Any]) -> str:
    return "\n".join(part.text for part in parts)


def message_of(role: str, parts: Sequence[Any]) -> Json:
    """A chat message of those parts, each of which has a `text`."""
    media_types = [part.type for part in parts if isinstance(part, MediaPart)]
    message: Json = {"role": role, "content": join_texts(parts)}
    return message | {_MEDIA_TYPES: media_types} if media_types else message


def _parse_arguments(given: Any) -> Json | None:
    """OpenAI's API has a call's arguments as JSON text, and chat templates take an object."""
    too_deep = ValueError(f"it must be a JSON object of at most {MAX_DEPTH} levels")
    try:
        arguments = json.loads(given or "{}") if isinstance(given, str) else given
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return None
    if nests_too_deep(arguments):
        raise too_deep
    return arguments if isinstance(arguments, dict) else None


# None if they are not a JSON object. A stream has sent a call's start before the call can turn out to be broken.
CallArguments = Annotated[Json | None, BeforeValidator(_parse_arguments)]


def tool_call(call_id: str | None, name: str, arguments: Json | str | None) -> Json:
    """A call as OpenAI's chat API has it."""
    identity = {} if call_id is None else {"id": call_id}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def for_template(messages: Sequence[Json]) -> list[Json]:
    """The messages as a chat template takes them. Raises if the user has just sent a picture, a sound or a file."""
    _check_question_is_text(messages)
    plain = [{key: value for key, value in message.items() if key != _MEDIA_TYPES} for message in messages]
    return list(_with_broken_calls_explained(plain))


def _check_question_is_text(messages: Sequence[Json]) -> None:
    """The user waits for an answer about what they sent, so a note will not do there.

    OpenAI's chat API allows no picture in a tool's result. Its clients put one in a user message after the result.
    """
    turns = [message for message in messages if message["role"] not in ("system", "developer")]
    follows_result = len(turns) > 1 and turns[-2]["role"] == "tool"
    if turns and turns[-1]["role"] == "user" and _MEDIA_TYPES in turns[-1] and not follows_result:
        cause = f"the last message has a part of type {turns[-1][_MEDIA_TYPES][0]!r}, which is not supported"
        raise ApiError(400, f"{cause}: this model reads only text", code="unsupported_value")


def _with_broken_calls_explained(messages: Sequence[Json]) -> Iterator[Json]:
    """Gives a broken call empty arguments, and a note in its result. A broken call with no result is given one."""
    unexplained: dict[str | None, Json] = {}  # by id, a result for each broken call that has had none yet
    for message in messages:
        call_id = message.get("tool_call_id")
        if message["role"] != "tool":
            yield from unexplained.values()
            unexplained = {}
        elif unexplained.pop(call_id, None):
            message = message | {"content": f"{_CUT_OFF_NOTE}\n{message['content']}"}
        if calls := message.get("tool_calls"):
            for call_id in (call.get("id") for call in calls if call["function"]["arguments"] is None):
                unexplained[call_id] = {"role": "tool", "tool_call_id": call_id, "content": _CUT_OFF_NOTE}
            message = message | {"tool_calls": list(map(_with_arguments, calls))}
        yield message
    yield from unexplained.values()


def _with_arguments(call: Json) -> Json:
    return tool_call(call.get("id"), call["function"]["name"], call["function"]["arguments"] or {})
