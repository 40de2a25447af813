"""Runs requests on the device, and owns the state that stays there."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.layers import Pools
from jaxinfer.cache.transfer import Unit
from jaxinfer.decode.costs import Costs, tree_nodes
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.ledger import Ledger
from jaxinfer.draft.none import NoDrafter
from jaxinfer.engine.allowance import Allowance
from jaxinfer.engine.batch import (
    MAX_TOKENS_PER_RUN,
    Batch,
    Shape,
    pack,
    plan_for,
    rows_for,
    run_limit,
    unpack,
    widths_up_to,
)
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.programs import Resident, Site, copy_in, copy_out, models_of, new_resident, run_decode, run_prefill
from jaxinfer.engine.request import Notes, Request
from jaxinfer.engine.timing import measured_costs, measured_plain_step
from jaxinfer.models.model import Model
from jaxinfer.ops.sampling import RunPlan


class _Pricing(NamedTuple):
    """What steps cost for batches of one size."""

    costs: Costs
    allowance: Allowance | None  # if drafting could lose


class Runner:
    def __init__(self, model: Model, drafter: Drafter, pages: int, slots: int, context_length: int) -> None:
        self.model, self.drafter = model, drafter
        self.pages, self.slots, self._context_length = pages, slots, context_length
        self._sites = list(map(Site.of, self.models))
        self.chunks = model.route.prefill_chunks
        self._resident: Resident | None = self._allocate()
        self._blank_notes = Notes(jax.device_get(jax.tree.map(jnp.asarray, drafter.new_row())), Ledger.new_row())
        self._pricings: dict[int, _Pricing] = {}
        self._warm_plans: set[RunPlan] = set()

    @property
    def models(self) -> list[Model]:
        return models_of(self.model, self.drafter)

    @property
    def resident(self) -> Resident:
        if self._resident is None:
            self._resident = self._allocate()
        return self._resident

    def prefill(self, request: Request, tokens: int) -> None:
        """Takes in the next chunk of the request: the smallest that holds that many tokens, or else the largest."""
        self._prefill([request], next((size for size in self.chunks if size >= tokens), self.chunks[-1]))

    def decode(self, requests: Sequence[Request], steps: int) -> None:
        rows, plan = rows_for(len(requests)), self._plan_for(requests)
        costs, allowance = self._pricing(rows)
        if allowance is None:
            self._decode(requests, rows, plan, costs, steps)
        elif not any(one.params.speculative for one in requests):
            self._decode(requests, rows, plan, Costs.plain(rows, allowance.plain_step_s), steps)
        else:
            before = _progress(requests)
            costs = costs if allowance.may_draft else Costs.plain(rows, allowance.plain_step_s)
            self._decode(requests, rows, plan, costs, steps)
            allowance.book(*_progress(requests) - before)

    def warm_up(self, batch: int, tokens: int, expected: Sequence[SamplingParams]) -> None:
        """Compiles for up to `batch` requests at once, of up to that many tokens, by running batches of padding."""
        if self.model.route.branches_wait_for_host:
            self._warm_plans |= {plan_for([one]) for one in expected}
        plans = [None, *sorted(self._warm_plans, key=repr)]  # hosts must take them in one order
        if self.slots:
            self.copy_slot(0, 0)
        for width in widths_up_to(tokens, self._context_length):
            for chunk in self.chunks:
                self._prefill([], chunk, width)
            for rows in sorted({rows_for(count) for count in range(1, batch + 1)}):
                costs, allowance = self._pricing(rows)
                for plan, one in itertools.product(plans, (costs, Costs.plain(rows)) if allowance else (costs,)):
                    self._decode([], rows, plan, one, 0, width)

    def copy_out(self, index: int, unit: Unit, place: int) -> Pools:
        """From the pools of the model with that index."""
        return copy_out(self._sites[index], unit, self.resident.pools[index], np.int32(place))

    def shapes_of(self, index: int, unit: Unit) -> Pools:
        return copy_out.eval_shape(self._sites[index], unit, self.resident.pools[index], np.int32(0))

    def copy_in(self, index: int, unit: Unit, place: int, content: Pools) -> None:
        pools = self.resident.pools
        pools[index] = copy_in(self._sites[index], unit, pools[index], np.int32(place), content)

    def copy_slot(self, source: int, target: int) -> None:
        for index in range(len(self.models)):
            self.copy_in(index, "slot", target, self.copy_out(index, "slot", source))

    def release(self) -> None:
        """Frees the pools, or what an interrupted run left of them. The next run makes new ones."""
        resident, self._resident = self._resident, None
        for leaf in jax.tree.leaves(resident):
            leaf.delete()

    def _pricing(self, rows: int) -> _Pricing:
        """Measured on first use, unless there is no tree to size."""
        if rows not in self._pricings:
            if isinstance(self.drafter, NoDrafter) or tree_nodes(rows) == 1:
                self._pricings[rows] = _Pricing(Costs.plain(rows), None)
            else:
                costs = measured_costs(self.model, None if self.drafter.taps else self.drafter.small_model(), rows)
                # With experts, drafting may gain less than even skipping a tree's empty places costs.
                chancy = not self.model.route.skips_dead_rows or self.model.config.experts
                self._pricings[rows] = _Pricing(
                    costs, Allowance(measured_plain_step(self.model, rows)) if chancy else None
                )
        return self._pricings[rows]

    def _plan_for(self, requests: Sequence[Request]) -> RunPlan | None:
        """After a warm-up, requests that it did not expect take the program with no plan, and wait for no compiler."""
        if not self.model.route.branches_wait_for_host:
            return None
        plan = plan_for([one.params for one in requests])
        return plan if plan in self._warm_plans or not self._warm_plans else None

    def _allocate(self) -> Resident:
        return new_resident(type(self.drafter), self.model, self.drafter, self.pages, self.slots)

    def _prefill(self, requests: Sequence[Request], chunk: int, width: int = 1) -> None:
        batch = self._pack(requests, 1, chunk, width)
        self._resident, batch = run_prefill(self.model, self.drafter, self.resident, batch, chunk)
        unpack(requests, batch, ("target", *self.drafter.sources))

    def _decode(
        self, requests: Sequence[Request], rows: int, plan: RunPlan | None, costs: Costs, steps: int, width: int = 1
    ) -> None:
        batch = self._pack(requests, rows, MAX_TOKENS_PER_RUN, width, plan)
        self._resident, batch = run_decode(self.model, self.drafter, self.resident, batch, costs, np.int32(steps))
        unpack(requests, batch, ("target", *self.drafter.sources))

    def _pack(
        self, requests: Sequence[Request], rows: int, window: int, width: int, plan: RunPlan | None = None
    ) -> Batch:
        width = widths_up_to(max(map(run_limit, requests), default=width), self._context_length)[-1]
        return pack(requests, Shape(rows, width, window, self.model.config.vocab_size), self._blank_notes, plan)


def _progress(requests: Sequence[Request]) -> np.ndarray:
    """The average request's tokens, and its seconds of decoding."""
    each = [(len(one.tokens), float(one.notes.ledger.draft_s + one.notes.ledger.verify_s)) for one in requests]
    return np.mean(each, axis=0)
