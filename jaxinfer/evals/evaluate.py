"""`evaluate`: the evaluations of `jaxinfer eval`, for a model in memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np

from jaxinfer.errors import ModelError, RequestError, check_count
from jaxinfer.evals.gsm8k import read_problems, solve
from jaxinfer.evals.quality import divergence, predict
from jaxinfer.evals.recall import recall
from jaxinfer.evals.texts import windows_of_file, written_windows
from jaxinfer.llm import LLM
from jaxinfer.loading.draft import first_difference
from jaxinfer.models.model import Model
from jaxinfer.progress import Stages, stage


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. A measure that was not asked for is None."""

    perplexity: float | None = None
    baseline_perplexity: float | None = None
    kl: float | None = None  # mean KL(baseline || model), in nats
    top1_agreement: float | None = None
    gsm8k: float | None = None  # the share of problems solved
    recall: float | None = None  # the share of facts found


def evaluate(
    model: Model | LLM,
    *,
    baseline: Model | LLM | None = None,
    text: str | PathLike[str] | None = None,
    windows: int = 8,
    gsm8k: str | PathLike[str] | None = None,
    problems: int | None = None,
    recall_lengths: Sequence[int] = (),
    progress: Stages | None = None,
) -> Evaluation:
    """Runs the evaluations that it is given inputs for.

    Args:
        baseline: a model with the same tokenizer, for the KL divergence and the agreement.
        text: a data file to score. Without it, a baseline writes the text.
        windows: how many windows of 512 tokens to score.
        gsm8k: a file of word problems in GSM8K's format.
        problems: how many of the file's problems to use, from its start.
        recall_lengths: the lengths, in tokens, of the documents in which the model must find a fact.
        progress: called with the name of a stage, the work done in it, and its total.
    """
    if text is None and baseline is None and gsm8k is None and not recall_lengths:
        raise RequestError("there is nothing to evaluate; give text, baseline, gsm8k or recall_lengths")
    check_count("windows", windows, 1)
    if problems is not None:
        check_count("problems", problems, 1)
    chosen_problems = [] if gsm8k is None else read_problems(gsm8k)[:problems]
    llm = _as_llm(model)
    baseline_llm = baseline and _as_llm(baseline)
    result = Evaluation()
    if baseline_llm and (difference := first_difference(llm.tokenizer, baseline_llm.tokenizer)):
        raise ModelError(f"the model cannot be compared with the baseline, as their tokenizers differ ({difference})")

    ids = None
    if text is not None:
        ids = windows_of_file(text, llm.tokenizer, llm.model.config.context_length, windows)
    elif baseline_llm:
        ids = written_windows(baseline_llm, windows, stage(progress, "Writing text"))
    if ids is not None:
        score = functools.partial(predict, windows=ids, progress=stage(progress, "Predictions"))
        candidate = score(llm.model, lora=llm.lora)
        result = replace(result, perplexity=candidate.perplexity)
        if baseline_llm:
            kl, _, agreement, _ = divergence(reference := score(baseline_llm.model, lora=baseline_llm.lora), candidate)
            result = replace(result, baseline_perplexity=reference.perplexity, kl=kl, top1_agreement=agreement)
    if recall_lengths:
        trials = recall(llm, recall_lengths, stage(progress, "Recall"))
        result = replace(result, recall=float(np.mean([trial.found for trial in trials])))
    if chosen_problems:
        result = replace(result, gsm8k=float(np.mean(solve(llm, chosen_problems, stage(progress, "GSM8K")))))
    return result


def _as_llm(model: Model | LLM) -> LLM:
    if not isinstance(model, Model | LLM):
        raise ModelError(f"evaluate takes a Model or an LLM, not {model!r:.80}")
    return model if isinstance(model, LLM) else LLM(model, task="generate", draft="lookup")
