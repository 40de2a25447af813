"""Whether a model's answers depend on how they were computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer.evals.texts import as_question
from jaxinfer.functional.generation import generate
from jaxinfer.functional.scoring import logits
from jaxinfer.inputs.encoding import encode_messages
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.llm import LLM
from jaxinfer.models.model import Model
from jaxinfer.outputs import Completion
from jaxinfer.progress import Progress, track
from jaxinfer.sampling_params import SamplingParams

_MAX_TOKENS = 64
_BATCH = 8


class Agreement(NamedTuple):
    """How many greedy replies stay the same when they are computed another way."""

    same: int
    widest_gap: float = 0.0  # where a pair parts: how far the less likely token's logit is below the best


class Consistency(NamedTuple):
    """Whether greedy replies stay the same without drafting, without the cache, and from the prefix cache."""

    prompts: int
    without_drafting: Agreement  # and in batches
    without_caching: Agreement  # from one pass over the whole text, which reads no page
    when_repeated: Agreement  # which takes the prompt from the prefix cache, if that is on

    def counts(self) -> dict[str, int]:
        return {name: value.same if isinstance(value, Agreement) else value for name, value in self._asdict().items()}


def reply_to(llm: LLM, prompts: Sequence[DataRow], progress: Progress | None = None) -> list[Completion]:
    """Generates greedy replies one at a time, after compiling, so that they also measure speed."""
    llm.warm_up()
    asked = [_encode(llm, row) for row in prompts]
    params = SamplingParams(max_tokens=_MAX_TOKENS)
    return [llm.generate([prompt], params)[0] for prompt in track(asked, len(asked), progress)]


def _encode(llm: LLM, row: DataRow) -> list[int]:
    prompt = row.for_model(raw=not llm.tokenizer.can_chat)
    return (
        as_question(llm, prompt) if isinstance(prompt, str) else encode_messages(row, prompt, llm.tokenizer, "new turn")
    )


def consistency(llm: LLM, replies: Sequence[Completion]) -> Consistency:
    batches = [replies[start : start + _BATCH] for start in range(0, len(replies), _BATCH)]
    undrafted = [row for batch in batches for row in _without_drafting(llm.model, batch)]
    gaps = []  # [replies, ways]
    for reply, plain in zip(replies, undrafted, strict=True):
        scores = _logits_along(llm.model, reply)
        (again,) = llm.generate([reply.prompt_token_ids], SamplingParams(max_tokens=len(reply.token_ids)))
        ways = plain, scores.argmax(axis=-1).tolist(), again.token_ids
        gaps.append([_gap_at_parting(scores, reply.token_ids, other) for other in ways])
    parted = ([gap for gap in way if gap is not None] for way in zip(*gaps, strict=True))
    return Consistency(
        len(replies),
        *(Agreement(len(replies) - len(differences), np.max([0, *differences]).item()) for differences in parted),
    )


def _gap_at_parting(scores: np.ndarray, reply: list[int], other: list[int]) -> float | None:
    """Where two replies first differ, how far the less likely token is below the best logit. None if they agree."""
    for row, *tokens in zip(scores, reply, other, strict=False):
        if tokens[0] != tokens[1]:
            return float(row.max() - row[tokens].min())
    return None


def _without_drafting(model: Model, replies: Sequence[Completion]) -> list[list[int]]:
    lengths = np.array([len(reply.prompt_token_ids) for reply in replies])
    prompts = np.array([np.resize(reply.prompt_token_ids, lengths.max()) for reply in replies])  # padded with anything
    return generate(model, prompts, lengths, max_tokens=_MAX_TOKENS, draft="none").tokens.tolist()


def _logits_along(model: Model, reply: Completion) -> np.ndarray:
    """[the reply's tokens, vocab]: those that choose each."""
    scores = logits(model, np.array([reply.prompt_token_ids + reply.token_ids]))
    return np.asarray(scores[0, len(reply.prompt_token_ids) - 1 : -1, : model.token_count])
