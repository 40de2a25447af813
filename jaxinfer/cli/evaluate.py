"""`jaxinfer eval`."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.comparison import baseline_options, baseline_settings, measure_each, text_options
from jaxinfer.cli.options import INPUT_FILE, SectionedCommand, field_option, model_options, single_option
from jaxinfer.cli.startup import check_prompts, describe, load_llm, note, stages
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts

if TYPE_CHECKING:
    from jaxinfer.evals.gate import GateLine
    from jaxinfer.evals.gsm8k import Problem

_NOT_NEGATIVE = click.FloatRange(min=0)


def _parse_lengths(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
    return None if value is None else [click.IntRange(min=1)(n, option, context) for n in value.split(",")]


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
problems_option = click.option("--problems", type=click.IntRange(min=1), help="Use only the first N problems.")
lengths_option = click.option(
    "--lengths", metavar="N,N,N", callback=_parse_lengths, help="Document lengths in tokens. By default, up to 4096."
)
prompts_option = click.option(
    "--prompts",
    "prompts_files",
    type=INPUT_FILE,
    multiple=True,
    help="Prompts for speed and consistency. By default, five built in.",
)


@click.group("eval")
def evaluate() -> None:
    """Measure a model's answers, alone or against a baseline."""


@evaluate.command(cls=SectionedCommand)
@field_option("text")
@model_options
@baseline_options
@text_options
@json_option
def quality(model: dict[str, Any], baseline: dict[str, Any], text: dict[str, Any], as_json: bool) -> None:
    """KL divergence, top-1 agreement and perplexity, against a baseline."""
    from jaxinfer.evals.quality import divergence, predict

    model |= {"draft": "none", "draft_lookup": True}
    pair = baseline_settings(model, baseline), model
    names, predictions = measure_each(
        pair, text, lambda llm, ids, stage: predict(llm.model, ids, stage("Predictions"), llm.lora)
    )
    drift = divergence(*predictions)
    old, new = (prediction.perplexity for prediction in predictions)
    report = {"baseline": names[0], "model": names[1], **drift._asdict(), "baseline_perplexity": old, "perplexity": new}
    error = "" if math.isnan(drift.kl_error) else f" +- {drift.kl_error:.5f}"
    summary = f"KL divergence {drift.kl:.5f}{error}, top-1 agreement {drift.top1_agreement:.1%}, "
    _print(report, summary + f"perplexity {new:.3f} against {old:.3f}, over {drift.positions} positions", as_json)


@evaluate.command(cls=SectionedCommand)
@field_option("file")
@click.argument("file", type=INPUT_FILE)
@problems_option
@model_options
@json_option
def gsm8k(file: DataFile, problems: int | None, model: dict[str, Any], as_json: bool) -> None:
    """Solve the word problems of FILE, which is in GSM8K's format."""
    from jaxinfer.evals.gsm8k import solve

    chosen_problems = _problems(file, problems)
    llm = load_llm(model)
    with stages() as stage:
        solved = solve(llm, chosen_problems, stage("GSM8K"))
    accuracy = sum(solved) / len(solved)
    report = {"model": describe(llm, model), "problems": len(solved), "accuracy": accuracy, "right": solved}
    _print(report, f"GSM8K: {sum(solved)} of {len(solved)} right, {accuracy:.1%}", as_json)


@evaluate.command(cls=SectionedCommand)
@lengths_option
@model_options
@json_option
def recall(lengths: list[int] | None, model: dict[str, Any], as_json: bool) -> None:
    """Find a fact hidden at three depths, in documents of three lengths."""
    from jaxinfer.evals.recall import default_lengths, recall

    llm = load_llm(model)
    with stages() as stage:
        trials = recall(llm, lengths or default_lengths(llm.context_length), stage("Recall"))
    lines = [
        f"{trial.length:6} tokens, {trial.depth:.0%} in: {'found' if trial.found else 'MISSED'}" for trial in trials
    ]
    _print({"model": describe(llm, model), "trials": [trial._asdict() for trial in trials]}, "\n".join(lines), as_json)


@evaluate.command(cls=SectionedCommand)
@field_option("prompts_files")
@prompts_option
@model_options
@json_option
def consistency(prompts_files: list[DataFile], model: dict[str, Any], as_json: bool) -> None:
    """Compare replies with those made without drafting, without the cache, and from the prefix cache."""
    from jaxinfer.evals.consistency import consistency, reply_to

    prompts = _prompts(prompts_files)
    llm = load_llm(model)
    check_prompts(llm, prompts, raw=not llm.tokenizer.can_chat)
    with stages() as stage:
        counts = consistency(llm, reply_to(llm, prompts, stage("Replies"))).counts()
    summary = "Of {} replies, {} are the same without drafting, {} without caching, and {} when repeated"
    _print({"model": describe(llm, model), **counts}, summary.format(*counts.values()), as_json)


