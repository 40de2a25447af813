"""From a file of conversations, replies or text to the examples of fine-tuning."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer.errors import RequestError, prefix_errors_with
from jaxinfer.inputs.encoding import template_arguments
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.text.length_limit import LengthLimit
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.train.examples import check_enough, given_reply, text_windows, widened, with_reasoning_content

logger = logging.getLogger(__name__)


class Chat(NamedTuple):
    """A whole example, and the tokens of it that the loss covers."""

    tokens: np.ndarray
    in_loss: np.ndarray


def read_chats(
    rows: Sequence[DataRow], name: str, tokenizer: Tokenizer, width: int, context: int
) -> tuple[list[Chat], int]:
    """Returns the examples without duplicates, and the width of a row that holds any of them whole."""
    limited = tokenizer.limited_to(LengthLimit(context, False))
    chats: dict[bytes, Chat] = {}
    count = longest = 0
    longest_place = ""
    for row in rows:
        with prefix_errors_with(row.place):
            for tokens, in_loss in _examples_of(row, tokenizer if row.is_text else limited, width):
                if len(tokens) > context:
                    raise RequestError(f"the example has {len(tokens)} tokens, and the model's context holds {context}")
                if len(tokens) > longest:
                    longest = len(tokens)
                    longest_place = row.place
                chat = Chat(np.array(tokens, np.int32), np.array([False, *in_loss[1:]]))
                chats[chat.tokens.tobytes() + chat.in_loss.tobytes()] = chat
                count += 1
    if count > len(chats):
        logger.info("%d examples are repeats, and count once", count - len(chats))
    check_enough(name, len(chats))
    return list(chats.values()), widened(width, longest, longest_place, context)


def _examples_of(row: DataRow, tokenizer: Tokenizer, width: int) -> Iterator[tuple[Sequence[int], Sequence[bool]]]:
    if isinstance(row.content, str) and not row.content.strip():
        raise RequestError(f"the {'text' if row.is_text else 'prompt'} is empty")
    if isinstance(row.content, str) and row.is_text:
        yield from ((window, [True] * len(window)) for window in text_windows(row.content, tokenizer, width))
        return
    reply = given_reply(row)
    prompt = row.for_model(raw=not tokenizer.can_chat)
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
        reply_tokens = tokenizer.encode_continuation(reply["content"], prompt, as_content=True) if reply else []
        in_loss = [False] * len(tokens) + [True] * len(reply_tokens)
        tokens += reply_tokens
    else:
        messages = list(map(with_reasoning_content, [*prompt, reply] if reply else prompt))
        tools, variables = template_arguments(row, tokenizer)
        tokens, in_loss = tokenizer.encode_chat(
            messages, tools, variables, add_generation_prompt=False, return_assistant_mask=True
        )
    if not any(in_loss):
        raise RequestError("the row has no reply to learn; if a column has it, give --field reply=NAME")
    length = np.flatnonzero(in_loss)[-1] + 1
    # Without an end token, the model would not learn to stop.
    ending = () if tokens[length - 1] in tokenizer.grammar_tokens else tokenizer.end_tokens
    yield [*tokens[:length], *ending], [*in_loss[:length], *[True] * len(ending)]
