"""Starts `jaxinfer serve` and transformers for a race."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from jaxinfer.bench.speed import Speed
from jaxinfer.bench.traffic import HttpClient


@contextmanager
def serving(*options: str) -> Iterator[HttpClient]:
    """Runs `jaxinfer serve` with those options."""
    command = [sys.executable, "-m", "jaxinfer", "serve", "--port", "0", *options]
    with tempfile.NamedTemporaryFile("w") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while "Serving at" not in (said := Path(log.name).read_text()):
                if server.poll() is not None:
                    raise click.ClickException(said)
                time.sleep(0.5)
            click.echo(said, err=True)
            yield HttpClient(said.partition("Serving at")[2].split()[0])
        finally:
            server.terminate()


class Transformers:
    """`generate`, with an assistant model if there is one."""

    def __init__(self, name: str, assistant: str | None, dtype: str, threads: int, max_tokens: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self._model, self._assistant = (
            AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype) if checkpoint else None
            for checkpoint in (name, assistant)
        )
        self._max_tokens = max_tokens

    def one(self, prompt: list[int], max_tokens: int) -> Speed:
        import torch

        assert self._model is not None
        clock = _Clock()
        ids = torch.tensor([prompt])
        max_tokens = min(max_tokens, self._max_tokens)
        options = {"max_new_tokens": max_tokens, "do_sample": False, "assistant_model": self._assistant}
        self._model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
        (started, _), (first, _), *rest = clock.marks  # the prompt, then the tokens of the pass that took it in
        seconds = rest[-1][0] - first if rest else 0.0
        return Speed(1, sum(count for _, count in rest), seconds, ttft_s=first - started)

    def many(self, prompts: Sequence[list[int]], max_tokens: int) -> int:
        """Answers one prompt after another, as `generate` takes no batch with an assistant model."""
        return sum(self.one(prompt, max_tokens).tokens + 1 for prompt in prompts)


class TransformersRollouts:
    """`generate`, sampling a batch with its log-probabilities."""

    def __init__(self, name: str, dtype: str, threads: int) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.set_num_threads(threads)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self._tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

    def __call__(self, prompts: list[list[int]], samples: int, max_tokens: int, seed: int) -> int:
        """Returns the tokens that it made, end tokens included."""
        import torch

        torch.manual_seed(seed)
        batch = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": samples}
        made = self._model.generate(
            **batch, **sampling, max_new_tokens=max_tokens, output_scores=True, return_dict_in_generate=True
        )
        new = made.sequences[:, batch["input_ids"].shape[1] :]
        for scores, tokens in zip(made.scores, new.T, strict=True):
            scores.log_softmax(dim=-1).gather(1, tokens[:, None])
        is_end = new == self._tokenizer.eos_token_id
        return int((is_end.cumsum(dim=1) - is_end.long() == 0).sum())


class _Clock:
    """A streamer that notes when tokens came, and how many."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def put(self, tokens: Any) -> None:
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass
