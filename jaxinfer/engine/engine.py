"""The engine's main loop: schedule, execute, and process the outputs."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from jaxinfer.decode.drafter import Drafter
from jaxinfer.engine.batch import Decode, Mixed, Prefill, RowResult
from jaxinfer.engine.constraints import needs_masks
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.model_runner import DecodeRun, ModelRunner, Report
from jaxinfer.engine.output_processor import OnOutput, OutputProcessor
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import SECONDS_PER_RUN, Scheduler
from jaxinfer.errors import ending_all_hosts
from jaxinfer.models.model import Model
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.sharding import Placement
from jaxinfer.text.constraint import MASK_PATIENCE_S, Constraint


class Engine:
    """Serves requests by continuous batching: `add_request`, call `step` until they finish, and `abort` at any time.

    It has no thread of its own. Any thread may call it, and one thread's step advances everyone's requests. If the
    model spans several hosts, each must make the same calls in the same order.
    """

    def __init__(self, inputs: InputProcessor, scheduler: Scheduler, runner: ModelRunner, placement: Placement) -> None:
        self.inputs = inputs
        self.scheduler = scheduler
        self.runner = runner
        self.placement = placement
        self.interrupted: list[Request] = []  # those that were running when a step last raised
        self.weights_version = 0
        self._output_processors: dict[Request, OutputProcessor] = {}
        # Dropping a stream aborts it, which the garbage collector may do in the middle of a step.
        self._aborted: deque[Request] = deque()
        self._run_ahead: DecodeRun | None = None  # the device works on it between steps
        self._lock = threading.Lock()

    def add_request(self, request: Request, on_output: OnOutput) -> None:
        """Queues a request that `inputs` made. Each step that advances it calls `on_output`, in the step's thread."""
        processor = OutputProcessor(request, self.inputs.tokenizer, on_output)
        if self.placement.spans_hosts:
            request.seed = self.placement.broadcast(request.seed)
            if not self.placement.is_same_on_all_hosts(repr((request.tokens, request.params, request.reply))):
                processor.fail("the hosts have different prompts or sampling values; give all the same")
                return
        self._output_processors[request] = processor
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Stops a request and frees its pages, now or after the step in progress. A finished one is left alone."""
        if request.is_finished:
            return
        self._aborted.append(request)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_aborted()
            finally:
                self._lock.release()

    def set_paused(self, requests: Collection[Request]) -> None:
        """Keeps those requests off the device, and lets any others that were paused go on."""
        with self._lock:
            self.scheduler.set_paused(requests)

    def step(self) -> None:
        """Prefills a chunk of prompts, or runs the decoding loop on the batch for about 40 ms.

        If another thread is in a step, this waits briefly and returns, as that step serves this caller too.
        """
        if not self._lock.acquire(timeout=SECONDS_PER_RUN):
            return
        try:
            with ending_all_hosts(self.placement.spans_hosts), self._reset_on_error():
                self._drop_aborted()
                late_masks = self._resume_after_masks()
                if self._run_ahead:
                    self._finish(self._run_ahead)
                elif isinstance(work := self.scheduler.schedule(), Decode):
                    self._finish(self.runner.decode(work))
                elif work:
                    self._prefill(work)
                elif late_masks:
                    wait(late_masks, MASK_PATIENCE_S, FIRST_COMPLETED)
                self._drop_aborted()
        finally:
            self._lock.release()

    def warm_up(
        self, batch: int, tokens: int, expected: Sequence[SamplingParams], report: Report = lambda _: None
    ) -> None:
        if any(map(needs_masks, expected)):
            report("the vocabulary, for grammars")
            self.inputs.constraints.warm_up()
        with self._lock, self._reset_on_error():
            self.runner.warm_up(min(batch, self.scheduler.max_batch), tokens, expected, report)
            if offloader := self.scheduler.cache.offloader:
                offloader.warm_up()

    def release_cache(self) -> None:
        with self._lock:
            self._reset_cache()

    def replace_model(self, model: Model, drafter: Drafter) -> None:
        with self._lock:
            self._reset_cache()
            if offloader := self.scheduler.cache.offloader:
                offloader.set_target(model)
            self.runner.model = model
            self.runner.drafter = drafter
            self._on_new_weights(self.scheduler.requests)

    @contextlib.contextmanager
    def replacing_lora(self, name: str) -> Iterator[None]:
        """Holds the engine while that adapter's weights change. Its requests are then prefilled again."""
        with self._lock:
            with self._reset_on_error():
                if self._run_ahead:
                    self._finish(self._run_ahead, may_run_ahead=False)
            yield
            for request in [one for one in reversed(self.scheduler.running) if one.params.lora == name]:
                self.scheduler.preempt(request)
            self._on_new_weights([one for one in self.scheduler.requests if one.params.lora == name])

    def _on_new_weights(self, requests: Sequence[Request]) -> None:
        self.weights_version += 1
        for request in requests:
            request.keys.clear()
            if not request.generated:
                request.scored = []  # so that one model scores the whole prompt

    def _resume_after_masks(self) -> list[Future[Constraint]]:
        """Lets each request whose mask has been computed go on. Returns the masks that are still late."""
        late = []
        for request in self.scheduler.requests:
            if request.next_constraint and not request.next_constraint.done():
                late.append(request.next_constraint)
            elif request.next_constraint:
                self._output_processors[request].resume()
                if request.is_finished:
                    self.scheduler.remove(request)
                    self._output_processors.pop(request)
        return late

    def _prefill(self, work: Prefill | Mixed) -> None:
        started = time.perf_counter()
        for request, result in zip(work.requests, self.runner.prefill(work), strict=True):
            self._apply(request, result)
        # By the first host's clock, as every host must go on to run the same programs.
        self.scheduler.update(work, self.placement.broadcast(time.perf_counter() - started))

    def _finish(self, run: DecodeRun, *, may_run_ahead: bool = True) -> None:
        """Queues the next run if it can, so that the device has work while this one's tokens become text."""
        following = self.scheduler.schedule_ahead(run.work) if may_run_ahead and self.runner.runs_ahead else None
        self._run_ahead = following and self.runner.decode_after(run, following)
        results, seconds = self.runner.results(run)
        for request, result in zip(run.work.requests, results, strict=True):
            self._apply(request, result)
        self.scheduler.update(run.work, seconds, is_followed=self._run_ahead is not None)

    def _apply(self, request: Request, result: RowResult) -> None:
        request.row_state = result.row_state
        if request not in self.scheduler.running:  # it left while this run was under way
            return
        request.scored += result.scored
        if not request.is_finished:
            tokens = [token._replace(weights_version=self.weights_version) for token in result.tokens]
            self._output_processors[request].process(tokens, result.steps, result.status)
        if request.is_finished:
            self._output_processors.pop(request, None)
        # The device may have cached tokens past a stop string.
        request.blocks.cached = min(result.cached, len(request.tokens) - 1)
        if request.blocks.draft_cached is not None:
            request.blocks.draft_cached = min(result.draft_cached, request.blocks.cached)

    def _drop_aborted(self) -> None:
        while self._aborted:
            self.scheduler.remove(request := self._aborted.popleft())
            self._output_processors.pop(request, None)

    @contextlib.contextmanager
    def _reset_on_error(self) -> Iterator[None]:
        """The pools are donated to each run, so they are lost if one is interrupted."""
        try:
            yield
        except BaseException:
            self.interrupted = list(self.scheduler.running)
            self._reset_cache()
            raise

    def _reset_cache(self) -> None:
        """Frees the pools and empties the prefix cache. Running requests are prefilled again from their tokens."""
        for request in [one for one in self.scheduler.running if one.is_finished]:
            self._output_processors.pop(request, None)
        self.scheduler.reset()
        self._run_ahead = None
        self.runner.release()
