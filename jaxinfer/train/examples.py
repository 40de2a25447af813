"""From a file of prompts, conversations or text to checked examples."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.errors import RequestError, located
from jaxinfer.inputs.files import PROMPT_KEYS, REPLY_KEYS, is_json, records_of
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SHORTEST_REPLY = 8  # that a prompt must leave room for
_PIECE_CHARACTERS = 100_000  # of plain text; the tokenizer takes far more memory than its input


class Example(NamedTuple):
    """A training example's tokens: a prompt, and a reply that is empty if the teacher is to write it."""

    prompt: tuple[int, ...]  # of a text, its first token
    reply: tuple[int, ...] = ()  # the teacher writes one if there is none


def read_examples(text: str, path: Path, tokenizer: Tokenizer, width: int, *, prompts_only: bool) -> list[Example]:
    """Each is there once, so that none is both learned and held out.

    With `prompts_only`, replies are dropped, a text is a start to go on from, and each plain line is a prompt.
    """
    if prompts_only or is_json(text, path):
        records = records_of(text, path)
    else:
        pieces = (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))
        records = [(str(path), piece) for piece in pieces if piece.strip()]

    examples: list[Example] = []
    too_long, cut, lost_tokens = [], [], 0
    for place, item in records:
        with located(place):
            found = list(_examples_of(item, tokenizer, width, prompts_only=prompts_only))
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
        raise RequestError(f"{path} has {len(examples)} examples that fit; one is held out, so it needs at least 2")
    return examples


def shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    return [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))]


def _examples_of(item: Any, tokenizer: Tokenizer, width: int, *, prompts_only: bool) -> Iterator[Example]:
    if isinstance(item, str):
        item = {"prompt" if prompts_only else "text": item}
    if not isinstance(item, dict) or all(item.get(key) is None for key in ("messages", *PROMPT_KEYS, "text")):
        raise RequestError(f'expected "prompt", "question", "messages" or "text", and found {item!r:.80}')
    if all(item.get(key) is None for key in ("messages", *PROMPT_KEYS)):
        text, start = _text_under(item, "text"), tokenizer.encode("")[:1]
        tokens, step = tokenizer.encode(text, add_special_tokens=False), width - len(start)
        for window in ((*start, *tokens[at : at + step]) for at in range(0, len(tokens), step)):
            if len(window) > 1:
                yield Example(window[: width // 2]) if prompts_only else Example(window[:1], window[1:])
        return
    prompt, reply = _exchange(item, tokenizer)
    if prompts_only or reply == "":
        yield Example(tuple(prompt))
    elif type(reply) not in (str, int, float):
        raise RequestError(f"a reply must be text, not {reply!r:.80}")
    else:
        written = *tokenizer.encode_content(str(reply)), *tokenizer.end_tokens
        yield Example(tuple(prompt), written)


def _exchange(item: dict[str, Any], tokenizer: Tokenizer) -> tuple[list[int], object]:
    """A prompt's tokens, and the reply that the file gives."""
    if (messages := item.get("messages")) is None:
        text = _text_under(item, next(key for key in PROMPT_KEYS if item.get(key) is not None))
        reply = next((item[key] for key in REPLY_KEYS if item.get(key) is not None), "")
        asked = [{"role": "user", "content": text}]
        return tokenizer.encode_chat(asked) if tokenizer.can_chat else tokenizer.encode(text), reply
    if not (isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)):
        raise RequestError(f'"messages" must be a list of objects with a role and a content, not {messages!r:.80}')
    (*before, last), tools = messages, item.get("tools") or []
    if not (isinstance(tools, list) and all(isinstance(one, dict) for one in tools)):
        raise RequestError(f'"tools" must be a list of objects, not {tools!r:.80}')
    if not (before and last.get("role") == "assistant"):
        return tokenizer.encode_chat(messages, tools), ""
    if key := next((key for key in ("tool_calls", "reasoning_content") if last.get(key)), None):
        raise RequestError(f'a reply\'s "{key}" cannot be trained on; write it in "content", as the model would')
    return tokenizer.encode_chat(before, tools), last.get("content")


def _text_under(item: dict[str, Any], key: str) -> str:
    if not isinstance(text := item[key], str) or not text.strip():
        raise RequestError(f'"{key}" must be some text, not {text!r:.80}')
    return text
