"""Starts the engines that race: as servers, or as functions from a prompt's ids to the speed of a greedy reply."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from jaxinfer.bench.speed import Speed
from jaxinfer.bench.traffic import HttpClient

CONTEXT = 2048
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def llama_cpp_settings(draft_gguf: Path | None, flash_attn: Sequence[str]) -> dict[str, dict[str, object]]:
    """Of each kind of speculation, the fastest options that were tried."""
    with_model: dict[str, object] = {
        "--spec-type": "draft-simple",
        "--spec-draft-model": draft_gguf,
        "--spec-draft-n-max": 7,
        "--spec-draft-p-min": 0.6,
    }
    kinds: dict[str, dict[str, object]] = {
        "plain": {},
        **({"draft model": with_model} if draft_gguf else {}),
        "n-gram": {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 3, "--spec-ngram-simple-size-m": 7},
    }
    return {
        f"{kind}, flash attention {use}": options | {"--flash-attn": use}
        for kind, options in kinds.items()
        for use in flash_attn
    }


@contextmanager
def llama_server(
    binary: Path, gguf: Path, threads: int, max_tokens: int, settings: dict[str, object], *, ignore_eos: bool = False
) -> Iterator[Callable[[list[int]], Speed]]:
    def run(prompt: list[int]) -> Speed:
        asked = {"prompt": prompt, "n_predict": max_tokens, "ignore_eos": ignore_eos}
        body = json.dumps(asked | {"temperature": 0, "cache_prompt": False})
        request = urllib.request.Request(f"{url}/completion", body.encode(), {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=3600) as response:
            timings = json.load(response)["timings"]
        tokens = timings["predicted_n"] - 1  # its clock starts at the first token, as ours does
        return Speed(1, tokens, timings["predicted_ms"] / 1e3, ttft_s=timings["prompt_ms"] / 1e3)

    options = {"--threads": threads, "--ctx-size": CONTEXT, "--parallel": 1, "--cache-ram": 0, **settings}
    with running_llama_server(binary, gguf, options) as url:
        yield run


@contextmanager
def running_llama_server(binary: Path, gguf: Path, settings: Mapping[str, object]) -> Iterator[str]:
    """Yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = {"--model": gguf, "--host": "127.0.0.1", "--port": port, **settings}
    command = [str(binary.resolve()), *(str(word) for option in options.items() for word in option)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                try:
                    _DIRECT.open(f"{url}/health", timeout=5).close()
                    break
                except OSError:
                    if server.poll() is not None:
                        raise click.ClickException(f"this failed: {' '.join(command)}") from None
                    time.sleep(1)
            yield url
        finally:
            server.terminate()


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

    def __call__(self, prompt: list[int]) -> Speed:
        import torch

        assert self._model is not None
        clock = _Clock()
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": self._max_tokens, "do_sample": False, "assistant_model": self._assistant}
        self._model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
        (started, _), (first, _), *rest = clock.marks  # the prompt, then the tokens of the pass that took it in
        seconds = rest[-1][0] - first if rest else 0.0
        return Speed(1, sum(count for _, count in rest), seconds, ttft_s=first - started)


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
