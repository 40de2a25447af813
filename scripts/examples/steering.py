"""Finds a steering vector from contrasting prompts, and plots its effect by layer and strength.

The vector is the difference between the mean hidden states of happy and of sad sentences (Rimsky et al., arXiv
2312.06681). The model, with no steering, then judges the mood and the fluency of each steered text.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure

import jaxinfer

SUBJECTS = ("My day", "The trip", "Our dinner", "This job", "The film", "Her news", "The party", "My week")
HAPPY = "was wonderful, and I felt so happy"
SAD = "was terrible, and I felt so miserable"
OPENINGS = ("When I got home, I", "I think that this town is", "Looking back on last year, I", "The new restaurant was")
JUDGE = "Text: {}\nThe mood of this text is"


class Effect(NamedTuple):
    """Each array is [layers, strengths], and is a mean over the openings."""

    mood: np.ndarray  # the log-odds of "positive" against "negative"
    loss: np.ndarray  # for each token, under the model with no steering


def find_vectors(llm: jaxinfer.LLM, layers: Sequence[int]) -> np.ndarray:
    """Returns [layers, hidden]."""
    params = jaxinfer.SamplingParams(max_tokens=1, hidden_states=layers)

    def mean_state(ending: str) -> np.ndarray:
        completions = llm.generate([f"{subject} {ending}" for subject in SUBJECTS], params)
        return np.mean([np.asarray(completion.hidden_states)[:, 0] for completion in completions], axis=0)

    return mean_state(HAPPY) - mean_state(SAD)


def measure(llm: jaxinfer.LLM, layers: Sequence[int], strengths: Sequence[float]) -> Effect:
    """All the settings run in one call, which compiles once and shares batches."""
    vectors = dict(zip(layers, find_vectors(llm, layers), strict=True))
    cases = list(itertools.product(layers, strengths, OPENINGS))
    openings = [opening for _, _, opening in cases]
    params = [
        jaxinfer.SamplingParams(
            max_tokens=24,
            repetition_penalty=1.2,
            interventions=jaxinfer.add_vector(vectors[layer], layer, strength, start=-1),
        )
        for layer, strength, _ in cases
    ]
    completions = llm.generate(openings, params)

    questions = [
        JUDGE.format(opening + completion.text) for opening, completion in zip(openings, completions, strict=True)
    ]
    positive, negative = (llm.score([word] * len(cases), after=questions) for word in (" positive", " negative"))
    mood = np.sum(positive, axis=1) - np.sum(negative, axis=1)
    scores = llm.score([completion.token_ids for completion in completions], after=openings)
    loss = np.array([-np.mean(logprobs) for logprobs in scores])
    return Effect(*(values.reshape(len(layers), len(strengths), -1).mean(axis=2) for values in (mood, loss)))


def plot(effect: Effect, layers: Sequence[int], strengths: Sequence[float], out: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    titles = "Mood (log-odds of positive)", "Loss with no steering (lower is more fluent)"
    for axes, values, title in zip(figure.subplots(1, 2), effect, titles, strict=True):
        for layer, line in zip(layers, values, strict=True):
            axes.plot(strengths, line, marker="o", label=f"layer {layer}")
        axes.set(title=title, xlabel="strength")
    figure.axes[0].legend()
    figure.savefig(out)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="steering.png")
def main(model: str, out: Path) -> None:
    llm = jaxinfer.LLM(model, throughput=True)
    depth = len(llm.model.config.blocks)
    layers = [depth * fifth // 5 for fifth in range(1, 5)]
    strengths = [-2, -1, -0.5, 0, 0.5, 1, 2]
    effect = measure(llm, layers, strengths)
    plot(effect, layers, strengths, out)
    click.echo(f"Mood at the strengths {strengths}")
    for layer, line in zip(layers, effect.mood, strict=True):
        click.echo(f"layer {layer}: " + " ".join(f"{value:5.2f}" for value in line))


if __name__ == "__main__":
    main()
