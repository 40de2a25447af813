"""Sends a server many mixed requests, with disconnects and injected faults, and checks that it stays right and whole.

It serves a tiny model on loopback, in this process, with adapters and too small a cache. It needs the `serve` extra.
"""

import contextlib
import gc
import http.client
import json
import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import jax
import numpy as np
import psutil

import jaxinfer
from jaxinfer import LLM
from jaxinfer.engine.model_runner import ModelRunner
from jaxinfer.server.access import Access
from jaxinfer.server.app import Service, create_app
from jaxinfer.server.limits import ServerLimits
from jaxinfer.server.process import Server, bind, listen

TINY = Path(__file__).resolve().parents[1] / "checkpoints" / "tiny-v1"
CLIENTS = 10
BATCH = 4
CACHE_TOKENS = 192
PARTS = 10
HANG_S = 120
FAULT = "an injected fault"

# Each protocol's name for the length of a reply.
_PROTOCOLS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/messages": "max_tokens",
}
_GRAMMARS = [{"regex": "[a-f]{3,12}"}, {"choice": ["yes", "no", "perhaps"]}, {"json": {"type": "boolean"}}]
_MISTAKES: list[dict[str, Any]] = [
    {"top_p": 2},
    {"model": "none"},
    {"logit_bias": {"999": 1}},
    {"structured_outputs": {"regex": "("}},
]
_VARYING = {"id", "item_id", "created", "created_at", "completed_at", "usage"}

Json = dict[str, Any]


class Case(NamedTuple):
    path: str
    body: Json


class Result(NamedTuple):
    outcomes: Counter[str]
    preemptions: int
    memory: list[int]  # resident bytes, after each part


def make_case(number: int) -> Case:
    rng = random.Random(number)
    text = random.Random(number % 5).randbytes(40).hex()[: rng.randrange(80)] + f" {number}"
    path = rng.choice(list(_PROTOCOLS))
    prompt = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    body: Json = prompt.get(path, {"messages": [{"role": "user", "content": text}]})
    body |= {_PROTOCOLS[path]: rng.choice([1, 4, 8, 16, 48]), "model": rng.choice(["m", "m", "a", "b"])}
    body |= {"seed": number, "temperature": rng.choice([0, 0.7, 1]), "stream": rng.random() < 0.5}
    if rng.random() < 0.2:
        body["structured_outputs"] = rng.choice(_GRAMMARS)
    if path.endswith("completions"):
        body |= {"n": rng.choice([1, 1, 2]), "logprobs": 2 if path == "/v1/completions" else True}
    return Case(path, body)


def content_of(text: str, *, is_stream: bool) -> object:
    """What a response says, without its ids and times, and however a stream was cut into events."""
    if not is_stream:
        return json.loads(text, object_hook=lambda fields: {key: fields[key] for key in fields.keys() - _VARYING})
    said: dict[object, list[Any]] = {}
    for event in (json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")):
        for part in event.get("choices") or [event]:
            delta = part.get("delta") or part.get("text") or ""
            scores = part.get("logprobs") or {}
            written = delta if isinstance(delta, str) else delta.get("content") or delta.get("text") or ""
            said.setdefault((part.get("type"), part.get("index")), []).extend(written)
            said.setdefault(("scores", part.get("index")), []).extend(
                scores.get("token_logprobs") or scores.get("content") or ()
            )
    return {key: items for key, items in said.items() if items}


class Client:
    def __init__(self, address: str) -> None:
        self._address = address

    @contextlib.contextmanager
    def sent(self, case: Case) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=HANG_S)) as connection:
            connection.request("POST", case.path, json.dumps(case.body), {"Content-Type": "application/json"})
            yield connection

    def ask(self, case: Case) -> tuple[int, str]:
        with self.sent(case) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextlib.contextmanager
def serving(llm: LLM) -> Iterator[Client]:
    service = Service({"m": llm}, ServerLimits(10**6, 256, BATCH, llm.context_length, 10**5), {})
    bound = bind("127.0.0.1", 0)
    with mock.patch("signal.signal"):  # Ctrl-C is to end the soak, and not to drain its server
        server = Server(create_app(service, Access()), service, drain_s=1)
    address = listen(bound).split("/")[2]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, [bound])
        try:
            yield Client(address)
        finally:
            server.should_exit = True
            running.result()


@contextlib.contextmanager
def injecting_faults(rate: float) -> Iterator[None]:
    """Some runs fail after they have taken over the cache, and some snapshots cannot be written."""
    rng = random.Random(0)

    def faulty(function: Callable[..., Any], error: type[Exception]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            if rng.random() < rate:
                raise error(FAULT)
            return result

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(ModelRunner, "_run", faulty(ModelRunner._run, RuntimeError)))
        stack.enter_context(mock.patch.object(Path, "replace", faulty(Path.replace, OSError)))
        yield


def random_loras(model: jaxinfer.Model) -> dict[str, jaxinfer.Lora]:
    rng = np.random.default_rng(0)
    blank = jaxinfer.new_lora(model, jax.random.key(0), rank=2)
    return {name: jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(x.dtype), blank) for name in "ab"}


def soak(requests: int, cases: int, fault_rate: float, report: Callable[[str], None], batch: int = BATCH) -> Result:
    """Raises `AssertionError` at the first wrong reply or lost page, and `TimeoutError` if a request hangs."""
    model = jaxinfer.load(TINY)
    made_cases = list(map(make_case, range(cases)))
    with tempfile.TemporaryDirectory() as folder:
        disk: Any = {"cache_dir": folder, "cache_dir_gb": 0.001}
        llm = LLM(model, loras=random_loras(model), max_batch=batch, cache_tokens=CACHE_TOKENS, **disk)
        scheduler = llm.engine.scheduler
        with serving(llm) as client:
            alone = []
            for case in made_cases:
                llm.release_cache()
                status, text = client.ask(case)
                assert status == 200, text
                alone.append(content_of(text, is_stream=case.body["stream"]))

            def one_request(number: int) -> str:
                rng = random.Random(-number)
                which = rng.randrange(cases)
                kind = rng.random()
                path, body = made_cases[which]
                if kind < 0.08:
                    with client.sent(Case(path, body | {_PROTOCOLS[path]: 60})) as connection:
                        if body["stream"] and number % 2:
                            connection.getresponse().read(1)
                    return "disconnected"
                if kind < 0.12:
                    status, text = client.ask(Case(path, body | rng.choice(_MISTAKES)))
                    assert status in (400, 404), text
                    return "refused"
                status, text = client.ask(Case(path, body | {"speed_tier": rng.choice(["ultrafast", "standard"])}))
                if FAULT in text:
                    return "failed by a fault"
                assert (status, content_of(text, is_stream=body["stream"])) == (200, alone[which]), (path, body, text)
                return "equal to its reply alone"

            outcomes = Counter[str]()
            memory = []
            with injecting_faults(fault_rate), ThreadPoolExecutor(CLIENTS) as clients:
                for numbers in np.array_split(np.arange(requests), PARTS):
                    outcomes.update(clients.map(one_request, numbers.tolist()))
                    deadline = time.monotonic() + HANG_S
                    while scheduler.requests or scheduler.cache.pages.available < scheduler.cache.pages.total:
                        assert time.monotonic() < deadline, "a request or a page was never let go"
                        time.sleep(0.05)
                    gc.collect()
                    memory.append(psutil.Process().memory_info().rss)
                    report(
                        f"{outcomes.total()} requests, {memory[-1] / 1e6:.0f} MB, {threading.active_count()} threads"
                    )
        assert scheduler.cache.offloader
        scheduler.cache.offloader.folder.flush()
    return Result(outcomes, scheduler.preemptions, memory)


@click.command(help=__doc__)
@click.option("--requests", default=100_000)
@click.option("--cases", default=300, help="The distinct requests, each of which is first answered alone.")
@click.option("--fault-rate", default=0.0005, help="Of runs on the device, and of writes to the disk.")
def main(requests: int, cases: int, fault_rate: float) -> None:
    logging.getLogger("jaxinfer").setLevel(logging.CRITICAL)  # or each fault would print its traceback
    outcomes, preemptions, memory = soak(requests, cases, fault_rate, click.echo)
    click.echo(f"{dict(outcomes)}, with {preemptions} preemptions")
    if memory[-1] > 1.02 * memory[PARTS // 5]:
        raise click.ClickException("memory grew by more than 2% after the first third")


if __name__ == "__main__":
    main()
