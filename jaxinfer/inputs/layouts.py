"""From a data file's item to a `DataRow`, in any layout: messages, ShareGPT, Alpaca, question and answer, or text."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.messages import Message, as_openai_tools, picture_in_cell, read_messages, with_pictures
from jaxinfer.inputs.row_settings import CHAT_OPTIONS, SETTING_COLUMNS, from_cell, open_batch_line
from jaxinfer.inputs.tables import column_key

COLUMNS = {  # the usual names of each part of a row
    "prompt": ("prompt", "question", "instruction", "problem", "query"),
    "reply": ("answer", "completion", "response", "output", "solution", "reply", "target"),
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "context": ("context", "input"),
    "image": ("image", "images"),
    "id": ("id", "custom_id", "question_id", "prompt_id", "task_id"),
}
MAIN_COLUMNS = frozenset({*COLUMNS["prompt"], *COLUMNS["messages"], "text", "input"})
TEXT_COLUMNS = ("text", "input", *COLUMNS["prompt"])
KNOWN_COLUMNS = frozenset({"category", "history", *CHAT_OPTIONS, *SETTING_COLUMNS}.union(*COLUMNS.values()))

_EMPTY: tuple[Any, ...] = ("", [])


@dataclass(frozen=True)
class DataRow:
    """A prompt, a conversation or a text from a file, with all that its row says about it."""

    content: str | list[Message]  # a conversation ends before its reply
    place: str = ""  # where it stands, for messages
    is_text: bool = False  # the content is no prompt, but a text to learn from or to score
    is_raw: bool = False  # it takes no chat template
    model: str | None = None  # the model that a line of OpenAI's batch format asks for
    system: str | None = None  # for content that has no system message of its own
    replies: Mapping[str, Any] = field(default_factory=dict)  # by column: each a text, or an assistant's message
    category: str = "all"
    ids: Mapping[str, Any] = field(default_factory=dict)  # the keys to give back with the reply
    settings: Mapping[str, Any] = field(default_factory=dict)  # as stated; see `sampling_fields`
    options: Mapping[str, Any] = field(default_factory=dict)  # of `LLM.chat`, such as tools
    unknown: Mapping[str, Any] = field(default_factory=dict)  # the columns that nothing reads
    is_chosen: bool = False  # the user named its prompt's or its reply's column, so no unknown column is a reply

    def for_model(self, *, raw: bool = False) -> str | list[Message]:
        """The prompt as `LLM` takes it: messages, with any system prompt. Text stays text only if `raw` or `is_raw`."""
        if isinstance(self.content, str) and (raw or self.is_raw):
            if self.system or self.options:
                raise RequestError(
                    f"a raw prompt has no place for {'a system prompt' if self.system else min(self.options)}"
                )
            return self.content
        messages = [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content
        if self.system and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.system}, *messages]
        return messages


class RowError(RequestError):
    """A row cannot be used. `ids` are as in `DataRow`."""

    def __init__(self, message: str, ids: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.ids = ids or {}


class _Cells:
    """A row's cells. Taking a cell removes it, so that `left` ends up with the columns that nothing reads."""

    def __init__(self, item: Mapping[str, Any], named: Mapping[str, str]) -> None:
        self.left = {column_key(key): value for key, value in item.items() if value is not None}
        self.listing = ", ".join(f"{key!r:.30}" for key in list(item)[:12]) or "nothing"
        if len(self.left) < sum(value is not None for value in item.values()):
            raise RequestError(f"two of these differ only in their spelling: {self.listing}")
        keys = {part: column_key(name) for part, name in named.items()}
        if missing := [named[part] for part, key in keys.items() if key not in map(column_key, item)]:
            raise RequestError(f"--field names {missing[0]!r:.80}, and the row has {self.listing}")
        self.named = {part: {key: self.left[key]} if key in self.left else {} for part, key in keys.items()}
        self.left = {key: value for key, value in self.left.items() if key not in keys.values()}

    def take(self, *keys: str) -> dict[str, Any]:
        return {key: self.left.pop(key) for key in keys if key in self.left}

    def part(self, name: str) -> dict[str, Any]:
        """Takes the cells of a part such as "prompt": the column that the user named, or else any with a usual name."""
        return self.named[name] if name in self.named else self.take(*COLUMNS[name])


