"""Windows of tokens to calibrate or to score on: from a file, or written by a model."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np

from jaxinfer.engine.input_processor import Prompt
from jaxinfer.errors import RequestError, prefix_errors_with
from jaxinfer.inputs.data_file import DataFile, all_rows
from jaxinfer.inputs.encoding import encode_messages
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.llm import LLM
from jaxinfer.outputs import Completion
from jaxinfer.progress import Progress, track
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

WINDOW = 512  # tokens

_SCORING_SEED = 1  # not that of calibration
_OPENINGS = ("The", "In 19", "def ", "Question:", "She", "According to", "Chapter", "1.", "When", "Dear", "A new", "#")
_TOKENS_PER_TEXT = 256
_WHOLE_FILE_CHARACTERS = 500_000
_PIECE_CHARACTERS = 20_000
_MOST_CHARACTERS_PER_TOKEN = 16


def read_tokens(data: str | PathLike[str], tokenizer: Tokenizer, wanted: int, *, spread: bool = False) -> list[int]:
    """Tokenizes a data file's rows, with their replies.

    Of a large file, only a part that holds well over `wanted` tokens is taken: the start, or with `spread`, pieces
    from all over the file.
    """
    budget = max(_WHOLE_FILE_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN * wanted)
    file = DataFile.of(data)
    rows = all_rows(file.rows(as_prompts=False), file)
    pieces = [(row, piece) for row in rows for piece in _pieces(row, "\n\n" if len(rows) > 1 else "", budget)]
    ends = np.cumsum([len(str(content)) for _, content in pieces])
    if pieces and ends[-1] > budget:
        pieces = pieces[:: ends[-1] // budget] if spread else pieces[: np.searchsorted(ends, budget) + 1]
    return [token for row, content in pieces for token in _encode(row, content, tokenizer)]


def _pieces(row: DataRow, ending: str, budget: int) -> list[str] | list[list[Any]]:
    """A row with its replies: as one conversation, or as text, which is cut into pieces if longer than `budget`."""
    replies = [reply if isinstance(reply, dict) and "role" in reply else str(reply) for reply in row.replies.values()]
    if not isinstance(row.content, str):
        return [
            [
                *row.for_model(),
                *(
                    {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
                    for reply in replies[:1]
                ),
            ]
        ]
    parts = [row.system, row.content, *(reply if isinstance(reply, str) else reply["content"] for reply in replies)]
    text = "\n".join(filter(None, parts)) + ending
    step = len(text) + 1 if len(text) <= budget else _PIECE_CHARACTERS
    return [text[start : start + step] for start in range(0, len(text), step)]


def _encode(row: DataRow, content: str | list[Any], tokenizer: Tokenizer) -> list[int]:
    with prefix_errors_with(row.place):
        if isinstance(content, str):
            return tokenizer.encode(content, add_special_tokens=False)
        return encode_messages(row, content, tokenizer, "closed")


def write_tokens(llm: LLM, count: int, seed: int, progress: Progress) -> list[int]:
    """Has the model sample at least `count` tokens of text from a few opening words. The seed fixes the result."""
    tokens: list[int] = []
    seeds = itertools.count(seed << 32)
    while len(tokens) < count:
        sample = functools.partial(SamplingParams, max_tokens=_TOKENS_PER_TEXT, temperature=1, top_p=0.95)
        params = [sample(seed=next(seeds)) for _ in range(len(tokens), count, _TOKENS_PER_TEXT)]
        for completion in complete(
            llm, [(_OPENINGS[(settings.seed or 0) % len(_OPENINGS)], settings) for settings in params]
        ):
            tokens += completion.prompt_token_ids + completion.token_ids
            progress(min(len(tokens), count), count)
    return tokens


def as_question(llm: LLM, text: str) -> list[int]:
    """Tokenizes the text as a user's turn, or for a model that cannot chat, as a question to continue from."""
    if llm.tokenizer.can_chat:
        return llm.tokenizer.encode_chat([{"role": "user", "content": text}])
    return llm.tokenizer.encode(f"Question: {text}\nAnswer:")


def complete(
    llm: LLM, requests: Sequence[tuple[Prompt, SamplingParams]], progress: Progress | None = None
) -> Iterator[Completion]:
    """Generates in batches, and yields the results in order as they finish."""
    for stream in track([llm.stream(*request) for request in requests], len(requests), progress):
        "".join(stream)
        assert stream.completion is not None
        yield stream.completion


def cut_windows(tokens: Sequence[int], tokenizer: Tokenizer, width: int) -> np.ndarray:
    """Cuts tokens into full windows, [windows, width]. Each opens with the start token, if the model has one."""
    start = tokenizer.encode("")[:1]
    step = width - len(start)
    windows = [[*start, *tokens[index : index + step]] for index in range(0, len(tokens) - step + 1, step)]
    return np.array(windows, np.int32).reshape(-1, width)


def windows_of_file(data: str | PathLike[str], tokenizer: Tokenizer, context_length: int, count: int) -> np.ndarray:
    """The first windows of a data file, to score a model on."""
    width = min(WINDOW, context_length)
    tokens = read_tokens(data, tokenizer, count * width)
    windows = cut_windows(tokens, tokenizer, width)[:count]
    if not len(windows):
        raise RequestError(f"{data} has {len(tokens)} tokens, and a window needs {width}")
    if len(windows) < count:
        logger.warning("%s fills only %d of the %d windows", data, len(windows), count)
    return windows


def written_windows(llm: LLM, count: int, progress: Progress) -> np.ndarray:
    """Windows of text that the model writes, for scoring that model and other models."""
    width = min(WINDOW, llm.model.config.context_length)
    return cut_windows(write_tokens(llm, count * width, _SCORING_SEED, progress), llm.tokenizer, width)[:count]
