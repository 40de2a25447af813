"""Whether a model's answers depend on how they were computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer import functional
from jaxinfer.engine.completion import Completion
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.params import SamplingParams
from jaxinfer.evals.prompts import FilePrompt
from jaxinfer.evals.texts import as_question
from jaxinfer.loading.model import Progress
from jaxinfer.models.decoder import Model

_MAX_TOKENS = 64


class Consistency(NamedTuple):
    """How many greedy replies come out the same."""

    prompts: int
    without_drafting: int  # and in one batch
    without_caching: int  # from one pass over the whole text, which reads no page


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


def consistency(model: Model, replies: Sequence[Completion]) -> Consistency:
    prompts, texts = ([one.prompt_token_ids + one.token_ids * whole for one in replies] for whole in (0, 1))
    lengths = np.array([len(prompt) for prompt in prompts])
    plain = functional.generate(model, _padded(prompts), lengths, max_tokens=_MAX_TOKENS, draft="none")
    undrafted = sum(
        row[: len(one.token_ids)].tolist() == one.token_ids for one, row in zip(replies, plain.tokens, strict=True)
    )

    def choices(text: list[int], start: int) -> list[int]:
        scores = functional.logits(model, np.array([text]))[0, start - 1 : -1, : model.token_count]
        return scores.argmax(axis=-1).tolist()

    uncached = sum(choices(text, start) == text[start:] for text, start in zip(texts, lengths.tolist(), strict=True))
    return Consistency(len(replies), undrafted, uncached)


def _padded(rows: Sequence[list[int]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [0] * (width - len(row)) for row in rows])
