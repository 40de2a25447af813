"""Needle in a haystack: whether a model finds one fact in a long document."""

import bisect
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.bench.traffic import filler
from jaxinfer.errors import RequestError
from jaxinfer.evals.texts import as_question, complete
from jaxinfer.llm import LLM
from jaxinfer.progress import Progress
from jaxinfer.sampling_params import SamplingParams

DEPTHS = (0.1, 0.5, 0.9)

_PARAMS = SamplingParams(max_tokens=32)
_LONGEST_DEFAULT = 4096
_FACT = "The code of the safe is {}."
_QUESTION = "\n\nWhat is the code of the safe?"


class RecallTrial(NamedTuple):
    """Whether the fact was found, at one length of document and one depth in it."""

    length: int  # the most tokens that the prompt and the reply take together
    depth: float
    found: bool


def default_lengths(context_length: int) -> list[int]:
    longest = min(context_length, _LONGEST_DEFAULT)
    return [longest // 4, longest // 2, longest]


def recall(llm: LLM, lengths: Sequence[int], progress: Progress | None = None) -> list[RecallTrial]:
    """Hides a fact at each depth in a document of each length, and asks for it.

    The documents are made up, and the same each time.
    """
    if max(lengths) > llm.context_length:
        raise RequestError(f"{max(lengths)} tokens is past the context, {llm.context_length}; see --lengths")
    places = list(itertools.product(lengths, DEPTHS))
    prompts, codes = zip(*(hide_fact(llm, *place) for place in places), strict=True)
    replies = complete(llm, [(prompt, _PARAMS) for prompt in prompts], progress)
    return [RecallTrial(*place, code in reply.text) for reply, place, code in zip(replies, places, codes, strict=True)]


def hide_fact(llm: LLM, length: int, depth: float) -> tuple[list[int], str]:
    """Returns the longest prompt that fits `length` together with the reply, and the code that the prompt hides."""
    rng = random.Random(f"{length} {depth}")
    code = str(rng.randrange(100_000, 1_000_000))
    text = filler(rng, length)

    def prompt(sentences: int) -> list[int]:
        index = round(depth * sentences)
        return as_question(llm, " ".join([*text[:index], _FACT.format(code), *text[index:sentences]]) + _QUESTION)

    limit = bisect.bisect_right(range(length), length - _PARAMS.max_tokens, key=lambda count: len(prompt(count)))
    if not limit:
        raise RequestError(f"{length} tokens are too few to hide a fact in; see --lengths")
    return prompt(limit - 1), code
