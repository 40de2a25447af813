"""Executes the scheduler's work on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.decode.budget import Costs, tree_nodes
from jaxinfer.decode.drafter import Drafter, models_of
from jaxinfer.engine.batch import (
    MAX_TOKENS_PER_RUN,
    Batch,
    BatchShape,
    Decode,
    Prefill,
    RowResult,
    pack,
    padding_request,
    plan_for,
    rows_for,
    run_limit,
    unpack,
    widths_up_to,
)
from jaxinfer.engine.constraints import needs_masks
from jaxinfer.engine.programs import (
    CacheSpec,
    DeviceState,
    copy_in,
    copy_out,
    new_device_state,
    run_decode,
    run_prefill,
    run_propose,
    run_verify,
)
from jaxinfer.engine.request import Request
from jaxinfer.engine.step_costs import measured_costs, measured_plain_step
from jaxinfer.engine.tree_masks import first_masks, fit_trees, forced_tokens
from jaxinfer.kv_cache.cache import Pools, Unit
from jaxinfer.models.model import Model
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.spec import NoDrafter
from jaxinfer.text.constraint import mask_words

Report = Callable[[str], None]  # takes the name of what is about to be compiled

_FIRST_CREDIT, _MOST_CREDIT = 4.0, 16.0  # in plain steps
_CREDIT_PER_PLAIN_TOKEN = 0.03  # so that drafting is tried again; it bounds what a useless drafter can waste


@dataclass
class DraftThrottle:
    """Switches drafting off while it is slower than plain decoding, and retries it now and then."""

    plain_step_s: float
    credit: float = _FIRST_CREDIT  # the time that drafting has saved and may still lose

    @property
    def may_draft(self) -> bool:
        return self.credit > 0

    def record(self, tokens: float, seconds: float) -> None:
        """Counts a run in which the average row gained that many tokens."""
        saved = tokens - seconds / self.plain_step_s if self.may_draft else _CREDIT_PER_PLAIN_TOKEN * tokens
        self.credit = min(self.credit + saved, _MOST_CREDIT)


class _StepCosts(NamedTuple):
    """What steps cost for batches of one size."""

    costs: Costs
    throttle: DraftThrottle | None  # if drafting could lose


class ModelRunner:
    """Runs prefill and the decoding loop, and owns the KV cache's pools on the device."""

    def __init__(self, model: Model, drafter: Drafter, pages: int, slots: int, context_length: int) -> None:
        self.model, self.drafter = model, drafter
        self.pages, self.slots, self._context_length = pages, slots, context_length
        self._cache_specs = list(map(CacheSpec.of, self.models))
        self._sources, self._mask_words = ("target", *drafter.sources, "grammar"), mask_words(model.token_count)
        self.chunks = model.route.prefill_chunks
        self._device_state: DeviceState | None = self._allocate()
        self._padding = padding_request(model, jax.device_get(jax.tree.map(jnp.asarray, drafter.new_row())))
        self._costs: dict[int, _StepCosts] = {}
        self._warm_plans: set[RunPlan] = set()

    @property
    def models(self) -> list[Model]:
        return models_of(self.model, self.drafter)

    @property
    def device_state(self) -> DeviceState:
        if self._device_state is None:
            self._device_state = self._allocate()
        return self._device_state

    def execute(self, work: Prefill | Decode) -> list[RowResult]:
        """Returns a result for each of the work's requests, and changes none of them."""
        if isinstance(work, Prefill):
            chunk = next((size for size in self.chunks if size >= work.tokens), self.chunks[-1])
            return self._prefill(work.requests, chunk)

        requests, rows = work.requests, rows_for(len(work.requests))
        costs, throttle = self._costs_for(rows)
        is_wanted = any(one.params.speculative for one in requests)
        if throttle and not (is_wanted and throttle.may_draft):
            costs = Costs.plain(rows, throttle.plain_step_s)
        if any(one.constraint for one in requests):
            results = self._constrained_step(requests, rows, costs)
        else:
            results = self._decode(requests, rows, self._plan_for(requests), costs, work.steps)
        if throttle and is_wanted:
            before = [one.row_state.stats.seconds for one in requests]
            seconds = np.subtract([one.row_state.stats.seconds for one in results], before)
            throttle.record(float(np.mean([len(one.tokens) for one in results])), float(np.mean(seconds)))
        return results

    def warm_up(self, batch: int, tokens: int, expected: Sequence[SamplingParams], report: Report) -> None:
        """Compiles for up to `batch` requests at once, of up to that many tokens, by running batches of padding."""
        if self.model.route.branches_wait_for_host:
            self._warm_plans |= {plan_for([one]) for one in expected}
        plans = [None, *sorted(self._warm_plans, key=repr)]  # hosts must take them in one order
        if self.slots:
            self.copy_slot(0, 0)
        for width in widths_up_to(tokens, self._context_length):
            report(f"prefill, for up to {width} tokens")
            for chunk in self.chunks:
                self._prefill([], chunk, width)
            for rows in sorted({rows_for(count) for count in range(1, batch + 1)}):
                report(f"decoding, for a batch of {rows} and up to {width} tokens")
                costs, throttle = self._costs_for(rows)
                for one in (costs, Costs.plain(rows)) if throttle else (costs,):
                    for plan in plans:
                        self._decode([], rows, plan, one, 0, width)
                    if any(map(needs_masks, expected)):
                        self._constrained_step([], rows, one, width)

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
        device_state, self._device_state = self._device_state, None
        for leaf in jax.tree.leaves(device_state):
            leaf.delete()

    def _costs_for(self, rows: int) -> _StepCosts:
        """Measured on first use, unless there is no tree to size."""
        if rows not in self._costs:
            if isinstance(self.drafter, NoDrafter) or tree_nodes(rows) == 1:
                self._costs[rows] = _StepCosts(Costs.plain(rows), None)
            else:
                costs = measured_costs(self.model, self.drafter.timed_model(), rows)
                # With experts, drafting may gain less than even skipping a tree's empty places costs.
                may_lose = not self.model.route.skips_dead_rows or self.model.config.experts
                throttle = DraftThrottle(measured_plain_step(self.model, rows)) if may_lose else None
                self._costs[rows] = _StepCosts(costs, throttle)
        return self._costs[rows]

    def _plan_for(self, requests: Sequence[Request]) -> RunPlan | None:
        """After a warm-up, requests that it did not expect take the program with no plan, and wait for no compiler."""
        if not self.model.route.branches_wait_for_host:
            return None
        plan = plan_for([one.params for one in requests])
        return plan if plan in self._warm_plans or not self._warm_plans else None

    def _allocate(self) -> DeviceState:
        return new_device_state(type(self.drafter), self.model, self.drafter, self.pages, self.slots)

    def _prefill(self, requests: Sequence[Request], chunk: int, width: int = 1) -> list[RowResult]:
        batch = self._pack(requests, 1, chunk, width)._replace(first_masks=first_masks(requests, self._mask_words))
        self._device_state, batch = run_prefill(self.model, self.drafter, self.device_state, batch, chunk)
        return unpack(requests, batch, self._sources)

    def _decode(
        self, requests: Sequence[Request], rows: int, plan: RunPlan | None, costs: Costs, steps: int, width: int = 1
    ) -> list[RowResult]:
        batch = self._pack(requests, rows, MAX_TOKENS_PER_RUN, width, plan)
        arguments = self.model, self.drafter, self.device_state, batch, costs, np.int32(steps)
        self._device_state, batch = run_decode(*arguments)
        return unpack(requests, batch, self._sources)

    def _constrained_step(
        self, requests: Sequence[Request], rows: int, costs: Costs, width: int = 1
    ) -> list[RowResult]:
        """One step in two programs, as only the host knows what a grammar allows."""
        models, batch = (self.model, self.drafter), self._pack(requests, rows, MAX_TOKENS_PER_RUN, width)
        nodes = costs.tree_nodes(rows)
        # A drafter that reads the target's hidden states cannot go on from tokens that the target has yet to see.
        forced = forced_tokens(requests, rows, nodes, self._mask_words, most=0 if self.drafter.taps else nodes)
        self._device_state, batch, proposed = run_propose(*models, self.device_state, batch, costs, forced)
        fitted = fit_trees(requests, forced, proposed, self._mask_words, len(self.drafter.sources))
        self._device_state, batch = run_verify(*models, self.device_state, batch, costs, forced, proposed, fitted)
        return unpack(requests, batch, self._sources)

    def _pack(
        self, requests: Sequence[Request], rows: int, window: int, width: int, plan: RunPlan | None = None
    ) -> Batch:
        width = widths_up_to(max(map(run_limit, requests), default=width), self._context_length)[-1]
        return pack(requests, BatchShape(rows, width, window, self.model.config.vocab_size), self._padding, plan)
