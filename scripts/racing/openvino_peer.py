"""Runs OpenVINO GenAI in a Python of its own; see `openvino_worker`."""

import functools
import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from jaxinfer.bench.speed import Speed
from scripts.racing.runners import Entrant, peer_process

Settings = Mapping[str, Mapping[str, object]]  # by name, the fields that `openvino_worker` reads


def openvino_settings(draft_model: Path | None) -> Settings:
    """With a draft model, the fastest options that were tried. Without one, n-grams draft."""
    if draft_model is None:
        return {"plain": {}, "n-gram": {"generation": {"num_assistant_tokens": 5, "max_ngram_size": 3}}}
    with_model = {"draft_model": str(draft_model.resolve()), "generation": {"assistant_confidence_threshold": 0.4}}
    return {"plain": {}, "draft model": with_model}


def entrants(python: Path, model: Path, threads: int, settings: Settings) -> list[Entrant]:
    common = {"model": str(model.resolve()), "threads": threads}
    return [
        Entrant("OpenVINO GenAI", name, functools.partial(_started, python, {**common, **fields}), bool(fields))
        for name, fields in settings.items()
    ]


@dataclass(frozen=True)
class _OpenVino:
    worker: "subprocess.Popen[str]"

    def one(self, prompt: list[int], max_tokens: int) -> Speed:
        reply = self.ask({"prompts": [prompt], "max_tokens": max_tokens})
        return Speed(1, reply["tokens"] - 1, reply["total_s"] - reply["ttft_s"], ttft_s=reply["ttft_s"])

    def many(self, prompts: Sequence[list[int]], max_tokens: int) -> int:
        return int(self.ask({"prompts": prompts, "max_tokens": max_tokens})["tokens"])

    def ask(self, message: Mapping[str, object]) -> Any:
        assert self.worker.stdin and self.worker.stdout
        print(json.dumps(message), file=self.worker.stdin, flush=True)
        if not (line := self.worker.stdout.readline()):
            raise click.ClickException("OpenVINO GenAI stopped; its error is above")
        return json.loads(line)


@contextmanager
def _started(python: Path, fields: Mapping[str, object], users: int) -> Iterator[_OpenVino]:
    command = [str(python.absolute()), str(Path(__file__).with_name("openvino_worker.py"))]
    with peer_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        runner = _OpenVino(worker)
        runner.ask({**fields, "users": users})
        yield runner
