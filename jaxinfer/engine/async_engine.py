"""Runs the engine in a background thread for asyncio, and keeps other hosts' engines in step with it."""

import asyncio
import base64
import contextlib
import functools
import logging
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.errors import GenerationError, HostError, raise_as_host_error
from jaxinfer.loading.tower import TowerError
from jaxinfer.pictures import Picture
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.parsers.call_format import Function
from jaxinfer.text.parsers.reply_spec import ReplySpec

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 5.0  # the other hosts wait inside a collective, which must not time out
_PAUSED_POLL_S = 0.05
_TOKENS_PER_BUSY_ROW = 256  # the prefill that a request would rather repeat than share its steps with one more request
MAX_BACKLOG = 20_000  # tokens and their alternatives that a group's reader has yet to take; past that, it is paused


class RequestGroup:
    """Requests that are submitted and aborted together, such as the choices of one HTTP request."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.is_aborted = False
        self._queue: asyncio.Queue[tuple[int, RequestOutput] | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._error: Exception | None = None
        self._posted = self._taken = 0  # tokens; the engine's thread writes `_posted`, and the reader `_taken`
        self._is_paused = False

    def update_pause(self) -> bool:
        """Updates and returns whether the group is paused because its reader has fallen behind.

        A paused group resumes once its backlog is down to half of `MAX_BACKLOG`.
        """
        self._is_paused = self._posted - self._taken > MAX_BACKLOG // (2 if self._is_paused else 1)
        return self._is_paused

    @property
    def unfinished(self) -> int:
        return 0 if self.is_aborted else sum(not request.is_finished for request in self.requests)

    async def outputs(self, idle_s: float | None = None) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Yields each output with its request's index, until all requests finish. Raises the group's first error.

        If no output comes for `idle_s` seconds, it yields an empty output.
        """
        remaining = len(self.requests)
        while remaining:
            await asyncio.sleep(0)  # a queue that has items lets no other task run
            try:
                async with asyncio.timeout(idle_s):
                    item = self._error or await self._queue.get()
            except TimeoutError:
                item = 0, RequestOutput([])
            if isinstance(item, Exception):
                raise item
            self._taken += _backlog_size(item[1])
            remaining -= item[1].result is not None
            yield item

    def abort(self, error: Exception | None = None) -> None:
        """Has the engine drop the requests before its next step. If `error` is given, `outputs` raises it next."""
        if error and not self.is_aborted:
            self._error = error
            self._post(error)
        self.is_aborted = True

    def on_output(self, index: int, output: RequestOutput) -> None:
        self._posted += _backlog_size(output)
        self._post(output.result if isinstance(output.result, GenerationError) else (index, output))

    def _post(self, item: tuple[int, RequestOutput] | Exception) -> None:
        if not self.is_aborted:
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


def _backlog_size(output: RequestOutput) -> int:
    return sum(1 + len(token.top_logprobs) for token in output.tokens)


