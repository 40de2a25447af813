"""When a round of training is due, which samples it takes, and whether its adapter is better than the old one."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.learning.samples import MAX_SAMPLE_TOKENS, Sample

NEW_SAMPLES_PER_ROUND = 32  # at least
FEWEST_STEPS = 40  # or the learning rate would never leave its warm-up

_MOST_TRAINING_TOKENS = 48 * 1024
_MOST_HELD_OUT_TOKENS = 6 * 1024
_MOST_STATE_BYTES = 512 << 20  # for the training tokens of a drafter that reads the target's states
_FEWEST_HELD_OUT_TOKENS = 2 * MAX_SAMPLE_TOKENS + 1  # three rows or more, which give a standard error
_STANDARD_ERRORS_TO_WIN = 2

# The names of the held-out scores.
CROSS_ENTROPY = "cross-entropy"
AGREEMENT = "top-1 agreement"


class RoundPlan(NamedTuple):
    samples: list[Sample]
    held_out: list[Sample]
    steps: int


def is_due(samples: Mapping[int, Sample], first_new_sample: int, *, is_improving: bool) -> bool:
    """While the drafter `is_improving`, a round needs no new samples."""
    new_samples = sum(number >= first_new_sample and not sample.is_held_out for number, sample in samples.items())
    held_out_tokens = sum(len(sample.tokens) for sample in samples.values() if sample.is_held_out)
    return held_out_tokens >= _FEWEST_HELD_OUT_TOKENS and (is_improving or new_samples >= NEW_SAMPLES_PER_ROUND)


def plan_round(
    samples: Mapping[int, Sample], first_new_sample: int, state_bytes_per_token: int, random: np.random.Generator
) -> RoundPlan:
    """Takes the new samples first, and fills the round with older samples, so that the drafter forgets less."""
    training = [number for number, sample in samples.items() if not sample.is_held_out]
    shuffled = random.permutation(training).tolist()
    new_first = sorted(shuffled, key=lambda number: number < first_new_sample)
    most_tokens = min(_MOST_TRAINING_TOKENS, _MOST_STATE_BYTES // max(state_bytes_per_token, 1))
    chosen = _first_that_fit([samples[number] for number in new_first], most_tokens)
    newest_held_out = [sample for sample in reversed(list(samples.values())) if sample.is_held_out]
    steps = max(sum(len(sample.tokens) for sample in chosen) // MAX_SAMPLE_TOKENS, FEWEST_STEPS)
    return RoundPlan(chosen, _first_that_fit(newest_held_out, _MOST_HELD_OUT_TOKENS), steps)


def _first_that_fit(samples: Sequence[Sample], most_tokens: int) -> list[Sample]:
    totals = itertools.accumulate(len(sample.tokens) for sample in samples)
    return [sample for sample, total in zip(samples, totals, strict=True) if total <= most_tokens]


def wins(scores: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether the held-out cross-entropy fell by more than chance explains, and the first guess is no worse."""
    loss = scores[CROSS_ENTROPY]
    if loss["error"] is None:
        return False
    loss_fell = loss["before"] - loss["after"] > _STANDARD_ERRORS_TO_WIN * loss["error"]
    return loss_fell and scores[AGREEMENT]["after"] >= scores[AGREEMENT]["before"]
