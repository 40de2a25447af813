"""From a file of prompts, conversations or text to checked examples."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.errors import RequestError, located
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SHORTEST_REPLY = 8  # that a prompt must leave room for
_PIECE_CHARACTERS = 100_000  # of plain text; the tokenizer takes far more memory than its input


class Example(NamedTuple):
    """A training example's tokens: a prompt, and a reply that is empty if the teacher is to write it."""

    prompt: tuple[int, ...]  # of a text, its first token
    reply: tuple[int, ...] = ()  # the teacher writes one if there is none


def read_examples(
    rows: Sequence[DataRow], name: str, tokenizer: Tokenizer, width: int, *, prompts_only: bool
) -> list[Example]:
    """Each is there once, so that none is both learned and held out.

    With `prompts_only`, replies are dropped, and a text is a start to go on from.
    """
    examples: list[Example] = []
    too_long, cut, lost_tokens = [], [], 0
    for row in rows:
        with located(place := row.place):
            found = list(_examples_of(row, tokenizer, width, prompts_only=prompts_only))
        if any(len(one.prompt) + _SHORTEST_REPLY > width for one in found):
            too_long.append(place)
            continue
        for prompt, reply in found:
            examples.append(Example(prompt, reply[: width - len(prompt)]))
            if (excess := len(prompt) + len(reply) - width) > 0:
                cut.append(place)
                lost_tokens += excess
    if cut:
        message = "Leaving out the last %d tokens, in all, of %d examples that overrun a row of %d, from %s on"
        logger.warning(message + "; see --width", lost_tokens, len(cut), width, cut[0])
    if too_long:
        message = "Leaving out %d prompts that fill a row of %d tokens, from %s on; see --width"
        logger.warning(message, len(too_long), width, too_long[0])
    examples = list(dict.fromkeys(examples))
    if len(examples) < 2:
        raise RequestError(f"{name} has {len(examples)} examples that fit; one is held out, so it needs at least 2")
    return examples


def shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    return [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))]


def _examples_of(row: DataRow, tokenizer: Tokenizer, width: int, *, prompts_only: bool) -> Iterator[Example]:
    if isinstance(row.content, str) and not row.content.strip():
        raise RequestError(f"the {'text' if row.is_text else 'prompt'} is empty")
    if isinstance(row.content, str) and row.is_text:
        for window in _windows(row.content, tokenizer, width):
            yield Example(window[: width // 2]) if prompts_only else Example(window[:1], window[1:])
        return
    prompt = row.for_model(raw=not tokenizer.can_chat)
    tools = row.options.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(one, dict) for one in tools)):
        raise RequestError(f'"tools" must be a list of objects, not {tools!r:.80}')
    variables = row.options.get("chat_template_kwargs")
    if not isinstance(variables, dict | None):
        raise RequestError(f'"chat_template_kwargs" must be an object, not {variables!r:.80}')
    tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt, tools, variables)
    reply = "" if prompts_only else _reply(row)
    yield Example(tuple(tokens), (*tokenizer.encode_content(reply), *tokenizer.end_tokens) if reply else ())


def _windows(text: str, tokenizer: Tokenizer, width: int) -> Iterator[tuple[int, ...]]:
    start = tokenizer.encode("")[:1]
    for first in range(0, len(text), _PIECE_CHARACTERS):
        tokens = tokenizer.encode(text[first : first + _PIECE_CHARACTERS], add_special_tokens=False)
        windows = ((*start, *tokens[at : at + width - len(start)]) for at in range(0, len(tokens), width - len(start)))
        yield from (window for window in windows if len(window) > 1)


def _reply(row: DataRow) -> str:
    """The reply that the file gives, or "" if the teacher is to write it."""
    replies = {key: _reply_text(reply) for key, reply in row.replies.items() if reply != ""}
    if len(set(replies.values())) > 1:
        first, second, *_ = replies
        raise RequestError(f'the row has both "{first}" and "{second}"; choose one, as in --field reply={second}')
    others = [key for key, value in row.unknown.items() if isinstance(value, str | list)]
    if others and not row.replies and not row.is_chosen:
        raise RequestError(
            f"the row has no reply, unless that is {others[0]!r:.80}; if so, give --field reply=NAME, "
            "and if the teacher is to write it, --field prompt=NAME"
        )
    return next(iter(replies.values()), "")


def _reply_text(reply: Any) -> str:
    if isinstance(reply, dict) and reply.get("role") == "assistant":
        if key := next((key for key in ("tool_calls", "reasoning_content") if reply.get(key)), None):
            raise RequestError(f'a reply\'s "{key}" cannot be trained on; write it in "content", as the model would')
        return reply["content"]
    if type(reply) not in (str, int, float):
        raise RequestError(f"a reply must be text, not {reply!r:.80}")
    return str(reply)
