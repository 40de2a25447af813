"""From a file of prompts, conversations or text to checked examples."""

import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxinfer.errors import RequestError, prefix_errors_with
from jaxinfer.inputs.encoding import encode_messages
from jaxinfer.inputs.layouts import COLUMNS, DataRow
from jaxinfer.inputs.messages import Message
from jaxinfer.text.common_prefix import common_prefix_length
from jaxinfer.text.parsers.reply_spec import END_THINK, THINK
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.train.options import Training

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHORTEST_REPLY = 8  # tokens of reply that must fit in the context after a prompt
_WIDTH_STEP = 32
_BESIDE_CONTENT = ("tool_calls", "reasoning_content")
_PIECE_CHARACTERS = 100_000  # of plain text; the tokenizer takes far more memory than its input


class Example(NamedTuple):
    """A training example's tokens: a prompt, and a reply that is empty if the teacher is to write it."""

    prompt: tuple[int, ...]  # for plain text, just its first token
    reply: tuple[int, ...] = ()  # the teacher writes one if there is none


def read_examples(
    rows: Sequence[DataRow], name: str, tokenizer: Tokenizer, options: Training, context: int, *, prompts_only: bool
) -> tuple[list[Example], int]:
    """Returns the examples, and the width of a row that holds any of them whole.

    Duplicates are dropped, so that no example is both trained on and held out. With `prompts_only`, replies are
    dropped, and plain text becomes prompts for the teacher to continue.
    """
    examples: list[Example] = []
    width = options.width
    widest_place = ""
    for row in rows:
        with prefix_errors_with(row.place):
            row_examples = list(_examples_of(row, tokenizer, options.width, prompts_only=prompts_only))
            needed_width = 0 if row.is_text else _width_for(row_examples[0], options, context)
        if needed_width > width:
            width = needed_width
            widest_place = row.place
        examples += row_examples
    examples = list(dict.fromkeys(examples))
    check_enough(name, len(examples))
    return examples, widened(options.width, width, widest_place, context)


def widened(width: int, longest: int, longest_place: str, context: int) -> int:
    """The width of a row that holds an example of `longest` tokens."""
    if longest > width:
        width = min(longest + -longest % _WIDTH_STEP, context)
        logger.info("Rows have %d tokens, to hold the example at %s", width, longest_place)
    return width


def check_enough(name: str, examples: int) -> None:
    if examples < 2:
        raise RequestError(f"{name} has {examples} examples; one is held out, so it needs at least 2")


def rows_digest(rows: Sequence[DataRow], chat_template: str = "") -> str:
    """Hashes the rows. Their tokens would not do, as a chat template may write the date."""
    digest = hashlib.sha256(chat_template.encode())
    for row in rows:
        digest.update(ascii((row.content, row.is_text, row.system, row.replies, row.options)).encode())
    return digest.hexdigest()[:16]


def _width_for(example: Example, options: Training, context: int) -> int:
    tokens = len(example.prompt) + (len(example.reply) or _SHORTEST_REPLY)
    if tokens > context:
        raise RequestError(f"the example needs {tokens} tokens, and the model's context holds {context}")
    return tokens if example.reply else min(len(example.prompt) + options.reply_tokens, context)


def shuffled(examples: Sequence[T], seed: int) -> list[T]:
    return [examples[index] for index in np.random.default_rng(seed).permutation(len(examples))]


