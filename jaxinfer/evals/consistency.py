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
from jaxinfer.outputs import Completion
from jaxinfer.progress import Progress, track
from jaxinfer.sampling_params import SamplingParams

_MAX_TOKENS = 64
_BATCH = 8


class Agreement(NamedTuple):
    """How many greedy replies stay the same when they are computed another way."""

    same: int
    widest_gap: float = 0.0  # the largest `_gap_at_divergence` of any pair of replies


class Consistency(NamedTuple):
    """Whether greedy replies stay the same without drafting, without the cache, and from the prefix cache."""

    prompts: int
    without_drafting: Agreement  # also in batches, where the replies ran one at a time
    without_caching: Agreement  # from one pass over the whole text, which reads no page
    when_repeated: Agreement  # which takes the prompt from the prefix cache, if that is on

    def counts(self) -> dict[str, int]:
        return {name: value.same if isinstance(value, Agreement) else value for name, value in self._asdict().items()}


def reply_to(llm: LLM, prompts: Sequence[DataRow], progress: Progress | None = None) -> list[Completion]:
    """Generates greedy replies one at a time, after compiling, so that the replies also measure speed."""
    llm.warm_up()
    encoded_prompts = [_encode(llm, row) for row in prompts]
    params = SamplingParams(max_tokens=_MAX_TOKENS)
    return [llm.generate([prompt], params)[0] for prompt in track(encoded_prompts, len(encoded_prompts), progress)]


def _encode(llm: LLM, row: DataRow) -> list[int]:
    prompt = row.for_model(raw=not llm.tokenizer.can_chat)
    return (
        as_question(llm, prompt) if isinstance(prompt, str) else encode_messages(row, prompt, llm.tokenizer, "new turn")
    )


def consistency(llm: LLM, replies: Sequence[Completion]) -> Consistency:
    batches = [replies[start : start + _BATCH] for start in range(0, len(replies), _BATCH)]
    undrafted = [row for batch in batches for row in _without_drafting(llm, batch)]
    gaps = []  # [replies, variants]
    for reply, undrafted_tokens in zip(replies, undrafted, strict=True):
        scores = _reply_logits(llm, reply)
        (repeated,) = llm.generate([reply.prompt_token_ids], SamplingParams(max_tokens=len(reply.token_ids)))
        variants = undrafted_tokens, scores.argmax(axis=-1).tolist(), repeated.token_ids
        gaps.append([_gap_at_divergence(scores, reply.token_ids, other) for other in variants])
    gaps_by_variant = ([gap for gap in variant_gaps if gap is not None] for variant_gaps in zip(*gaps, strict=True))
    return Consistency(
        len(replies),
        *(
            Agreement(len(replies) - len(differences), np.max([0, *differences]).item())
            for differences in gaps_by_variant
        ),
    )


def _gap_at_divergence(scores: np.ndarray, reply: list[int], other: list[int]) -> float | None:
    """Where two replies first differ, how far the less likely token is below the best logit. None if they agree."""
    for row, *tokens in zip(scores, reply, other, strict=False):
        if tokens[0] != tokens[1]:
            return float(row.max() - row[tokens].min())
    return None


def _without_drafting(llm: LLM, replies: Sequence[Completion]) -> list[list[int]]:
    lengths = np.array([len(reply.prompt_token_ids) for reply in replies])
    prompts = np.array([np.resize(reply.prompt_token_ids, lengths.max()) for reply in replies])  # padded with anything
    return generate(llm.model, prompts, lengths, max_tokens=_MAX_TOKENS, draft="none", lora=llm.lora).tokens.tolist()


def _reply_logits(llm: LLM, reply: Completion) -> np.ndarray:
    """The logits that choose each of the reply's tokens, from one uncached pass: [the reply's tokens, vocab]."""
    scores = logits(llm.model, np.array([reply.prompt_token_ids + reply.token_ids]), lora=llm.lora)
    return np.asarray(scores[0, len(reply.prompt_token_ids) - 1 : -1, : llm.model.unpadded_vocab_size])
