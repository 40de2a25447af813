"""Runs the engine in a background thread for an asyncio server, and keeps other hosts' engines in step with it."""

import asyncio
import functools
import logging
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.errors import GenerationError
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.parsers.call_format import Function
from jaxinfer.text.parsers.reply import ReplySpec

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 5.0  # the other hosts wait inside a collective, which must not time out


class RequestGroup:
    """Requests that are submitted and aborted together, such as the choices of one HTTP request."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.is_aborted = False
        self._queue: asyncio.Queue[tuple[int, RequestOutput] | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    @property
    def unfinished(self) -> int:
        return 0 if self.is_aborted else sum(not request.is_finished for request in self.requests)

    async def outputs(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Each output with its request's index, until all have finished. It raises the first error of any."""
        remaining = len(self.requests)
        while remaining:
            if isinstance(item := await self._queue.get(), Exception):
                raise item
            remaining -= item[1].result is not None
            yield item

    def abort(self, error: Exception | None = None) -> None:
        """The engine drops the requests before its next step. If there is an error, `outputs` raises it."""
        if error:
            self._post(error)
        self.is_aborted = True

    def on_output(self, index: int, output: RequestOutput) -> None:
        self._post(output.result if isinstance(output.result, GenerationError) else (index, output))

    def _post(self, item: tuple[int, RequestOutput] | Exception) -> None:
        if not self.is_aborted:
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


class AsyncEngine:
    """Steps an `Engine` in its own thread, and streams the outputs to an event loop. Nothing else may use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._changed = threading.Condition()
        self._arrived: list[RequestGroup] = []
        self._active: list[RequestGroup] = []
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="jaxinfer-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def unfinished(self) -> int:
        """The requests that are running or waiting."""
        with self._changed:
            return sum(group.unfinished for group in self._arrived + self._active)

    def submit(self, requests: Sequence[Request]) -> RequestGroup:
        with self._changed:
            self._arrived.append(group := RequestGroup(requests))
            self._changed.notify()
        return group

    def fail(self, error: Exception, requests: Sequence[Request] = ()) -> None:
        """Aborts the groups that those requests belong to, or else all."""
        with self._changed:
            for group in self._arrived + self._active:
                if not requests or {*requests} & {*group.requests}:
                    group.abort(error)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._update_requests():
            try:
                self._engine.step()
            except Exception as error:  # the same batch would fail again
                logger.exception("A run of the engine failed")
                self.fail(GenerationError(f"the engine failed: {error!s:.300}"), self._engine.interrupted)

    def _update_requests(self) -> bool:
        """Waits for work, and passes aborts and new requests to the engine. Returns False when it is time to stop."""
        engine = self._engine
        with self._changed:
            dropped = [group for group in self._active if not group.unfinished]
            self._active = [group for group in self._active if group not in dropped]
            if not (dropped or self._active or engine.scheduler.running):
                self._changed.wait_for(lambda: self._arrived or self._stopping, _HEARTBEAT_S)
            arrived = self._arrived
            self._active, self._arrived = self._active + arrived, []
            goes_on = not self._stopping or bool(engine.scheduler.running and not self._active)  # pages to publish

        aborted = {request for group in dropped for request in group.requests}
        if engine.placement.spans_hosts:
            places = [place for place, request in enumerate(_in_order(engine)) if request in aborted]
            added = [_to_json(request) for group in arrived for request in group.requests]
            engine.placement.broadcast({"abort": places, "add": added, "goes_on": goes_on})
        for request in [one for one in _in_order(engine) if one in aborted] if aborted else ():
            engine.abort(request)
        for group in arrived:
            for index, request in enumerate(group.requests):
                engine.add_request(request, functools.partial(group.on_output, index))
        return goes_on


def follow(engine: Engine) -> None:
    """On any host but the first: repeats what the first host's `AsyncEngine` does, until that stops."""
    while True:
        message: Any = engine.placement.broadcast(None)
        requests = _in_order(engine)
        for place in message["abort"]:
            engine.abort(requests[place])
        for fields in message["add"]:
            engine.add_request(_from_json(engine, **fields), lambda _: None)
        if not message["goes_on"]:
            return
        engine.step()


def _in_order(engine: Engine) -> list[Request]:
    return [*engine.scheduler.running, *engine.scheduler.waiting]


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
    }


def _from_json(
    engine: Engine, prompt: list[int], params: dict[str, Any], bias: Any, reply: Any, in_group: bool
) -> Request:
    sampling = SamplingParams(**params, logit_bias=bias and dict(bias))
    spec = reply and ReplySpec(**reply | {"functions": [Function(*one) for one in reply["functions"]]})
    [request] = engine.inputs.requests(prompt, [sampling], spec)
    request.in_group = in_group
    return request