def _examples_of(row: DataRow, tokenizer: Tokenizer, width: int, *, prompts_only: bool) -> Iterator[Example]:
    if isinstance(row.content, str) and not row.content.strip():
        raise RequestError(f"the {'text' if row.is_text else 'prompt'} is empty")
    if isinstance(row.content, str) and row.is_text:
        for window in text_windows(row.content, tokenizer, width):
            yield Example(window[: width // 2]) if prompts_only else Example(window[:1], window[1:])
        return
    prompt = row.for_model(raw=not tokenizer.can_chat)
    tokens = (
        tokenizer.encode(prompt) if isinstance(prompt, str) else encode_messages(row, prompt, tokenizer, "new turn")
    )
    if prompts_only:
        yield Example(tuple(tokens))
    elif (reply := given_reply(row)) is None:
        _check_no_column_is_a_reply(row)
        yield Example(tuple(tokens))
    elif not isinstance(prompt, str) and (example := _templated_example(row, [*prompt, reply], tokens, tokenizer)):
        yield example
    elif key := next((key for key in _BESIDE_CONTENT if reply.get(key)), None):
        raise RequestError(f'this chat template cannot train on a reply\'s "{key}"; write it in "content"')
    else:
        yield Example(tuple(tokens), (*tokenizer.encode_content(reply["content"]), *tokenizer.end_tokens))


def _templated_example(
    row: DataRow, messages: Sequence[Message], prompt: Sequence[int], tokenizer: Tokenizer
) -> Example | None:
    """Builds an example whose reply is as the chat template writes it, which closes any reasoning and ends the turn.

    None if the template marks no end, writes a past turn unlike a new one, or leaves out any of the reply.
    """
    decode = functools.partial(tokenizer.decode, skip_special_tokens=False)
    all_tokens = encode_messages(row, messages, tokenizer, "closed")
    reply = messages[-1]
    start = common_prefix_length(prompt, all_tokens)
    ends = [index + 1 for index in range(start, len(all_tokens)) if all_tokens[index] in tokenizer.grammar_tokens]
    if not (start and ends) or decode(prompt[start:]).strip() or decode(all_tokens[ends[-1] :]).strip():
        return None
    reply_text = decode(all_tokens[start:])
    parts = [*re.split(f"{THINK}|{END_THINK}", reply["content"]), str(reply.get("reasoning_content") or "")]
    if not all(part.strip() in reply_text for part in parts):
        return None
    return Example(tuple(all_tokens[:start]), tuple(all_tokens[start : ends[-1]]))


def text_windows(text: str, tokenizer: Tokenizer, width: int) -> Iterator[tuple[int, ...]]:
    start = tokenizer.encode("")[:1]
    for first in range(0, len(text), _PIECE_CHARACTERS):
        tokens = tokenizer.encode(text[first : first + _PIECE_CHARACTERS], add_special_tokens=False)
        windows = (
            (*start, *tokens[index : index + width - len(start)]) for index in range(0, len(tokens), width - len(start))
        )
        yield from (window for window in windows if len(window) > 1)


def given_reply(row: DataRow) -> Message | None:
    """The reply that the file gives, if any."""
    replies = {key: _as_message(reply) for key, reply in row.replies.items() if reply != ""}
    if len({reply["content"] for reply in replies.values()}) > 1:
        first, *_, last = replies
        part = "messages" if last in COLUMNS["messages"] else "reply"
        raise RequestError(f'the row has both "{first}" and "{last}"; choose one, as in --field {part}={last}')
    with_calls_or_reasoning = (reply for reply in replies.values() if any(map(reply.get, _BESIDE_CONTENT)))
    with_content = (reply for reply in replies.values() if reply["content"])
    return next(itertools.chain(with_calls_or_reasoning, with_content), None)


def _check_no_column_is_a_reply(row: DataRow) -> None:
    unknown_columns = [key for key, value in row.unknown.items() if isinstance(value, str | list)]
    if unknown_columns and not row.replies and not row.is_chosen:
        raise RequestError(
            f"the row has no reply, unless that is {unknown_columns[0]!r:.80}; if so, give --field reply=NAME, "
            "and if the teacher is to write it, --field prompt=NAME"
        )


def with_reasoning_content(message: Message) -> Message:
    """Gives a message's reasoning the name that templates know it by."""
    thought = message.get("reasoning") or message.get("thinking")
    return {"reasoning_content": thought} | message if thought else message


def _as_message(reply: Any) -> Message:
    if isinstance(reply, dict) and reply.get("role") == "assistant":
        return with_reasoning_content({"content": ""} | reply)
    if type(reply) not in (str, int, float):
        raise RequestError(f"a reply must be text, not {reply!r:.80}")
    return {"role": "assistant", "content": str(reply)}
