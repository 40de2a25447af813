"""What a race asks of each engine, and jaxinfer's side of it."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxinfer import LLM, SamplingParams
from jaxinfer.bench.speed import Speed

CONTEXT = 2048  # tokens for each user


class Runner(Protocol):
    """An engine at one setting. It decodes greedily, and reuses no prompt's cache."""

    def one(self, prompt: list[int], max_tokens: int) -> Speed:
        """Answers one prompt, with nothing else running."""

    def many(self, prompts: Sequence[list[int]], max_tokens: int) -> int:
        """Answers the prompts, as many at once as the runner has users. Returns the tokens that it made."""


class Entrant(NamedTuple):
    """A runner that has yet to start."""

    engine: str
    setting: str
    start: Callable[[int], AbstractContextManager[Runner]]  # takes the number of users
    drafts: bool = False

    @property
    def name(self) -> str:
        return f"{self.engine}, {self.setting}"


@dataclass
class Jaxinfer:
    """Keeps each reply's tokens and log-probabilities, so that the race can check that drafting changed none."""

    llm: LLM
    replies: list[tuple[list[int], list[float]]]

    def one(self, prompt: list[int], max_tokens: int) -> Speed:
        (completion,) = self.llm.generate([prompt], SamplingParams(max_tokens=max_tokens))
        self.replies.append((completion.token_ids, completion.logprobs))
        return Speed.of(completion)

    def many(self, prompts: Sequence[list[int]], max_tokens: int) -> int:
        completions = self.llm.generate(prompts, SamplingParams(max_tokens=max_tokens))
        return sum(len(completion.token_ids) for completion in completions)


@contextmanager
def peer_process(command: Sequence[str], **pipes: Any) -> Iterator["subprocess.Popen[str]"]:
    """Runs another project's program, with an empty environment and a home folder of its own."""
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(command, env={"HOME": home}, cwd=home, text=True, **pipes) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