@evaluate.command(cls=SectionedCommand)
@field_option("text", "prompts_files")
@model_options
@baseline_options
@text_options
@single_option("--gsm8k", "gsm8k_file", type=INPUT_FILE, help="Word problems in GSM8K's format.")
@problems_option
@lengths_option
@prompts_option
@click.option("--max-kl", type=_NOT_NEGATIVE, default=0.05, help="Fail above this KL divergence, in nats.")
@click.option(
    "--max-perplexity-rise", type=_NOT_NEGATIVE, default=10.0, help="Fail if perplexity rises more, in percent."
)
@click.option("--max-gsm8k-drop", type=_NOT_NEGATIVE, default=0.3, help="Fail if GSM8K drops more, in points.")
@click.option("--max-slowdown", type=_NOT_NEGATIVE, default=20.0, help="Fail if decoding slows more, in percent.")
@json_option
def gate(
    model: dict[str, Any],
    baseline: dict[str, Any],
    text: dict[str, Any],
    gsm8k_file: Path | None,
    problems: int | None,
    lengths: list[int] | None,
    prompts_files: list[DataFile],
    max_kl: float,
    max_perplexity_rise: float,
    max_gsm8k_drop: float,
    max_slowdown: float,
    as_json: bool,
) -> None:
    """Run every evaluation on a baseline and on the model, and exit with 1 on a regression."""
    from jaxinfer.cli.advice import next_steps
    from jaxinfer.evals.gate import GateLimits, GateSuite, judge, run_suite
    from jaxinfer.evals.recall import default_lengths

    chosen_problems = _problems(gsm8k_file, problems)
    prompts = _prompts(prompts_files)
    settings = baseline_settings(model, baseline)
    lengths = lengths or []

    def measure(llm: Any, windows: Any, stage: Any) -> Any:
        check_prompts(llm, prompts, raw=not llm.tokenizer.can_chat)
        lengths[:] = lengths or default_lengths(llm.context_length)  # the baseline runs first, and sets them for both
        return run_suite(llm, GateSuite(windows, chosen_problems, lengths, prompts), stage)

    names, (before, after) = measure_each((settings, model), text, measure)
    lines = judge(before, after, GateLimits(max_kl, max_perplexity_rise, max_gsm8k_drop, max_slowdown))
    failed = [line.measure for line in lines if line.verdict == "FAIL"]
    advice = list(next_steps(failed, model, settings["model"]))
    report = {"before": names[0], "after": names[1], "passed": not failed, "lines": [line._asdict() for line in lines]}
    report |= {"gsm8k_right": {"before": before.solved, "after": after.solved}, "next_steps": advice}
    summary = f"Before: {names[0]}\nAfter:  {names[1]}\n\n{_table(lines)}\n\n{_conclusion(lines, failed)}"
    _print(report, "\n".join([summary, *advice]), as_json)
    sys.exit(bool(failed))


def _problems(file: Path | DataFile | None, count: int | None) -> list["Problem"]:
    from jaxinfer.evals.gsm8k import read_problems

    if file is None and count:
        raise click.UsageError("--problems needs --gsm8k FILE")
    problems = read_problems(file)[:count] if file else []
    if count and len(problems) < count:
        note(f"{file} has only {len(problems)} problems")
    return problems


def _prompts(files: list[DataFile]) -> list[DataRow]:
    """Reads the files' prompts. With no files, takes the last built-in prompt of each category."""
    return (
        read_prompts(*files)
        if files
        else list({prompt.category: prompt for prompt in read_prompts(BUILT_IN_PROMPTS)}.values())
    )


def _table(lines: Sequence["GateLine"]) -> str:
    rows = [("", "before", "after", "", ""), *lines]
    return "\n".join("{:<22}{:>9}{:>10}  {:<8}{}".format(*row).rstrip() for row in rows)


def _conclusion(lines: Sequence["GateLine"], failed: Sequence[str]) -> str:
    undecided = ", ".join(line.measure for line in lines if line.verdict in ("unsure", "not run"))
    if failed:
        return f"FAILED: {', '.join(failed)}"
    return f"Passed, with no verdict on: {undecided}" if undecided else "Passed"


def _print(report: Mapping[str, Any], summary: str, as_json: bool) -> None:
    finite_report = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in report.items()}
    click.echo(json.dumps(finite_report) if as_json else summary)