def read_row(item: Any, place: str, named: Mapping[str, str], as_prompts: bool) -> DataRow:
    """Converts one item of a data file to a `DataRow`.

    `named` is `DataFile.columns`. With `as_prompts`, a bare string or the main field is a prompt, and not a text.
    """
    if isinstance(item, str):
        return DataRow(item, place, is_text=not as_prompts)
    if isinstance(item, list) and item and all(isinstance(element, dict) for element in item):
        item = {"messages": item}
    if not isinstance(item, dict):
        raise RequestError(f"expected a text or an object, and found {item!r:.80}")
    cells = _Cells(item, named)
    ids = _ids(cells)
    try:
        if "custom_id" in ids and "body" in cells.left:
            body, is_raw, model = open_batch_line(cells.left)
            row_fields = {"place": place, "ids": ids, "is_raw": is_raw, "model": model}
            return _read_cells(_Cells(body, {}), as_prompts, is_request=as_prompts, **row_fields)
        return _read_cells(cells, as_prompts, is_request=False, place=place, ids=ids)
    except RequestError as error:
        raise RowError(str(error), ids) from None


def read_text_row(item: Any, place: str, named: Mapping[str, str]) -> DataRow:
    """As `read_row`, for a text to embed. The text is one column alone, with no context or history joined to it."""
    if isinstance(item, str):
        return DataRow(item, place, is_text=True)
    if not isinstance(item, dict):
        raise RequestError(f"expected a text or an object, and found {item!r:.80}")
    cells = _Cells(item, named)
    ids = _ids(cells)
    try:
        chosen = [cells.named[part] for part in cells.named.keys() - {"id"}]
        columns = {key: value for part in chosen or [cells.take(*TEXT_COLUMNS)] for key, value in part.items()}
        if len(columns) != 1:
            raise RequestError(f"expected one column of text, and found {cells.listing}; see --field")
        return DataRow(_text(*columns.popitem()), place, is_text=True, ids=ids, unknown=cells.left)
    except RequestError as error:
        raise RowError(str(error), ids) from None


def _ids(cells: _Cells) -> dict[str, Any]:
    id_cells = cells.part("id")
    return {"id": next(iter(id_cells.values()))} | id_cells if id_cells else {}


def _read_cells(cells: _Cells, as_prompts: bool, *, is_request: bool, **known: Any) -> DataRow:
    """Builds a `DataRow` from a row's cells. `known` holds the fields that the caller has already.

    If `is_request`, as in the server, a last message from the assistant is part of the prompt, and not a reply.
    """
    options = {name: from_cell(cell) for name, cell in cells.take(*CHAT_OPTIONS).items() if cell not in _EMPTY}
    replies = cells.part("reply")
    contexts = {key: cell for key, cell in cells.part("context").items() if cell not in _EMPTY}
    part, key, value = _main_column(cells, contexts)
    if part == "messages" or _is_conversation(value):
        content: Any = read_messages(key, value)
        if contexts:
            raise RequestError(f'"{min(contexts)}" has no place in a conversation; put it in a message')
        has_reply = len(content) > 1 and content[-1]["role"] == "assistant"
        if has_reply and not (is_request or options.get("continue_final_message")):
            own_reply = content.pop()
            if "reply" not in cells.named:
                replies = ({} if "messages" in cells.named else replies) | {key: own_reply}
        if key.startswith("conversation") and "tools" in options:
            options["tools"] = as_openai_tools(options["tools"])
    else:
        # A passage comes before its question, and Alpaca's input after its instruction.
        trailing_input = [("input", contexts.pop("input"))] if "input" in contexts else []
        content = "\n\n".join(_text(*pair) for pair in (*contexts.items(), (key, value), *trailing_input))
        if history := list(_history(from_cell(cells.take("history").get("history") or []))):
            content = [*history, {"role": "user", "content": content}]

    if pictures := _pictures(cells):
        content = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if isinstance(content, list):
        content = with_pictures(content, pictures)

    systems = [_text(*pair) for pair in cells.part("system").items() if pair[1] != ""]
    if isinstance(content, list) and content[0]["role"] in ("system", "developer"):
        systems = [system for system in systems if system != content[0]["content"]]
        content[0]["content"] = "\n\n".join([*systems, _text("system", content[0]["content"])])
    is_text = isinstance(content, str) and not (replies or systems)
    is_text &= part == "text" or (part == "field" and not as_prompts)
    return DataRow(
        content,
        is_text=is_text,
        system="\n\n".join(systems) or None,
        replies={name: _reply(name, reply) for name, reply in replies.items()},
        category=str(cells.take("category").get("category") or "all"),
        settings=cells.take(*SETTING_COLUMNS),
        options=options,
        unknown=cells.left,
        is_chosen=bool(cells.named.keys() - {"id", "system", "context", "image"}),
        **known,
    )


