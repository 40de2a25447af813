"""Runs the servers of llama.cpp and ik_llama.cpp, which read the same files and speak the same protocol."""

import functools
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from jaxinfer.bench.speed import Speed
from scripts.racing.runners import CONTEXT, Entrant, peer_process

# A flag's value, a list of values for a repeated flag, or None for a flag that takes no value.
Options = Mapping[str, object]

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def llama_cpp_settings(draft_gguf: Path | None, flash_attn: Sequence[str]) -> dict[str, Options]:
    """Of each kind of speculation, the fastest options that were tried."""
    kinds: dict[str, Options] = {"plain": {}}
    if draft_gguf:
        kinds["draft model"] = {
            "--spec-type": "draft-simple",
            "--spec-draft-model": draft_gguf.resolve(),
            "--spec-draft-n-max": 7,
            "--spec-draft-p-min": 0.6,
        }
    kinds["n-gram"] = {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 3, "--spec-ngram-simple-size-m": 7}
    return {
        f"{kind}, flash attention {use}": {**options, "--flash-attn": use}
        for kind, options in kinds.items()
        for use in flash_attn
    }


def ik_llama_cpp_settings(draft_gguf: Path | None) -> dict[str, Options]:
    """As `llama_cpp_settings`. This engine can try n-grams first, and ask the draft model only where they fail."""
    n_gram = "ngram-simple:n_max=8,ngram_size_n=4,ngram_size_m=8"
    kinds: dict[str, Options] = {"plain": {}}
    if draft_gguf:
        stages = [n_gram, "draft:n_max=4,p_min=0.0"]
        kinds["n-gram and draft model"] = {"--model-draft": draft_gguf.resolve(), "--spec-type": stages}
    else:
        kinds["n-gram"] = {"--spec-type": n_gram}
    return {kind: {**options, "--run-time-repack": None} for kind, options in kinds.items()}


def entrants(engine: str, binary: Path, gguf: Path, threads: int, settings: Mapping[str, Options]) -> list[Entrant]:
    return [
        Entrant(engine, name, functools.partial(llama_server, binary, gguf, threads, options), "--spec-type" in options)
        for name, options in settings.items()
    ]


@dataclass(frozen=True)
class LlamaServer:
    url: str
    users: int

    def one(self, prompt: list[int], max_tokens: int, *, ignore_eos: bool = False) -> Speed:
        asked = {"prompt": prompt, "n_predict": max_tokens, "ignore_eos": ignore_eos}
        timings = self._post("/completion", asked)["timings"]
        tokens = timings["predicted_n"] - 1  # its clock starts at the first token, as ours does
        return Speed(1, tokens, timings["predicted_ms"] / 1e3, ttft_s=timings["prompt_ms"] / 1e3)

    def many(self, prompts: Sequence[list[int]], max_tokens: int) -> int:
        def count_tokens(prompt: list[int]) -> int:
            try:
                return self.one(prompt, max_tokens).tokens + 1
            except urllib.error.HTTPError as error:
                # One such failure should not end a race of twenty minutes. The count is in the peer's favour.
                click.echo(f"Counting {max_tokens} tokens for a request that failed: {error.read()!r:.300}", err=True)
                return max_tokens

        with ThreadPoolExecutor(self.users) as users:
            return sum(users.map(count_tokens, prompts))

    def first_token(self, messages: Sequence[Mapping[str, Any]]) -> int:
        """Asks for a reply of one token, and returns the number of tokens in the prompt."""
        reply = self._post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
        return int(reply["usage"]["prompt_tokens"])

    def _post(self, path: str, fields: Mapping[str, Any]) -> Any:
        body = json.dumps({**fields, "temperature": 0, "cache_prompt": False})
        request = urllib.request.Request(f"{self.url}{path}", body.encode(), {"Content-Type": "application/json"})
        with DIRECT.open(request, timeout=3600) as response:
            return json.load(response)


@contextmanager
def llama_server(binary: Path, gguf: Path, threads: int, settings: Options, users: int = 1) -> Iterator[LlamaServer]:
    options = {"--threads": threads, "--ctx-size": users * CONTEXT, "--parallel": users, "--cache-ram": 0, **settings}
    with running_llama_server(binary, gguf, options) as url:
        yield LlamaServer(url, users)


@contextmanager
def running_llama_server(binary: Path, gguf: Path, settings: Options) -> Iterator[str]:
    """Yields the server's address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = {"--model": gguf.resolve(), "--host": "127.0.0.1", "--port": port, **settings}
    command = [str(binary.resolve()), *as_arguments(options)]
    with peer_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        for _ in range(300):
            try:
                DIRECT.open(f"{url}/health", timeout=5).close()
                break
            except OSError:
                if server.poll() is not None:
                    raise click.ClickException(f"this failed: {' '.join(command)}") from None
                time.sleep(1)
        yield url


def as_arguments(options: Options) -> Iterator[str]:
    for flag, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            yield flag
            if value is not None:
                yield str(value)
