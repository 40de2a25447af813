"""Every evaluation, run on a baseline and on a candidate, and a verdict on each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxinfer.bench.speed import Speed
from jaxinfer.evals.consistency import Consistency, consistency, reply_to
from jaxinfer.evals.gsm8k import PairedRuns, Problem, solve
from jaxinfer.evals.quality import Predictions, divergence, predict
from jaxinfer.evals.recall import RecallTrial, recall
from jaxinfer.host import format_bytes
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.llm import LLM
from jaxinfer.progress import Progress

Verdict = Literal["ok", "FAIL", "unsure", "not run", ""]

NEAR_TIE = 0.125  # between two logits: one step of bfloat16 at their usual size, from 16 to 32


@dataclass(frozen=True)
class GateSuite:
    """The inputs of the gate's evaluations."""

    windows: np.ndarray
    problems: Sequence[Problem]
    lengths: Sequence[int]
    prompts: Sequence[DataRow]


@dataclass(frozen=True)
class SuiteResults:
    """One model's results on the gate's evaluations."""

    weight_bytes: int
    predictions: Predictions
    solved: list[bool]
    trials: list[RecallTrial]
    consistency: Consistency
    promises_consistency: bool
    tokens_per_s: float


@dataclass(frozen=True)
class GateLimits:
    """How much worse than the baseline a model may be, on each measure."""

    kl: float
    perplexity: float  # the rise, in percent
    gsm8k: float  # the drop, in points
    slowdown: float  # in percent


class GateLine(NamedTuple):
    """One line of the gate's report: a measure before and after, and its verdict."""

    measure: str
    before: str
    after: str
    verdict: Verdict = ""
    remark: str = ""


def run_suite(llm: LLM, suite: GateSuite, stage: Callable[[str], Progress]) -> SuiteResults:
    """Runs every evaluation on one model. GSM8K takes longest and comes last, so that any other error shows soon."""
    replies = reply_to(llm, suite.prompts, stage("Speed"))
    return SuiteResults(
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(llm.model)),
        tokens_per_s=sum(map(Speed.of, replies), Speed()).tokens_per_s,
        trials=recall(llm, suite.lengths, stage("Recall")),
        consistency=consistency(llm, replies),
        # The pure functions apply an adapter in XLA, which rounds otherwise than the engine's kernel.
        promises_consistency=llm.model.route.is_batch_invariant and llm.lora is None,
        predictions=predict(llm.model, suite.windows, stage("Predictions"), llm.lora),
        solved=solve(llm, suite.problems, stage("GSM8K")),
    )


def judge(before: SuiteResults, after: SuiteResults, limits: GateLimits) -> list[GateLine]:
    """Compares the two models on each measure. Each comparison is written so that NaN fails it."""
    drift = divergence(before.predictions, after.predictions)
    old = before.predictions.perplexity
    new = after.predictions.perplexity
    rise = 100 * (new / old - 1)
    speedup = after.tokens_per_s / (before.tokens_per_s or np.nan)
    found_before, found_after = (sum(trial.found for trial in evaluation.trials) for evaluation in (before, after))
    rise_remark = f"{rise:+.1f}%, limit +{limits.perplexity:g}%"
    min_speedup = 1 - limits.slowdown / 100
    recalled = f"{found_before} of {len(before.trials)}", f"{found_after} of {len(after.trials)}"
    rates = f"{before.tokens_per_s:.1f}", f"{after.tokens_per_s:.1f}"
    return [
        GateLine("Weights", format_bytes(before.weight_bytes), format_bytes(after.weight_bytes)),
        GateLine("KL divergence", "", f"{drift.kl:.4f}", _verdict(drift.kl <= limits.kl), f"limit {limits.kl:g}"),
        GateLine("Top-1 agreement", "", f"{drift.top1_agreement:.1%}", "", f"over {drift.positions} positions"),
        GateLine("Perplexity", f"{old:.3f}", f"{new:.3f}", _verdict(rise <= limits.perplexity), rise_remark),
        judge_gsm8k(before.solved, after.solved, limits.gsm8k),
        GateLine("Facts recalled", *recalled, _verdict(found_after >= found_before) if found_before else "unsure"),
        _judge_consistency("Same without drafting", "without_drafting", before, after),
        _judge_consistency("Same without caching", "without_caching", before, after),
        _judge_consistency("Same when repeated", "when_repeated", before, after),
        GateLine("Tokens/s", *rates, _verdict(speedup >= min_speedup), f"{speedup:.2f}x, limit {min_speedup:.2f}x"),
    ]


def judge_gsm8k(before: Sequence[bool], after: Sequence[bool], tolerance: float) -> GateLine:
    if not before:
        return GateLine("GSM8K", "", "", "not run", "give --gsm8k FILE")
    paired = PairedRuns.of(before, after)
    low, high = paired.interval
    dropped = paired.change < -tolerance and high < 0  # past the tolerance, and not by chance
    verdict: Verdict = "FAIL" if dropped else "ok" if low >= -tolerance else "unsure"
    remark = f"{paired.change:+.1f} points ({paired.gained} gained, {paired.lost} lost; 95%: {low:+.1f} to {high:+.1f})"
    if verdict == "unsure":
        remark += f"; {paired.problems} problems are too few to tell whether it lost more than {tolerance:g}"
    return GateLine("GSM8K", f"{np.mean(before):.1%}", f"{np.mean(after):.1%}", verdict, remark)


def _judge_consistency(measure: str, name: str, before: SuiteResults, after: SuiteResults) -> GateLine:
    old, new = (
        f"{getattr(evaluation.consistency, name).same} of {evaluation.consistency.prompts}"
        for evaluation in (before, after)
    )
    same, gap = getattr(after.consistency, name)
    if same == after.consistency.prompts:
        return GateLine(measure, old, new, "ok")
    if after.promises_consistency:
        return GateLine(measure, old, new, "FAIL")
    remark = f"they part at logits up to {gap:.3f} apart; on this route, rounding explains {NEAR_TIE:g}"
    return GateLine(measure, old, new, _verdict(gap <= NEAR_TIE), remark)


def _verdict(passed: bool) -> Verdict:
    return "ok" if passed else "FAIL"
