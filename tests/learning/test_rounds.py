import numpy as np
import pytest

from jaxinfer.learning.rounds import AGREEMENT, CROSS_ENTROPY, is_due, plan_round, wins
from tests.learning.made_up import made_up_sample


def samples_of(count):
    """Samples of 500 tokens, of which every eighth is held out."""
    sample = made_up_sample(0, prompt_tokens=490, reply_tokens=10)
    return {number: sample._replace(prompt_hash=number) for number in range(count)}


def test_a_round_waits_for_new_samples_unless_the_drafter_is_improving():
    assert not is_due(samples_of(36), 0, is_improving=False)
    assert is_due(samples_of(37), 0, is_improving=False)
    assert not is_due(samples_of(37), 37, is_improving=False)
    assert is_due(samples_of(37), 37, is_improving=True)
    assert not is_due(samples_of(16), 0, is_improving=True), "two held-out samples are too few"


def test_a_round_takes_every_new_sample_and_some_old_ones_and_none_that_is_held_out():
    plan = plan_round(samples_of(400), 360, 0, np.random.default_rng(0))
    trained = {sample.prompt_hash for sample in plan.samples}
    assert {number for number in range(360, 400) if number % 8} < trained
    assert len(trained) == 98
    assert all(number % 8 for number in trained)
    assert [sample.prompt_hash for sample in plan.held_out] == list(range(392, 296, -8))


def test_a_round_is_smaller_where_the_targets_states_are_large():
    plan = plan_round(samples_of(400), 0, 100_000, np.random.default_rng(0))
    assert len(plan.samples) == 10


@pytest.mark.parametrize(
    ("loss_after", "error", "agreement_after", "is_win"),
    [(0.7, 0.1, 0.5, True), (0.9, 0.1, 0.6, False), (0.7, 0.1, 0.49, False), (0.1, None, 0.9, False)],
)
def test_a_drafter_wins_only_by_more_than_chance(loss_after, error, agreement_after, is_win):
    scores = {
        CROSS_ENTROPY: {"before": 1.0, "after": loss_after, "error": error},
        AGREEMENT: {"before": 0.5, "after": agreement_after},
    }
    assert wins(scores) == is_win