class AsyncEngine:
    """Steps an `Engine` in its own thread, and streams the outputs to an event loop.

    If the `Engine` spans hosts, nothing else may use it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._changed = threading.Condition()
        self._arrived: list[RequestGroup] = []
        self._active: list[RequestGroup] = []
        self._stopping = False
        self.failure: Exception | None = None  # the error that ended the engine's thread
        self._thread = threading.Thread(target=self._run, name="jaxinfer-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def unfinished(self) -> int:
        """The number of requests that are running or waiting."""
        with self._changed:
            return sum(group.unfinished for group in self._arrived + self._active)

    def cached_prefix(self, request: Request) -> int:
        return self._engine.scheduler.cache.cached_prefix(request)

    def submit(self, requests: Sequence[Request]) -> RequestGroup:
        with self._changed:
            self._arrived.append(group := RequestGroup(requests))
            if self.failure:
                group.abort(GenerationError("the engine has stopped"))
            self._changed.notify()
        return group

    def fail(self, error: Exception, requests: Sequence[Request] = ()) -> None:
        """Aborts the groups that `requests` belong to, or every group if `requests` is empty."""
        with self._changed:
            for group in self._arrived + self._active:
                if not requests or {*requests} & {*group.requests}:
                    group.abort(error)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()
        if self.failure:
            raise self.failure

    def _run(self) -> None:
        try:
            with raise_as_host_error(self._engine.placement.spans_hosts):
                while self._update_requests():
                    self._step()
        except Exception as error:
            self.failure = error
            self.fail(GenerationError(f"the engine has stopped: {error!s:.300}"))

    def _step(self) -> None:
        try:
            self._engine.step()
        except HostError:
            raise
        except Exception as error:  # the same batch would fail again
            logger.exception("A run of the engine failed")
            self.fail(GenerationError(f"the engine failed: {error!s:.300}"), self._engine.interrupted)

    def _update_requests(self) -> bool:
        """Waits for work, and passes aborts and new requests to the engine. Returns False when it is time to stop."""
        engine = self._engine
        with self._changed:
            dropped = [group for group in self._active if not group.unfinished]
            self._active = [group for group in self._active if group not in dropped]
            if not (dropped or engine.scheduler.running or engine.scheduler.waiting):
                timeout_s = _PAUSED_POLL_S if self._active else _HEARTBEAT_S
                self._changed.wait_for(lambda: self._arrived or self._stopping, timeout_s)
            arrived = self._arrived
            self._active = self._active + arrived
            self._arrived = []
            # Finished requests may still have pages to publish to the prefix cache.
            goes_on = not self._stopping or bool(engine.scheduler.running and not self._active)

        aborted = {request for group in dropped for request in group.requests}
        paused = {request for group in self._active if group.update_pause() for request in group.requests}
        if engine.placement.spans_hosts:
            scheduled = engine.scheduler.requests  # which has one order on every host
            aborts = [index for index, request in enumerate(scheduled) if request in aborted]
            pauses = [index for index, request in enumerate(scheduled) if request in paused]
            added = [_to_json(request) for group in arrived for request in group.requests]
            engine.placement.broadcast({"abort": aborts, "pause": pauses, "add": added, "goes_on": goes_on})
        for request in engine.scheduler.requests:
            if request in aborted:
                engine.abort(request)
        engine.set_paused(paused)
        for group in arrived:
            for index, request in enumerate(group.requests):
                engine.add_request(request, functools.partial(group.on_output, index))
        return goes_on


class AsyncReplicas:
    """An `AsyncEngine` for each replica of a model."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._replicas = list(map(AsyncEngine, engines))

    @property
    def is_alive(self) -> bool:
        return all(replica.is_alive for replica in self._replicas)

    @property
    def unfinished(self) -> int:
        return sum(replica.unfinished for replica in self._replicas)

    def submit(self, requests: Sequence[Request]) -> RequestGroup:
        """Gives the requests to the replica that has most of their prompt, unless that replica is much busier."""

        def advantage(replica: AsyncEngine) -> int:
            return replica.cached_prefix(requests[0]) - _TOKENS_PER_BUSY_ROW * replica.unfinished

        chosen = max(self._replicas, key=advantage) if len(self._replicas) > 1 else self._replicas[0]
        return chosen.submit(requests)

    def fail(self, error: Exception) -> None:
        for replica in self._replicas:
            replica.fail(error)

    def stop(self) -> None:
        with contextlib.ExitStack() as stack:  # a replica that has failed raises, and the others must still stop
            for replica in self._replicas:
                stack.callback(replica.stop)


def follow(engine: Engine) -> None:
    """On any host but the first: repeats the calls of the first host's `AsyncEngine`, until that engine stops."""
    with raise_as_host_error(True):
        while True:
            message: Any = engine.placement.broadcast(None)
            scheduled = engine.scheduler.requests
            for index in message["abort"]:
                engine.abort(scheduled[index])
            engine.set_paused({scheduled[index] for index in message["pause"]})
            for fields in message["add"]:
                engine.add_request(_from_json(engine, **fields), lambda _: None)
            if not message["goes_on"]:
                return
            engine.step()


def _to_json(request: Request) -> dict[str, Any]:
    params = asdict(request.params)
    bias = params.pop("logit_bias")  # JSON would turn its keys into text
    reply = request.reply and asdict(request.reply)
    return {
        "prompt": request.tokens,
        "params": params,
        "bias": bias and [*bias.items()],
        "reply": reply,
        "in_group": request.in_group,
        "shared_lengths": request.shared_lengths,
        "pictures": [_as_data_url(span.encoding.picture) for span in request.pictures],
    }


def _as_data_url(picture: Picture | None) -> str:
    assert picture is not None and isinstance(picture.content, bytes), "the server's pictures are files"
    return f"data:;base64,{base64.b64encode(picture.content).decode()}"


def _from_json(
    engine: Engine,
    prompt: list[int],
    params: dict[str, Any],
    bias: Any,
    reply: Any,
    in_group: bool,
    shared_lengths: list[int],
    pictures: list[str],
) -> Request:
    sampling = SamplingParams(**params, logit_bias=bias and dict(bias))
    spec = reply and ReplySpec(**reply | {"functions": [Function(*function) for function in reply["functions"]]})
    [request] = engine.inputs.requests(prompt, [sampling], spec)
    request.in_group = in_group
    request.shared_lengths = shared_lengths
    if pictures and engine.inputs.pictures:
        try:
            request.pictures = engine.inputs.pictures.spans(prompt, list(map(Picture.open, pictures)), request.scope)
        except TowerError as error:  # the hosts' requests then differ, which fails only this request
            logger.error("%s", error)
    return request
