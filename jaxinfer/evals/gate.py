"""Every evaluation, run on a baseline and on a candidate, and a verdict on each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxinfer.engine.llm import LLM
from jaxinfer.evals.consistency import Consistency, consistency, reply_to
from jaxinfer.evals.gsm8k import Paired, Problem, solve
from jaxinfer.evals.quality import Predictions, divergence, predict
from jaxinfer.evals.recall import Trial, recall
from jaxinfer.evals.speed import Speed
from jaxinfer.host import format_bytes
from jaxinfer.inputs.prompts import FilePrompt
from jaxinfer.loading.model import Progress

Verdict = Literal["ok", "FAIL", "unsure", "not run", ""]

NEAR_TIE = 0.125  # between two logits: one step of bfloat16 at their usual size, from 16 to 32


@dataclass(frozen=True)
class Suite:
    windows: np.ndarray
    problems: Sequence[Problem]
    lengths: Sequence[int]
    prompts: Sequence[FilePrompt]


@dataclass(frozen=True)
class Results:
    weight_bytes: int
    predictions: Predictions
    solved: list[bool]
    trials: list[Trial]
    consistency: Consistency
    promises_consistency: bool
    tokens_per_s: float


@dataclass(frozen=True)
class Limits:
    kl: float
    perplexity: float  # the rise, in percent
    gsm8k: float  # the drop, in points
    slowdown: float  # in percent


class Line(NamedTuple):
    measure: str
    before: str
    after: str
    verdict: Verdict = ""
    remark: str = ""


def run_suite(llm: LLM, suite: Suite, stage: Callable[[str], Progress]) -> Results:
    """The long one comes last, so that a mistake in the others shows soon."""
    replies = reply_to(llm, suite.prompts, stage("Speed"))
    return Results(
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(llm.model)),
        tokens_per_s=sum(map(Speed.of, replies), Speed()).tokens_per_s,
        trials=recall(llm, suite.lengths, stage("Recall")),
        consistency=consistency(llm, replies),
        promises_consistency=llm.model.route.ignores_neighbours,
        predictions=predict(llm.model, suite.windows, stage("Predictions")),
        solved=solve(llm, suite.problems, stage("GSM8K")),
    )


def judge(before: Results, after: Results, limits: Limits) -> list[Line]:
    """Each test is written so that NaN fails it."""
    drift = divergence(before.predictions, after.predictions)
    old, new = before.predictions.perplexity, after.predictions.perplexity
    rise, speedup = 100 * (new / old - 1), after.tokens_per_s / (before.tokens_per_s or np.nan)
    found, kept = (sum(trial.found for trial in one.trials) for one in (before, after))
    return [
        Line("Weights", format_bytes(before.weight_bytes), format_bytes(after.weight_bytes)),
        Line("KL divergence", "", f"{drift.kl:.4f}", _verdict(drift.kl <= limits.kl), f"limit {limits.kl:g}"),
        Line("Top-1 agreement", "", f"{drift.top1_agreement:.1%}", "", f"over {drift.positions} positions"),
        Line(
            "Perplexity",
            f"{old:.3f}",
            f"{new:.3f}",
            _verdict(rise <= limits.perplexity),
            f"{rise:+.1f}%, limit +{limits.perplexity:g}%",
        ),
        judge_gsm8k(before.solved, after.solved, limits.gsm8k),
        Line(
            "Facts recalled",
            f"{found} of {len(before.trials)}",
            f"{kept} of {len(after.trials)}",
            _verdict(kept >= found) if found else "unsure",
        ),
        _judge_consistency("Same without drafting", "without_drafting", before, after),
        _judge_consistency("Same without caching", "without_caching", before, after),
        _judge_consistency("Same when repeated", "when_repeated", before, after),
        Line(
            "Tokens/s",
            f"{before.tokens_per_s:.1f}",
            f"{after.tokens_per_s:.1f}",
            _verdict(speedup >= 1 - limits.slowdown / 100),
            f"{speedup:.2f}x, limit {1 - limits.slowdown / 100:.2f}x",
        ),
    ]


def judge_gsm8k(before: Sequence[bool], after: Sequence[bool], tolerance: float) -> Line:
    if not before:
        return Line("GSM8K", "", "", "not run", "give --gsm8k FILE")
    paired = Paired.of(before, after)
    low, high = paired.interval
    dropped = paired.change < -tolerance and high < 0  # past the tolerance, and not by chance
    verdict: Verdict = "FAIL" if dropped else "ok" if low >= -tolerance else "unsure"
    remark = f"{paired.change:+.1f} points ({paired.gained} gained, {paired.lost} lost; 95%: {low:+.1f} to {high:+.1f})"
    if verdict == "unsure":
        remark += f"; {paired.problems} problems are too few to tell whether it lost more than {tolerance:g}"
    return Line("GSM8K", f"{np.mean(before):.1%}", f"{np.mean(after):.1%}", verdict, remark)


def _judge_consistency(measure: str, name: str, before: Results, after: Results) -> Line:
    old, new = (f"{getattr(one.consistency, name).same} of {one.consistency.prompts}" for one in (before, after))
    same, gap = getattr(after.consistency, name)
    if same == after.consistency.prompts:
        return Line(measure, old, new, "ok")
    if after.promises_consistency:
        return Line(measure, old, new, "FAIL")
    remark = f"they part at logits up to {gap:.3f} apart; on this route, rounding explains {NEAR_TIE:g}"
    return Line(measure, old, new, _verdict(gap <= NEAR_TIE), remark)


def _verdict(passed: bool) -> Verdict:
    return "ok" if passed else "FAIL"
