"""Compiles an engine's programs ahead of their use: all at once, or for a server, mostly in the background."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.engine.batch import plan_for, rows_for, widths_up_to
from jaxinfer.engine.constraints import needs_masks
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

Report = Callable[[str], None]  # takes the name of what is about to be compiled

BACKGROUND_THREAD = "jaxinfer-warm-up"

_IDLE_POLL_S = 0.2


def warm_up(
    engine: Engine,
    batch: int,
    tokens: int,
    expected: Sequence[SamplingParams],
    *,
    any_settings: bool = True,
    report: Report = lambda _: None,
) -> None:
    """Compiles the programs for up to `batch` requests at once, each of up to `tokens` tokens.

    See `programs_for` for `expected` and `any_settings`.
    """
    if any(map(needs_masks, expected)):
        report("the vocabulary, for grammars")
        engine.inputs.constraints.warm_up()
    with engine.paused():
        _compile_copies(engine)
        if engine.runner.model.route.traits.is_interpreted:  # padding would take as long as requests do
            return
        for key in programs_for(engine, batch, tokens, expected, any_settings=any_settings):
            report(str(key))
            engine.runner.run_padding(key)


def programs_for(
    engine: Engine, batch: int, tokens: int, expected: Sequence[SamplingParams], *, any_settings: bool
) -> Iterator[ProgramKey]:
    """Lists the programs for up to `batch` requests of up to `tokens` tokens, in the same order on every host.

    The programs serve the `expected` sampling settings. With `any_settings`, they also serve all other settings, except
    grammars.
    """
    runner = engine.runner
    batch = min(batch, runner.max_batch)
    plans: list[RunPlan | None] = [None]
    if runner.model.route.traits.branches_wait_for_host:
        expected_plans = (plan_for([params], keeps_predictions=engine.on_reply is not None) for params in expected)
        plans = [*dict.fromkeys(expected_plans), *(plans if any_settings else [])]
    adapter_choices = sorted({runner.always_has_adapters, runner.has_adapters})
    for has_adapters, width in itertools.product(adapter_choices, widths_up_to(tokens, runner.context_length)):
        for chunk in runner.chunks:
            yield ProgramKey("prefill", 1, width, chunk, has_adapters=has_adapters)
            if runner.mixes and batch > 1:
                yield ProgramKey("mixed", runner.max_batch - 1, width, chunk, has_adapters=has_adapters)
        for rows in _row_counts(batch):
            for nodes in engine.draft_policy.for_rows(rows).tree_sizes:
                yield from (ProgramKey("decode", rows, width, nodes, plan, has_adapters) for plan in plans)
                if any(map(needs_masks, expected)):
                    yield ProgramKey("propose", rows, width, nodes, has_adapters=has_adapters)
                    yield ProgramKey("verify", rows, width, nodes, has_adapters=has_adapters)


def _row_counts(batch: int) -> list[int]:
    return sorted({rows_for(count) for count in range(1, batch + 1)})


def _compile_copies(engine: Engine) -> None:
    if engine.runner.slots:
        engine.runner.copy_slot(0, 0)
    if offloader := engine.scheduler.cache.offloader:
        offloader.warm_up()


class _StoppedError(Exception):
    pass


class BackgroundWarmUp:
    """Makes an engine on one host ready after two programs, and compiles the other programs while it serves.

    Those two are the largest prefill and the largest decoding loop, which can do the work of any smaller program.
    A smaller program is compiled once it is wanted, or is likely to be. Steps are timed only while the engine is idle.
    """

    def __init__(self, engine: Engine, expected: SamplingParams, report: Report = lambda _: None) -> None:
        self._engine = engine
        self._expected = expected
        self._report = report
        self._awaited: list[ProgramKey] = []
        self._queue: deque[ProgramKey] = deque()
        self._failed: set[ProgramKey] = set()
        self._changed = threading.Condition()
        self._is_compiling = True
        self._is_stopping = False
        self._threads = [
            threading.Thread(target=self._compile_queued, name=BACKGROUND_THREAD, daemon=True),
            threading.Thread(target=self._time_steps, name=BACKGROUND_THREAD, daemon=True),
        ]

    def start(self) -> None:
        """Compiles the first two programs and starts the background threads. Returns once the engine can serve."""
        engine = self._engine
        runner = engine.runner
        engine.draft_policy.assume_costs_until_measured()
        prefill, decode, *later = self._largest_programs()
        self._report(f"{prefill}; and {decode}")
        with ThreadPoolExecutor(2) as pool:  # XLA compiles one program while Python traces the other
            list(pool.map(runner.programs.get, [decode, prefill]))
        with engine.paused():
            _compile_copies(engine)

        # No ready program covers the `later` keys, so their work waits. Compiling in a step would stall all streams.
        self._awaited = later
        engine.scheduler.awaited_kinds = {key.kind for key in later}
        runner.programs.compile_later = self._compile_next
        self._queue.extend(programs_for(engine, runner.max_batch, 1, [self._expected], any_settings=False))
        for thread in self._threads:
            thread.start()

    def stop(self, timeout_s: float | None = None) -> bool:
        """Asks the threads to stop, and returns whether they have ended. XLA cannot be interrupted as it compiles."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        for thread in self._threads:
            thread.join(timeout_s)
        return not any(thread.is_alive() for thread in self._threads)

    def _largest_programs(self) -> list[ProgramKey]:
        runner = self._engine.runner
        rows = rows_for(runner.max_batch)
        nodes = self._engine.draft_policy.for_rows(rows).tree_sizes[0]
        prefill = ProgramKey("prefill", 1, runner.context_length, runner.chunks[-1], has_adapters=runner.has_adapters)
        decode = prefill._replace(kind="decode", rows=rows, tokens=nodes)
        keys = [prefill, decode, decode._replace(kind="verify")]
        if runner.mixes:
            keys.append(prefill._replace(kind="mixed", rows=runner.max_batch - 1))
        return keys

    def _compile_next(self, key: ProgramKey) -> None:
        """Moves a program that a request needs now to the front of the queue."""
        with self._changed:
            if key in self._queue:
                self._queue.remove(key)
            self._queue.appendleft(key)
            self._changed.notify()

    def _compile_queued(self) -> None:
        for key in self._awaited:
            self._compile(key)
            self._engine.scheduler.awaited_kinds -= {key.kind}
        self._engine.inputs.constraints.warm_up()
        while queued := self._next_in_queue():
            self._compile(queued)

    def _next_in_queue(self) -> ProgramKey | None:
        """Waits for a program to compile. None when it is time to stop."""
        with self._changed:
            self._is_compiling = False
            self._changed.wait_for(lambda: self._queue or self._is_stopping)
            self._is_compiling = True
            return None if self._is_stopping else self._queue.popleft()

    def _compile(self, key: ProgramKey) -> None:
        if key in self._failed or self._is_stopping:
            return
        try:
            self._engine.runner.programs.get(key)
        except Exception:  # XLA and the kernels' compilers raise many kinds
            logger.exception("Cannot compile %s", key)
            self._failed.add(key)

    def _time_steps(self) -> None:
        try:
            for rows in _row_counts(self._engine.runner.max_batch):
                self._engine.draft_policy.measure(rows, self._seconds_when_idle)
        except _StoppedError:
            pass
        except Exception:
            logger.exception("Cannot time the model's steps, so trees are sized by estimates")

    def _seconds_when_idle(self, run: Callable[[], object]) -> float:
        """Times `run`, and does so again if the engine or the compiler worked meanwhile."""
        while not self._is_stopping:
            steps = self._engine.steps_with_work
            if not self._is_idle:
                time.sleep(_IDLE_POLL_S)
                continue
            with self._engine.activity.working():
                started = time.perf_counter()
                run()
            if self._is_idle and self._engine.steps_with_work == steps:
                return time.perf_counter() - started
        raise _StoppedError

    @property
    def _is_idle(self) -> bool:
        scheduler = self._engine.scheduler
        return not (self._is_compiling or self._queue or scheduler.running or scheduler.waiting)
