"""Whether a model's answers depend on how they were computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer import functional
from jaxinfer.engine.completion import Completion
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.params import SamplingParams
from jaxinfer.evals.texts import as_question
from jaxinfer.inputs.prompts import FilePrompt
from jaxinfer.loading.model import Progress
from jaxinfer.models.model import Model

_MAX_TOKENS = 64
_BATCH = 8


class Consistency(NamedTuple):
    """How many greedy replies come out the same."""

    prompts: int
    without_drafting: int  # and in batches
    without_caching: int  # from one pass over the whole text, which reads no page
    when_repeated: int  # which takes the prompt from the prefix cache, if that is on


def reply_to(llm: LLM, prompts: Sequence[FilePrompt], progress: Progress | None = None) -> list[Completion]:
    """One at a time and with nothing left to compile, so that their speed means something too."""
    llm.warm_up()
    replies = []
    for prompt in prompts:
        asked = as_question(llm, prompt.content) if isinstance(prompt.content, str) else prompt.content
        replies += llm.generate([asked], SamplingParams(max_tokens=_MAX_TOKENS))
        if progress:
            progress(len(replies), len(prompts))
    return replies


def consistency(llm: LLM, replies: Sequence[Completion]) -> Consistency:
    batches = [replies[start : start + _BATCH] for start in range(0, len(replies), _BATCH)]
    return Consistency(
        len(replies),
        sum(_count_same_without_drafting(llm.model, batch) for batch in batches),
        sum(_is_same_without_caching(llm.model, one) for one in replies),
        sum(_is_same_when_repeated(llm, one) for one in replies),
    )


def _is_same_when_repeated(llm: LLM, reply: Completion) -> bool:
    (again,) = llm.generate([reply.prompt_token_ids], SamplingParams(max_tokens=len(reply.token_ids)))
    return again.token_ids == reply.token_ids


def _count_same_without_drafting(model: Model, replies: Sequence[Completion]) -> int:
    prompts = [one.prompt_token_ids for one in replies]
    lengths = np.array([len(prompt) for prompt in prompts])
    plain = functional.generate(model, _padded(prompts), lengths, max_tokens=_MAX_TOKENS, draft="none")
    rows = zip(replies, plain.tokens.tolist(), strict=True)
    return sum(row[: len(one.token_ids)] == one.token_ids for one, row in rows)


def _is_same_without_caching(model: Model, reply: Completion) -> bool:
    scores = functional.logits(model, np.array([reply.prompt_token_ids + reply.token_ids]))
    return scores[0, len(reply.prompt_token_ids) - 1 : -1, : model.token_count].argmax(-1).tolist() == reply.token_ids


def _padded(rows: Sequence[list[int]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows])
