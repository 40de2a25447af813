"""Executes the scheduler's work on the device."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.decode.budget import Costs, tree_nodes
from jaxinfer.decode.drafter import Drafter, models_of
from jaxinfer.engine.batch import (
    MAX_PROMPTS_PER_PASS,
    MAX_TOKENS_PER_RUN,
    Batch,
    BatchShape,
    Decode,
    Mixed,
    Prefill,
    RowResult,
    RunOutput,
    pack,
    padding_request,
    plan_for,
    rows_for,
    run_limit,
    unpack,
    widths_up_to,
    with_new_pages,
)
from jaxinfer.engine.constraints import needs_masks
from jaxinfer.engine.draft_policy import CostTracker, DraftThrottle
from jaxinfer.engine.lora_bank import LoraBank
from jaxinfer.engine.programs import (
    CacheSpec,
    DeviceState,
    copy_in,
    copy_out,
    new_device_state,
    run_decode,
    run_mixed,
    run_prefill,
    run_propose,
    run_verify,
)
from jaxinfer.engine.request import Request
from jaxinfer.engine.step_costs import measured_costs, measured_plain_step
from jaxinfer.engine.tree_masks import first_masks, fit_trees, forced_tokens
from jaxinfer.kv_cache.cache import Pools
from jaxinfer.kv_cache.pool import Unit
from jaxinfer.models.lora import Adapters
from jaxinfer.models.model import Model
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.spec import NoDrafter
from jaxinfer.text.constraint import mask_words

Report = Callable[[str], None]  # takes the name of what is about to be compiled


class _StepCosts(NamedTuple):
    """What steps cost for batches of one size."""

    tracker: CostTracker
    throttle: DraftThrottle | None  # if drafting could lose


class DecodeRun(NamedTuple):
    """A run of the decoding loop whose results the host has yet to read."""

    work: Decode
    batch: Batch
    is_plain: bool
    done: Future[tuple[RunOutput, float]]  # and the seconds that it took


class ModelRunner:
    """Runs prefill and the decoding loop, and owns the KV cache's pools on the device."""

    def __init__(
        self,
        model: Model,
        drafter: Drafter,
        pages: int,
        slots: int,
        context_length: int,
        max_batch: int,
        loras: LoraBank,
    ) -> None:
        self.model = model
        self.drafter = drafter
        self._loras = loras
        self.pages = pages
        self.slots = slots
        self._context_length = context_length
        self._cache_specs = list(map(CacheSpec.of, self.models))
        self._sources = ("target", *drafter.sources, "grammar")
        self._mask_words = mask_words(model.token_count)
        self.chunks = model.route.traits.prefill_chunks
        self._max_batch = max_batch
        self.mixes = model.route.traits.mixes_passes and max_batch > 1
        # On a mesh, arrays that a run left on the devices would need the loop compiled a second time.
        self.runs_ahead = model.route.traits.runs_ahead and model.placement.mesh is None
        # On a GPU, the call of a loop returns only as the loop ends, so a run that goes ahead needs a thread.
        self._worker = ThreadPoolExecutor(1, "jaxinfer-device")
        self._last_queued: Future[Any] | None = None
        self._device_state: DeviceState | None = self._allocate()
        self._padding = padding_request(model, jax.device_get(jax.tree.map(jnp.asarray, drafter.new_row())))
        self._costs: dict[int, _StepCosts] = {}
        self._warm_plans: set[RunPlan] = set()
        self._warms_up_loras = False  # whether a batch of padding alone takes the program with adapters

    @property
    def models(self) -> list[Model]:
        return models_of(self.model, self.drafter)

    @property
    def device_state(self) -> DeviceState:
        if self._last_queued:
            self._last_queued.result()
        if self._device_state is None:
            self._device_state = self._allocate()
        return self._device_state

    def prefill(self, work: Prefill | Mixed) -> list[RowResult]:
        """Returns a result for each of the work's requests, and changes none of them."""
        chunk = next((size for size in self.chunks if size >= work.tokens), self.chunks[-1])
        return self._prefill(work, chunk) if isinstance(work, Prefill) else self._mixed(work, chunk)

    def decode(self, work: Decode) -> DecodeRun:
        """Runs the loop, or one step if a request has a grammar. `results` reads what came of it."""
        requests = work.requests
        rows = rows_for(len(work.requests))
        started = time.perf_counter()
        costs, is_plain = self._next_costs(requests, rows)
        batch = self._pack(
            requests, rows, MAX_TOKENS_PER_RUN, 1, None if work.is_constrained else self._plan_for(requests)
        )
        if work.is_constrained:
            output = self._constrained_step(requests, batch, costs)
        else:
            output = self._decode(batch, costs, work.steps, self.device_state)
        done = Future[tuple[RunOutput, float]]()
        done.set_result((output, time.perf_counter() - started))
        return DecodeRun(work, batch, is_plain, done)

    def decode_after(self, earlier: DecodeRun, work: Decode) -> DecodeRun | None:
        """Queues a run that takes its rows from an earlier one, on the device. None if they may outgrow its buffer."""
        rows, width = earlier.batch.sequences.tokens.shape
        if max(map(run_limit, work.requests)) > width:
            return None
        batch = with_new_pages(earlier.batch, work.requests)
        costs, is_plain = self._next_costs(work.requests, rows)
        device = jax.default_device.value  # each thread has its own

        def run() -> tuple[RunOutput, float]:
            assert self._device_state
            following = batch.after(earlier.done.result()[0])
            started = time.perf_counter()
            with jax.default_device(device):
                return self._decode(following, costs, work.steps, self._device_state), time.perf_counter() - started

        self._last_queued = self._worker.submit(run)
        return DecodeRun(work, batch, is_plain, self._last_queued)

    def results(self, run: DecodeRun) -> tuple[list[RowResult], float]:
        """Waits for the run. Returns a result for each of its requests, and the seconds that it took."""
        output, seconds = run.done.result()
        requests = run.work.requests
        # By the first host's clock, as every host must go on to run the same programs.
        results = unpack(requests, output, self._sources)
        seconds = self.model.placement.broadcast(seconds)
        rows = rows_for(len(requests))
        tracker, throttle = self._costs_for(rows)
        spent = _seconds_of(results) - _seconds_of(requests)
        if throttle and any(one.params.speculative for one in requests):
            tokens = np.mean([len(one.tokens) for one in results])
            throttle.record(float(tokens), float(spent.sum(axis=1).mean() / tracker.plain_step_s))
        if not run.work.is_constrained and tracker.costs.tree_nodes(rows) > 1:  # a grammar's time is the host's
            steps = max(one.steps for one in results)
            if run.is_plain:
                tracker.record_plain(steps, seconds)
            else:
                verify_s, draft_s = spent.max(axis=0)
                tracker.record_drafted(steps, verify_s, draft_s, seconds)
        return results, seconds

    def warm_up(self, batch: int, tokens: int, expected: Sequence[SamplingParams], report: Report) -> None:
        """Compiles for up to `batch` requests at once, of up to that many tokens, by running batches of padding."""
        if (
            self.model.route.traits.is_interpreted
        ):  # padding would take as long as requests, and far longer than compiling
            return
        if self.model.route.traits.branches_wait_for_host:
            self._warm_plans |= {plan_for([one]) for one in expected}
        plans = [None, *sorted(self._warm_plans, key=repr)]  # hosts must take them in one order
        if self.slots:
            self.copy_slot(0, 0)
        for with_loras in (False, True) if self._loras.count else (False,):
            self._warms_up_loras = with_loras
            self._warm_up_shapes(batch, tokens, plans, any(map(needs_masks, expected)), report)

    def _warm_up_shapes(
        self, batch: int, tokens: int, plans: Sequence[RunPlan | None], is_constrained: bool, report: Report
    ) -> None:
        for width in widths_up_to(tokens, self._context_length):
            report(f"prefill, for up to {width} tokens")
            for chunk in self.chunks:
                self._prefill(Prefill([], 0), chunk, width)
                if self.mixes and batch > 1:
                    self._mixed(Mixed({}, []), chunk, width)
            for rows in sorted({rows_for(count) for count in range(1, batch + 1)}):
                report(f"decoding, for a batch of {rows} and up to {width} tokens")
                tracker, throttle = self._costs_for(rows)
                for one in (tracker.costs, Costs.plain(rows)) if throttle else (tracker.costs,):
                    for plan in plans:
                        self._decode(self._pack([], rows, MAX_TOKENS_PER_RUN, width, plan), one, 0, self.device_state)
                    if is_constrained:
                        self._constrained_step([], self._pack([], rows, MAX_TOKENS_PER_RUN, width), one)

    def copy_out(self, index: int, unit: Unit, place: int) -> Pools:
        """Copies one page or slot out of the pools of the model with that index."""
        return copy_out(self._cache_specs[index], unit, self.device_state.pools[index], np.int32(place))

    def shapes_of(self, index: int, unit: Unit) -> Pools:
        return copy_out.eval_shape(self._cache_specs[index], unit, self.device_state.pools[index], np.int32(0))

    def copy_in(self, index: int, unit: Unit, place: int, content: Pools) -> None:
        pools = self.device_state.pools
        pools[index] = copy_in(self._cache_specs[index], unit, pools[index], np.int32(place), content)

    def copy_slot(self, source: int, target: int) -> None:
        for index in range(len(self.models)):
            self.copy_in(index, "slot", target, self.copy_out(index, "slot", source))

    def release(self) -> None:
        """Frees the pools, or what an interrupted run left of them. The next run makes new ones."""
        if self._last_queued:
            wait([self._last_queued])
        device_state = self._device_state
        self._device_state = None
        self._last_queued = None
        for leaf in jax.tree.leaves(device_state):
            leaf.delete()

    def _costs_for(self, rows: int) -> _StepCosts:
        """Measured on first use, unless there is no tree to size."""
        if rows not in self._costs:
            if isinstance(self.drafter, NoDrafter) or tree_nodes(rows, self.model.route.traits.fewest_tree_nodes) == 1:
                self._costs[rows] = _StepCosts(CostTracker(Costs.plain(rows), 1.0), None)
            else:
                costs = measured_costs(self.model, self.drafter.timed_model(), rows)
                # With experts, drafting may gain less than even skipping a tree's empty places costs.
                may_lose = not self.model.route.traits.skips_dead_rows or self.model.config.experts
                plain_step_s = measured_plain_step(self.model, rows) if may_lose else float(costs.verify[rows])
                self._costs[rows] = _StepCosts(CostTracker(costs, plain_step_s), DraftThrottle() if may_lose else None)
        return self._costs[rows]

    def _next_costs(self, requests: Sequence[Request], rows: int) -> tuple[Costs, bool]:
        """The costs for the next run, and whether they are those of plain decoding, as drafting is off."""
        tracker, throttle = self._costs_for(rows)
        is_plain = throttle is not None and not (throttle.may_draft and any(one.params.speculative for one in requests))
        return Costs.plain(rows, tracker.plain_step_s) if is_plain else tracker.costs, is_plain

    def _plan_for(self, requests: Sequence[Request]) -> RunPlan | None:
        """After a warm-up, requests that it did not expect take the program with no plan, and wait for no compiler."""
        if not self.model.route.traits.branches_wait_for_host:
            return None
        plan = plan_for([one.params for one in requests])
        return plan if plan in self._warm_plans or not self._warm_plans else None

    def _allocate(self) -> DeviceState:
        return new_device_state(type(self.drafter), self.model, self.drafter, self.pages, self.slots)

    def _prefill(self, work: Prefill, chunk: int, width: int = 1) -> list[RowResult]:
        counts = dict.fromkeys(work.requests, 0 if work.draft_only else work.tokens)
        batch = self._pack_prompts(counts, 1, chunk, width)
        self._device_state, output = run_prefill(self.model, self.drafter, self.device_state, batch, chunk)
        return unpack(work.requests, output, self._sources)

    def _mixed(self, work: Mixed, chunk: int, width: int = 1) -> list[RowResult]:
        width = max(map(run_limit, work.requests), default=width)
        prompts = self._pack_prompts(work.prompts, MAX_PROMPTS_PER_PASS, chunk, width)
        decoding = self._pack(work.decoding, self._max_batch - 1, 1, width)
        batches = prompts._replace(adapters=self._adapters_for(work.requests)), decoding._replace(adapters=None)
        self._device_state, first, second = run_mixed(
            self.model, self.drafter, self.device_state, *batches, chunk=chunk
        )
        return unpack(list(work.prompts), first, self._sources) + unpack(work.decoding, second, self._sources)

    def _pack_prompts(self, counts: Mapping[Request, int], rows: int, chunk: int, width: int) -> Batch:
        """Each row pauses after its count of tokens, as it has no pages for more."""
        batch = self._pack(list(counts), rows, chunk, width)
        pauses = batch.cached + np.array([*counts.values(), *[0] * (rows - len(counts))], np.int32)
        masks = first_masks(list(counts), rows, self._mask_words)
        return batch._replace(sequences=batch.sequences._replace(pauses=pauses), first_masks=masks)

    def _decode(self, batch: Batch, costs: Costs, steps: int, state: DeviceState) -> RunOutput:
        self._device_state, output = run_decode(self.model, self.drafter, state, batch, costs, np.int32(steps))
        return jax.block_until_ready(output)

    def _constrained_step(self, requests: Sequence[Request], batch: Batch, costs: Costs) -> RunOutput:
        """One step in two programs, as only the host knows what a grammar allows."""
        models = (self.model, self.drafter)
        rows = len(batch.cached)
        nodes = costs.tree_nodes(rows)
        # A drafter that reads the target's hidden states cannot go on from tokens that the target has yet to see.
        forced = forced_tokens(requests, rows, nodes, self._mask_words, most=0 if self.drafter.taps else nodes)
        self._device_state, output, proposed = run_propose(*models, self.device_state, batch, costs, forced)
        fitted = fit_trees(requests, forced, proposed, self._mask_words, len(self.drafter.sources))
        batch = batch._replace(draft_cached=output.draft_cached, row_state=output.row_state)
        self._device_state, output = run_verify(*models, self.device_state, batch, costs, forced, proposed, fitted)
        return jax.block_until_ready(output)

    def _pack(
        self, requests: Sequence[Request], rows: int, window: int, width: int, plan: RunPlan | None = None
    ) -> Batch:
        width = widths_up_to(max([width, *map(run_limit, requests)]), self._context_length)[-1]
        batch = pack(requests, BatchShape(rows, width, window), self._padding, plan)
        return batch._replace(adapters=self._adapters_for(requests))

    def _adapters_for(self, requests: Sequence[Request]) -> Adapters | None:
        is_needed = any(one.lora for one in requests) if requests else self._warms_up_loras
        return self._loras.adapters_on(self.model.placement.mesh) if is_needed else None


def _seconds_of(rows: Sequence[Request | RowResult]) -> np.ndarray:
    """[rows, 2]: the totals of verifying and of drafting, by the costs."""
    return np.array([(one.row_state.stats.verify_s, one.row_state.stats.draft_s) for one in rows])
