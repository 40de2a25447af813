"""Gives each line of FILE its perplexity, and the likeliest of the labels. It prints JSON Lines."""

import itertools
import json
from collections.abc import Sequence
from typing import TextIO

import click
import numpy as np

import jaxinfer

BATCH = 32


def label_scores(llm: jaxinfer.LLM, prompt: str, labels: Sequence[str]) -> np.ndarray:
    """The labels share the prompt, through the prefix cache."""
    scores = llm.score([f" {label}" for label in labels], after=prompt)
    return np.array([sum(logprobs) for logprobs in scores])


@click.command(help=__doc__)
@click.argument("file", type=click.File(encoding="utf-8-sig"))
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--template", default="Review: {}\nSentiment:", help="A label follows it, and {} is the text.")
@click.option("--label", "labels", multiple=True, default=["positive", "negative"])
def main(file: TextIO, model: str, template: str, labels: Sequence[str]) -> None:
    llm = jaxinfer.LLM(model, quant="int8", draft="none")
    leaning = label_scores(llm, template.format("N/A"), labels)  # what it would say of any text
    lines = filter(None, map(str.strip, file))
    while texts := list(itertools.islice(lines, BATCH)):
        for text, logprobs in zip(texts, llm.score(texts), strict=True):
            perplexity = np.exp(-np.mean(logprobs)) if logprobs else None
            label = labels[int(np.argmax(label_scores(llm, template.format(text), labels) - leaning))]
            click.echo(json.dumps({"text": text, "perplexity": perplexity, "label": label}))


if __name__ == "__main__":
    main()
