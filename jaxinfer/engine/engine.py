"""The engine's main loop: schedule, execute, and process the outputs."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.sequences import Status
from jaxinfer.engine.activity import Activity
from jaxinfer.engine.batch import Decode, Encode, Mixed, Prefill, RowResult, rows_for
from jaxinfer.engine.draft_policy import BatchCosts, DraftPolicy
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.model_runner import DecodeRun, ModelRunner
from jaxinfer.engine.output_processor import OnOutput, OutputProcessor
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import SECONDS_PER_RUN, Scheduler
from jaxinfer.errors import raise_as_host_error
from jaxinfer.models.model import Model
from jaxinfer.sharding import Placement
from jaxinfer.text.constraint import MASK_PATIENCE_S, Constraint


class _Decoding(NamedTuple):
    """A run, and the costs that sized its trees."""

    run: DecodeRun
    costs: BatchCosts


class Engine:
    """Serves requests by continuous batching: `add_request`, call `step` until they finish, and `abort` at any time.

    It has no thread of its own. Any thread may call it, and one thread's step advances everyone's requests. If the
    model spans several hosts, each must make the same calls in the same order.
    """

    def __init__(
        self,
        inputs: InputProcessor,
        scheduler: Scheduler,
        runner: ModelRunner,
        draft_policy: DraftPolicy,
        placement: Placement,
    ) -> None:
        self.inputs = inputs
        self.scheduler = scheduler
        self.runner = runner
        self.draft_policy = draft_policy
        self.placement = placement
        self.interrupted: list[Request] = []  # the requests that were running when a step last raised
        self.weights_version = 0
        self.steps_with_work = 0
        self.activity = Activity()
        # If set, later requests keep their `predictions`, and each is passed here once it has finished.
        self.on_reply: Callable[[Request], None] | None = None
        self._output_processors: dict[Request, OutputProcessor] = {}
        # Dropping a stream aborts it, which the garbage collector may do in the middle of a step.
        self._aborted: deque[Request] = deque()
        self._run_ahead: _Decoding | None = None  # the device works on it between steps
        self._lock = threading.Lock()
        self._is_closed = False

    def add_request(self, request: Request, on_output: OnOutput) -> None:
        """Queues a request that `inputs` made. Each step that advances it calls `on_output`, in the step's thread."""
        processor = OutputProcessor(request, self.inputs.tokenizer, on_output)
        if self.placement.spans_hosts:
            request.seed = self.placement.broadcast(request.seed)
            # Whether an encoding can be shared depends on each host's garbage collector, and hosts must schedule alike.
            request.pictures = [span._replace(encoding=span.encoding.unshared()) for span in request.pictures]
            digests = [span.encoding.digest for span in request.pictures]
            digests += [b"%d" % item.start + item.digest for item in request.interventions]
            if not self.placement.is_same_on_all_hosts(repr((request.tokens, request.params, request.reply, digests))):
                processor.fail("the hosts have different prompts or sampling values; give all the same")
                return
        if self.on_reply and not request.interventions:
            request.predictions = []
        self._output_processors[request] = processor
        self.scheduler.waiting.append(request)
        if self._is_closed:  # checked last, as another thread may have closed it meanwhile
            self.close()

    def abort(self, request: Request) -> None:
        """Stops a request and frees its pages, now or after the step in progress. Ignores a finished request."""
        if request.is_finished:
            return
        self._aborted.append(request)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_aborted()
            finally:
                self._lock.release()

    def set_paused(self, requests: Collection[Request]) -> None:
        """Keeps `requests` off the device, and resumes every other paused request."""
        with self._lock:
            self.scheduler.set_paused(requests)

    def step(self) -> None:
        """Prefills a chunk of prompts, or runs the decoding loop on the batch for about 40 ms.

        If another thread is in a step, this waits briefly and returns, as that step serves this caller too.
        """
        if not self._lock.acquire(timeout=SECONDS_PER_RUN):
            return
        try:
            has_requests = self.scheduler.running or self.scheduler.waiting
            working = self.activity.working() if has_requests else contextlib.nullcontext()
            with working, raise_as_host_error(self.placement.spans_hosts), self._reset_on_error():
                self._drop_aborted()
                self._fail_without_adapter()
                late_masks = self._resume_after_masks()
                if self._run_ahead:
                    self._finish(self._run_ahead)
                elif isinstance(work := self.scheduler.schedule(), Decode):
                    self._finish(self._decode(work))
                elif isinstance(work, Encode):
                    self._encode(work)
                elif work:
                    self._prefill(work)
                elif late_masks:
                    wait(late_masks, MASK_PATIENCE_S, FIRST_COMPLETED)
                elif self.scheduler.awaited_kinds:
                    time.sleep(SECONDS_PER_RUN)  # spinning would take the GIL from the thread that compiles
                self._drop_aborted()
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps steps from running, so that the caller can use the runner."""
        with self._lock, self.activity.working(), self._reset_on_error():
            yield

    def release_cache(self) -> None:
        with self._lock:
            self._reset_cache()

    def close(self) -> None:
        """Fails every unfinished request and any later one, and frees the cache."""
        with self._lock:
            self._is_closed = True
            self._drop_aborted()
            self._reset_cache()
            for request, processor in self._output_processors.copy().items():
                processor.fail("the LLM was closed")
                self.scheduler.remove(request)
            self._output_processors.clear()
            if offloader := self.scheduler.cache.offloader:
                offloader.folder.flush()

    def replace_model(self, model: Model, drafter: Drafter) -> None:
        with self._lock:
            self._reset_cache()
            if offloader := self.scheduler.cache.offloader:
                offloader.set_target(model)
            self.runner.model = model
            self.runner.drafter = drafter
            self._on_new_weights(self.scheduler.requests)

    def replace_drafter(self, drafter: Drafter) -> None:
        """Swaps in other weights of the same drafter, and keeps the cache.

        What the old weights cached can make a guess worse, and can never change a token.
        """
        with self._lock:
            self.runner.drafter = drafter

    @contextlib.contextmanager
    def replacing_lora(self, name: str) -> Iterator[None]:
        """Holds the engine while that adapter's weights change. Its requests are then prefilled again."""
        with self._lock:
            with self._reset_on_error():
                if self._run_ahead:
                    self._finish(self._run_ahead, may_run_ahead=False)
            yield
            for request in [request for request in reversed(self.scheduler.running) if request.params.lora == name]:
                self.scheduler.preempt(request)
            self._on_new_weights([request for request in self.scheduler.requests if request.params.lora == name])

    def _on_new_weights(self, requests: Sequence[Request]) -> None:
        self.weights_version += 1
        for request in requests:
            request.keys.clear()
            if not request.generated:
                request.scored = []  # so that one model scores the whole prompt
                request.hidden_states = []

    def _resume_after_masks(self) -> list[Future[Constraint]]:
        """Resumes each request whose grammar mask is ready. Returns the futures of the masks that are not ready."""
        late_masks = []
        for request in self.scheduler.requests:
            if request.next_constraint and not request.next_constraint.done():
                late_masks.append(request.next_constraint)
            elif request.next_constraint:
                self._output_processors[request].resume()
                if request.is_finished:
                    self.scheduler.remove(request)
                    self._on_finished(request)
        return late_masks

    def _encode(self, work: Encode) -> None:
        assert self.inputs.pictures is not None
        self.inputs.pictures.advance(work.encoding)
        self.steps_with_work += 1

    def _prefill(self, work: Prefill | Mixed) -> None:
        started = time.perf_counter()
        for request, result in zip(work.requests, self.runner.prefill(work), strict=True):
            self._apply(request, result)
        # By the first host's clock, as every host must go on to run the same programs.
        self.scheduler.update(work, self.placement.broadcast(time.perf_counter() - started))
        self.steps_with_work += 1

    def _decode(self, work: Decode) -> _Decoding:
        key, costs = self._program_for(work)
        return _Decoding(self.runner.decode(work, key, costs.for_trees_of(key.tokens)), costs)

    def _decode_after(self, earlier: DecodeRun) -> _Decoding | None:
        if (work := self.scheduler.schedule_ahead(earlier.work)) is None:
            return None
        key, costs = self._program_for(work)
        run = self.runner.decode_after(earlier, work, key, costs.for_trees_of(key.tokens))
        return _Decoding(run, costs) if run else None

    def _program_for(self, work: Decode) -> tuple[ProgramKey, BatchCosts]:
        rows = rows_for(len(work.requests))
        key = self.runner.decode_key(work, rows, self.draft_policy.for_rows(rows).next_tree_size(work.requests))
        return key, self.draft_policy.for_rows(key.rows)

    def _finish(self, decoding: _Decoding, *, may_run_ahead: bool = True) -> None:
        """Waits for a decoding run, and applies its results.

        First queues the next run if possible, so that the device has work while this run's tokens are detokenized.
        """
        run, costs = decoding
        requests = run.work.requests
        self._run_ahead = self._decode_after(run) if may_run_ahead and self.runner.runs_ahead else None
        results, seconds = self.runner.results(run)
        costs.record(requests, results, run.key.tokens, None if run.work.is_constrained else seconds)
        for request, result in zip(requests, results, strict=True):
            self._apply(request, result)
        self.scheduler.update(run.work, seconds, is_followed=self._run_ahead is not None)
        self.steps_with_work += 1

    def _apply(self, request: Request, result: RowResult) -> None:
        request.row_state = result.row_state
        if request not in self.scheduler.running:  # it left while this run was under way
            return
        request.scored += result.scored
        if not request.is_finished:
            request.hidden_states += result.hidden_states
            tokens = [token._replace(weights_version=self.weights_version) for token in result.tokens]
            if request.predictions is not None:
                request.predictions[request.generated :] = result.predictions
            self._output_processors[request].process(tokens, result.steps, result.status)
        if request.is_finished:
            self._on_finished(request)
        if result.status == Status.BAD_INTERVENTION and request.is_finished:
            self.scheduler.remove(request)  # before its pages are published, or a repeat would skip the failure
            return
        # The device may have cached tokens past a stop string.
        request.blocks.cached = min(result.cached, len(request.tokens) - 1)
        if request.blocks.draft_cached is not None:
            request.blocks.draft_cached = min(result.draft_cached, request.blocks.cached)

    def _on_finished(self, request: Request) -> None:
        is_first_call = self._output_processors.pop(request, None) is not None
        if is_first_call and request.predictions and (on_reply := self.on_reply):
            on_reply(request)

    def _fail_without_adapter(self) -> None:
        """Fails the requests whose adapter was removed, as its slot may hold another adapter by now."""
        for request in self.scheduler.requests:
            if request.lora and request.lora.is_removed:
                if processor := self._output_processors.pop(request, None):
                    processor.fail(f"the adapter {request.lora.name!r} was removed")
                self.scheduler.remove(request)

    def _drop_aborted(self) -> None:
        while self._aborted:
            self.scheduler.remove(request := self._aborted.popleft())
            self._output_processors.pop(request, None)

    @contextlib.contextmanager
    def _reset_on_error(self) -> Iterator[None]:
        """Resets the KV cache if the block raises. The pools are donated to each run, so a failed run loses them."""
        try:
            yield
        except BaseException:
            self.interrupted = list(self.scheduler.running)
            self._reset_cache()
            raise

    def _reset_cache(self) -> None:
        """Frees the pools and empties the prefix cache. Running requests are prefilled again from their tokens."""
        for request in [request for request in self.scheduler.running if request.is_finished]:
            self._output_processors.pop(request, None)
        self.scheduler.reset()
        self._run_ahead = None
        self.runner.release()
