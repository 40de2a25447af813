"""What the three chat APIs' messages share: their parts, their calls, and a note for what the model cannot be shown.

A client sends its whole history with each request. Refusing one item of that history would refuse every later turn, so
the model gets a note in the item's place.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from jaxinfer.inputs.json_items import MAX_DEPTH, nests_too_deep
from jaxinfer.pictures import SentPicture
from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import Fields, Json
from jaxinfer.server.picture_access import PictureAccess
from jaxinfer.server.schema import Items

_UNREADABLE_PICTURE_NOTE = "[A picture was left out here, as it could not be read.]"
_CUT_OFF_NOTE = "[The arguments of this call were cut off or were not valid JSON, so they are not shown.]"


class TextPart(Fields):
    """A piece of text in a message."""

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    unused = {"cache_control", "citations", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint"}


class _Refusal(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class MediaPart(BaseModel):
    """A picture, a sound or a file."""

    type: Literal["image", "image_url", "input_image", "input_audio", "file", "input_file"]
    image_url: Any = None  # in OpenAI's two APIs
    source: Any = None  # in Anthropic's

    @property
    def url(self) -> str | None:
        """A picture's URL. None for a sound, a file, or a picture that is stored on the vendor's servers."""
        match self.image_url or self.source:
            case str(url) | {"url": str(url)} if "image" in self.type:
                return url
            case {"type": "base64", "data": str(data)} if "image" in self.type:
                return f"data:;base64,{data}"
        return None

    @property
    def text(self) -> str:
        return _left_out_note(self.type)


def _left_out_note(part_type: str) -> str:
    kind = "A picture" if "image" in part_type else "A sound" if "audio" in part_type else "A file"
    return f"[{kind} was left out here, as this model cannot read it.]"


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
    """A chat message of those parts, each of which has a `text`.

    Until `for_template`, a message with media has a list as its content: of texts, and of each medium's type and URL.
    """
    if role == "assistant" or not any(isinstance(part, MediaPart) for part in parts):
        return {"role": role, "content": join_texts(parts)}
    content = [{"type": part.type, "url": part.url} if isinstance(part, MediaPart) else part.text for part in parts]
    return {"role": role, "content": content}


def with_opening(message: Json, opening: str) -> Json:
    """Puts a text before the content of a message from `message_of`."""
    content = message["content"]
    return message | {"content": opening + content if isinstance(content, str) else [opening.rstrip(), *content]}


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


def for_template(messages: Sequence[Json], pictures: PictureAccess | None) -> list[Json]:
    """The messages as the library takes them. `pictures` is None if the model reads only text.

    Raises if the user has just sent something that the model cannot read.
    """
    question = _last_question(messages)
    if question:
        _check_is_readable(question, pictures)
    return [
        _with_media_read(message, pictures, is_question=message is question)
        for message in _with_broken_calls_explained(messages)
    ]


def _is_readable(part: str | Json, pictures: PictureAccess | None) -> bool:
    return isinstance(part, str) or (pictures is not None and part["url"] is not None)


def _with_media_read(message: Json, pictures: PictureAccess | None, *, is_question: bool) -> Json:
    def convert(part: str | Json) -> Json:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if pictures is None or part["url"] is None:
            return {"type": "text", "text": _left_out_note(part["type"])}
        note = None if is_question else _UNREADABLE_PICTURE_NOTE
        return {"type": "image", "image": SentPicture(functools.partial(pictures.read, part["url"]), note)}

    content = message["content"]
    return message if isinstance(content, str) else message | {"content": list(map(convert, content))}


def _last_question(messages: Sequence[Json]) -> Json | None:
    """The message that the user has just sent. The user waits for an answer about it, so a note will not do there.

    OpenAI's chat API allows no picture in a tool's result. Its clients put one in a user message after the result.
    """
    turns = [message for message in messages if message["role"] not in ("system", "developer")]
    follows_result = len(turns) > 1 and turns[-2]["role"] == "tool"
    return turns[-1] if turns and turns[-1]["role"] == "user" and not follows_result else None


def _check_is_readable(question: Json, pictures: PictureAccess | None) -> None:
    parts = [] if isinstance(question["content"], str) else question["content"]
    if unreadable := [part for part in parts if not _is_readable(part, pictures)]:
        cause = f"the last message has a part of type {unreadable[0]['type']!r}, which is not supported"
        readable = "text, and pictures that come as data or as a URL" if pictures else "text"
        raise ApiError(400, f"{cause}: this model reads only {readable}", code="unsupported_value")


def _with_broken_calls_explained(messages: Sequence[Json]) -> Iterator[Json]:
    """Gives a broken call empty arguments, and a note in its result. A broken call with no result is given one."""
    unexplained: dict[str | None, Json] = {}  # by id, a result for each broken call that has had none yet
    for message in messages:
        call_id = message.get("tool_call_id")
        if message["role"] != "tool":
            yield from unexplained.values()
            unexplained = {}
        elif unexplained.pop(call_id, None):
            message = with_opening(message, f"{_CUT_OFF_NOTE}\n")
        if calls := message.get("tool_calls"):
            for call_id in (call.get("id") for call in calls if call["function"]["arguments"] is None):
                unexplained[call_id] = {"role": "tool", "tool_call_id": call_id, "content": _CUT_OFF_NOTE}
            message = message | {"tool_calls": list(map(_with_arguments, calls))}
        yield message
    yield from unexplained.values()


def _with_arguments(call: Json) -> Json:
    return tool_call(call.get("id"), call["function"]["name"], call["function"]["arguments"] or {})
