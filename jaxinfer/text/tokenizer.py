"""Loads a model's tokenizer."""

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, overload

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.hub import Source
from jaxinfer.text.assistant_turns import Turn, assistant_turns
from jaxinfer.text.byte_level import TIKTOKEN_FILE
from jaxinfer.text.chat_template import MARKER, ChatTemplate, Ending, escape
from jaxinfer.text.codecs import Codec, JsonCodec, SentencePieceCodec, Slot, any_of, named_tokens, read_settings
from jaxinfer.text.common_prefix import common_prefix_length
from jaxinfer.text.length_limit import LengthLimit
from jaxinfer.text.messages import PICTURE_MARK, Message, normalized
from jaxinfer.text.plain_tools import Demand, tools_as_plain_messages, with_answer_schema
from jaxinfer.text.tool_schemas import Tool

# Replies hold these tags as text, and prompts mention them, so they are never escaped: each is always its token.
REPLY_TAGS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
THOUGHT_TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")

_LONG_TEXT = 1 << 18  # characters
_ONE_LONG_TEXT = threading.Lock()  # tokenizing a text takes a hundred times its size in memory


class PictureTexts(NamedTuple):
    """The text that stands for each of a conversation's pictures in the prompt."""

    placeholder: str  # what the chat template writes for a picture
    texts: Sequence[str]

    def spelled_out_for_other_roles(self, messages: Sequence[Message]) -> list[Message]:
        """Some templates, such as Gemma 4's, show only a user's pictures, and of a tool's result only the text."""
        return [
            message
            if message["role"] == "user"
            else {**message, "content": message["content"].replace(PICTURE_MARK, self.placeholder)}
            for message in messages
        ]

    def put_in(self, prompt: str) -> str:
        first, *rest = prompt.split(self.placeholder)
        if len(rest) != len(self.texts):
            raise RequestError(f"the chat template shows {len(rest)} of the {len(self.texts)} pictures")
        return first + "".join(text + after for text, after in zip(self.texts, rest, strict=True))