def _main_column(cells: _Cells, contexts: dict[str, Any]) -> tuple[str, str, Any]:
    """Finds the row's content. Returns its part (such as "prompt" or "text"), its column's name, and its value."""
    cells_by_part = {part: cells.part(part) for part in ("messages", "prompt", "text")}
    for part in cells.named.keys() & {"field", *cells_by_part}:
        if not cells.named[part]:
            raise RequestError("the column that --field names is empty")
        return part, *cells.named[part].popitem()

    # Datasets often repeat a conversation's first message as its prompt, and a whole example as a text.
    candidates = [(part, *pair) for part in ("messages", "prompt") for pair in cells_by_part[part].items()]
    candidates = (
        [candidate for candidate in candidates if candidate[2] not in _EMPTY]
        or candidates
        or [("text", *pair) for pair in cells_by_part["text"].items()]
    )
    if not candidates and "input" in contexts:
        return "prompt", "input", contexts.pop("input")
    if not candidates:
        usual_names = '"prompt", "question", "instruction", "messages" or "text"'
        raise RequestError(f"expected {usual_names}, and found {cells.listing}; see --field")
    (part, key, value), *other_candidates = candidates
    known_texts = [
        value,
        *(message["content"] for message in (read_messages(key, value) if part == "messages" else ())),
    ]
    if conflicting := [name for _, name, other in other_candidates if other not in known_texts]:
        raise RequestError(f'the row has both "{key}" and "{conflicting[0]}", which differ; choose one with --field')
    if part == "prompt" and isinstance(value, str):
        cells.left |= {name: text for name, text in cells_by_part["text"].items() if value.strip() not in str(text)}
    return part, key, value


def _pictures(cells: _Cells) -> list[str | bytes]:
    values = [from_cell(cell) for cell in cells.part("image").values() if cell not in _EMPTY]
    return [picture_in_cell(item) for value in values for item in (value if isinstance(value, list) else [value])]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(element, dict) for element in value)


def _history(pairs: Any) -> Iterator[Message]:
    """Converts Alpaca's "history", pairs of a prompt and a reply, to messages."""
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RequestError(f'"history" must be a list of pairs of a prompt and a reply, not {pairs!r:.80}')
    for pair in pairs:
        for role, text in zip(("user", "assistant"), pair, strict=True):
            yield {"role": role, "content": _text("history", text)}


def _reply(key: str, value: Any) -> Any:
    """Unwraps a reply given as a conversation of one message. Other values are checked only where a reply is needed."""
    match value:
        case [{"role": _}]:
            return read_messages(key, value)[0]
    return value


def _text(key: str, value: Any) -> str:
    if key == "context" and isinstance(value, list) and all(isinstance(element, str) for element in value):  # passages
        return "\n\n".join(value)
    if type(value) not in (str, int, float):
        raise RequestError(f'"{key}" must be text, not {json.dumps(value, default=str):.80}')
    return str(value)
