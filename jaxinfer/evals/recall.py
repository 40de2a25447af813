"""Whether a model finds one fact in a long document."""

import bisect
import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.llm import LLM
from jaxinfer.engine.params import SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.evals.texts import as_question, complete
from jaxinfer.loading.model import Progress

DEPTHS = (0.1, 0.5, 0.9)

_PARAMS = SamplingParams(max_tokens=32)
_LONGEST_DEFAULT = 4096
_FACT, _QUESTION = "The code of the safe is {}.", "\n\nWhat is the code of the safe?"
_FILLER = (
    ("The miller", "A pilot", "Our neighbour", "The clerk", "An old sailor", "The baker's son", "A tired nurse"),
    ("walked to", "wrote about", "painted", "looked for", "often spoke of", "photographed", "waited near"),
    ("the harbour", "the north gate", "a quiet orchard", "the stone bridge", "the market", "a dry well"),
    ("in spring.", "after the storm.", "before dawn.", "on a holiday.", "for many years.", "with a friend."),
)


class Trial(NamedTuple):
    length: int  # the most tokens that the prompt and the reply take together
    depth: float
    found: bool


def default_lengths(context_length: int) -> list[int]:
    longest = min(context_length, _LONGEST_DEFAULT)
    return [longest // 4, longest // 2, longest]


def recall(llm: LLM, lengths: Sequence[int], progress: Progress | None = None) -> list[Trial]:
    """The documents are made up, and the same each time."""
    if max(lengths) > llm.context_length:
        raise RequestError(
            f"a document of {max(lengths)} tokens is past the context, {llm.context_length}; see --lengths"
        )
    places = list(itertools.product(lengths, DEPTHS))
    prompts, codes = zip(*(hide_fact(llm, *place) for place in places), strict=True)
    trials = []
    for place, code, reply in zip(places, codes, complete(llm, [(one, _PARAMS) for one in prompts]), strict=True):
        trials.append(Trial(*place, code in reply.text))
        if progress:
            progress(len(trials), len(places))
    return trials


def filler(rng: random.Random, sentences: int) -> list[str]:
    return [" ".join(map(rng.choice, _FILLER)) for _ in range(sentences)]


def hide_fact(llm: LLM, length: int, depth: float) -> tuple[list[int], str]:
    """The longest prompt that leaves room for the reply, and the code in it."""
    rng = random.Random(f"{length} {depth}")
    code, text = str(rng.randrange(100_000, 1_000_000)), filler(rng, length)

    def prompt(sentences: int) -> list[int]:
        at = round(depth * sentences)
        return as_question(llm, " ".join([*text[:at], _FACT.format(code), *text[at:sentences]]) + _QUESTION)

    fitting = bisect.bisect_right(range(length), length - _PARAMS.max_tokens, key=lambda count: len(prompt(count)))
    if not fitting:
        raise RequestError(f"{length} tokens are too few to hide a fact in; see --lengths")
    return prompt(fitting - 1), code