class Tokenizer:
    """A model's tokenizer and chat template: text or messages to ids, and ids to text."""

    def __init__(self, source: Source, chat_template: str | None = None) -> None:
        """`chat_template` is Jinja text, which replaces the model's own template."""
        self._name = source.name
        self._limit: LengthLimit | None = None
        settings = read_settings(source)
        is_json = source.has("tokenizer.json") or not source.has("tokenizer.model")
        self._codec: Codec = (JsonCodec if is_json else SentencePieceCodec)(source, settings)
        self._special_tokens = named_tokens(settings)

        template: Any = chat_template
        if chat_template is None:
            has_file = source.has("chat_template.jinja")
            template = source.read_text("chat_template.jinja") if has_file else settings.get("chat_template")
            template = template or source.read_json("chat_template.json", optional=True).get("chat_template")
        by_name = {named["name"]: named["template"] for named in template} if isinstance(template, list) else {}
        self._template_text: str | None = by_name.get("default") if isinstance(template, list) else template
        self._tool_template_text: str | None = by_name.get("tool_use")
        if chat_template is not None and not (chat_template and self._template.shows_messages):
            raise ModelError(
                f"the chat template renders no user message; it must be Jinja text, and is {template!r:.80}"
            )

    @property
    def size(self) -> int:
        """One past the highest id."""
        return self._codec.size

    @property
    def end_tokens(self) -> tuple[int, ...]:
        ids = self.encode(self._special_tokens.get("eos_token", ""), add_special_tokens=False)
        return tuple(ids) if len(ids) == 1 else ()

    @property
    def can_chat(self) -> bool:
        return bool(self._template_text)

    @property
    def knows_tools(self) -> bool:
        return self._tool_template.knows_tools

    @property
    def efforts(self) -> list[str]:
        return self._template.efforts

    @property
    def template_text(self) -> str:
        return f"{self._template_text or ''} {self._tool_template_text or ''}"

    @property
    def added(self) -> Mapping[str, int]:
        """The tokens that are matched whole, by their spellings."""
        return self._codec.added

    @cached_property
    def grammar_tokens(self) -> frozenset[int]:
        """The tokens that are not text to a grammar. A grammar allows such a token only where it names the token."""
        return frozenset({*self._codec.special, *map(self.added.__getitem__, [*self._controls, *self.thought_tokens])})

    @cached_property
    def thought_tokens(self) -> tuple[str, ...]:
        """The spellings of the two tokens that a thinking model puts around its thought. Empty for any other model."""
        usable = (tags for tags in THOUGHT_TAGS if self.added.keys() >= {*tags} and tags[1] in self.template_text)
        return next(usable, ())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._encode(text, functools.partial(self._codec.encode, add_special_tokens=add_special_tokens))

    def limited_to(self, limit: LengthLimit) -> "Tokenizer":
        """A tokenizer for prompts, which spends no memory on a text that is far too long."""
        limited = copy.copy(self)
        limited._limit = limit
        return limited

    def encode_content(self, text: str, reserved: Iterable[str] = (), *, prefix: str = "") -> list[int]:
        """Encodes text as a message's content, in which a control token's spelling is plain text.

        The spellings of the added tokens in `reserved` are plain text too. `prefix` goes before the text, and may
        spell control tokens.
        """
        controls = self._controls.union(reserved) if reserved else self._controls
        return self._encode_escaped(prefix + escape(text, controls), controls)

    def encode_continuation(self, text: str, after: str | None, *, as_content: bool = False) -> list[int]:
        """Tokenizes `text` as it would be after `after`. SentencePiece would put a space before `text` on its own."""

        def encode(prefix: str, text: str) -> list[int]:
            if as_content:
                return self.encode_content(text, prefix=prefix)
            return self.encode(prefix + text, add_special_tokens=False)

        for prefix in ["\n"] if after is None else [after, "\n"]:
            prefix_ids = encode(prefix, "")
            joined_ids = encode(prefix, text)
            if joined_ids[: len(prefix_ids)] == prefix_ids:  # or else a token spans the prefix and the text
                return joined_ids[len(prefix_ids) :]
        return encode("", text)

    def encode_parts(self, parts: Iterable[tuple[str, str]]) -> list[int]:
        """Encodes a raw prompt from pairs of a text that may spell control tokens, and a text that cannot."""
        controls = self._controls
        text = ""
        plain = ""  # is escaped as a whole, as a spelling could lie across several parts
        for trusted, content in parts:
            for piece in self._any_control.split(trusted):
                if piece in controls:
                    text += escape(plain, controls) + piece
                    plain = ""
                else:
                    plain += piece
            plain += content
        ids = self._encode_escaped(text + escape(plain, controls), controls)
        slots = self.special_token_template(1)
        return [token for slot in slots for token in (ids if slot.token is None else [slot.token])]

    def special_token_template(self, texts: int) -> list[Slot]:
        """Where the special tokens go around one text, or around a pair."""
        return self._codec.template(texts)

    def special_id(self, text: str) -> int | None:
        """The special token that `text` spells, if any."""
        ids = self.encode(text, add_special_tokens=False)
        return ids[0] if len(ids) == 1 and text.strip() and not self.decode(ids) else None

    def split_at_controls(self, text: str) -> list[str | int]:
        """Splits the text into plain strings and the ids of the `grammar_tokens` that it spells."""
        spellings = [
            spelling for spelling, token in self.added.items() if token in self.grammar_tokens and spelling in text
        ]
        parts = any_of(spellings).split(text) if spellings else [text]
        return [self.added[part] if part in spellings else part for part in parts if part]

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        ending: Ending = "new turn",
        demand: Demand = "text",
    ) -> str:
        """Renders a conversation as the text of a prompt.

        The template writes the start token if the model wants one, so encode the text without adding special tokens.
        """
        template = self._tool_template if tools else self._template
        messages = normalized(messages)
        if template.knows_tools:
            messages = with_answer_schema(messages, demand)
        else:
            messages = tools_as_plain_messages(messages, tools, demand)
        return template.render(messages, tools, variables or {}, ending)

    @overload
    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        return_assistant_mask: Literal[True],
        **options: Any,
    ) -> tuple[list[int], list[bool]]: ...

    @overload
    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[int]: ...

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        return_assistant_mask: bool = False,
        **options: Any,
    ) -> list[int] | tuple[list[int], list[bool]]:
        """Renders and encodes a conversation.

        Only the template writes control tokens. A control token's spelling in the arguments is encoded as plain text.

        Args:
            variables: further variables for the template, such as `enable_thinking`.
            add_generation_prompt: False ends the text after the last message, as training needs.
            return_assistant_mask: also returns, for each token, whether the assistant wrote it. That includes a turn's
                reasoning, its tool calls and its end token, and not its header.
        """
        pictures: PictureTexts | None = options.pop("pictures", None)
        ending: Ending = options.pop("ending", "new turn" if add_generation_prompt else "closed")
        messages, *arguments, options = escape((normalized(messages), tools, variables, options), self._controls)

        def render(messages: Sequence[Message], ending: Ending) -> str:
            return self.render_chat(messages, *arguments, ending=ending, **options)

        prompt = render(messages, ending)
        if pictures and prompt.count(pictures.placeholder) < len(pictures.texts):
            prompt = render(pictures.spelled_out_for_other_roles(messages), ending)
        ids = self._encode_escaped(pictures.put_in(prompt) if pictures else prompt, self._controls)
        if not return_assistant_mask:
            return ids
        return ids, self._mask_of(assistant_turns(messages, prompt, ending, render, self._any_control), prompt, ids)

    def spell(self, token: int) -> bytes:
        """A token's bytes in the middle of a text, which may be part of a character. A special token gives its name."""
        return self._codec.spell(token)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._codec.decode(ids, skip_special_tokens)

    def pieces(self) -> dict[int, str | None]:
        """Each id's piece of text, or None for a special or added token."""
        return self._codec.pieces()

    def _mask_of(self, turns: Sequence[Turn], text: str, ids: list[int]) -> list[bool]:
        """Marks the tokens of `text` that end inside a turn."""
        mask = [False] * len(ids)
        known_place = known_index = 0  # of a control token, from which the text can be encoded anew

        def tokens_before(place: int) -> int:
            part = self._encode_escaped(text[known_place:place], self._controls)
            return known_index + common_prefix_length(part, ids[known_index : known_index + len(part)])

        for turn in turns:
            start = tokens_before(turn.start)
            end = tokens_before(turn.end)
            mask[start:end] = [True] * (end - start)
            last = self.spell(ids[end - 1]).decode(errors="replace")
            if last in self._controls and text.endswith(last, 0, turn.end):
                known_place = turn.end - len(last)
                known_index = end - 1
        return mask

    def _encode_escaped(self, text: str, controls: frozenset[str]) -> list[int]:
        if MARKER not in text:
            return self.encode(text, add_special_tokens=False)
        return self._encode(text, functools.partial(self._codec.encode_escaped, controls=controls))

    def _encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        check_unicode(text)
        if self._limit:
            text = self._limit.enforce(text, encode)
        with _ONE_LONG_TEXT if len(text) > _LONG_TEXT else contextlib.nullcontext():
            return encode(text)

    @cached_property
    def _any_control(self) -> re.Pattern[str]:
        return any_of(self._controls) if self._controls else re.compile(r"(?!)")  # which matches nothing

    @cached_property
    def _controls(self) -> frozenset[str]:
        """The spellings of the control tokens.

        These are the special tokens, and the other added tokens that the template writes, which not all models flag as
        special.
        """
        templates = self.template_text
        return frozenset(
            text
            for text, token in self._codec.added.items()
            if token in self._codec.special or (len(text.strip()) > 1 and text in templates and text not in REPLY_TAGS)
        )

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._template_text:
            advice = "give it raw text, with --raw or LLM.generate, or a template, with --chat-template"
            raise RequestError(f"{self._name} has no chat template; {advice}")
        return ChatTemplate(self._template_text, self._special_tokens)

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        text = self._tool_template_text
        return ChatTemplate(text, self._special_tokens) if text else self._template


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at character {error.start}") from error


def find_tokenizer(source: Source, chat_template: str | None = None) -> Tokenizer | None:
    has_files = any(map(source.has, ("tokenizer.json", "tokenizer.model", TIKTOKEN_FILE)))
    return Tokenizer(source, chat_template) if has_files else None


def require_tokenizer(source: Source, chat_template: str | None = None) -> Tokenizer:
    if (tokenizer := find_tokenizer(source, chat_template)) is None:
        raise ModelError(f"{source.name} has neither tokenizer.json nor tokenizer.model; copy the whole model")
    return tokenizer
