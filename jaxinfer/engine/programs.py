"""The engine's compiled programs. On a mesh, each device runs them on its share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxinfer.cache import transfer
from jaxinfer.cache.layers import Cache, CacheLayout, Pools
from jaxinfer.decode import loop
from jaxinfer.decode.costs import Costs
from jaxinfer.decode.drafter import Drafter, DraftState
from jaxinfer.engine.batch import Batch
from jaxinfer.engine.request import Notes
from jaxinfer.engine.shelf import shelf
from jaxinfer.models.model import Model
from jaxinfer.ops.placement import WHOLE, Placement
from jaxinfer.ops.route import Route


class Resident(NamedTuple):
    """What stays on the device between runs. Each run takes it over, and hands it back."""

    pools: list[Any]  # the target's, then a draft model's
    draft: Any  # `DraftState.shared`


def models_of(model: Model, drafter: Drafter) -> list[Model]:
    """Those that have pools."""
    return [one for one in (model, drafter.small_model()) if one]


# Under jit, each leaf gets a buffer of its own, which a run can then take over. For `kind`, see `Drafter`.
@functools.partial(jax.jit, static_argnames=["kind", "pages", "slots"])
def new_resident(kind: type[Drafter], model: Model, drafter: Drafter, pages: int, slots: int) -> Resident:
    def allocate(model: Model, drafter: Drafter) -> Resident:
        pools = [one.cache_layout.allocate(one.route, pages, slots) for one in models_of(model, drafter)]
        return Resident(pools, kind.new_shared(drafter, model))

    return model.on_each_device(allocate, WHOLE, outputs=_shares(model, drafter))(drafter)


def run_prefill(model: Model, drafter: Drafter, resident: Resident, batch: Batch, chunk: int) -> tuple[Resident, Batch]:
    return shelf.run(prefill_program, model, drafter, resident, batch, chunk=chunk)


def run_decode(model: Model, drafter: Drafter, *rest: Any) -> tuple[Resident, Batch]:
    return shelf.run(decode_program(model, drafter), model, drafter, *rest)


@functools.partial(jax.jit, static_argnames="chunk", donate_argnames="resident")
def prefill_program(
    model: Model, drafter: Drafter, resident: Resident, batch: Batch, chunk: int
) -> tuple[Resident, Batch]:
    return _run(functools.partial(loop.prefill, chunk=chunk), model, drafter, resident, batch)


def decode_program(model: Model, drafter: Drafter) -> Any:
    return loop.jit_loop(_decode, model, drafter, donated="resident")


def _decode(
    model: Model, drafter: Drafter, resident: Resident, batch: Batch, costs: Costs, steps: Array
) -> tuple[Resident, Batch]:
    return _run(loop.decode, model, drafter, resident, batch, costs=costs, max_steps=steps)


def _run(
    work: Callable[..., loop.State], model: Model, drafter: Drafter, resident: Resident, batch: Batch, **rest: Any
) -> tuple[Resident, Batch]:
    def program(model: Model, drafter: Drafter, resident: Resident, batch: Batch, rest: Any) -> tuple[Resident, Batch]:
        places, small = (batch.sequences.page_table, batch.slots), drafter.small_model()
        cache = Cache(model.cache_layout, resident.pools[0], *places, batch.cached)
        draft_cache = Cache(small.cache_layout, resident.pools[1], *places, batch.draft_cached) if small else None
        draft = DraftState(resident.draft, batch.notes.draft, cache=draft_cache)
        state = work(model, drafter, state=loop.State(batch.sequences, cache, draft, batch.notes.ledger), **rest)
        caches, notes = [one for one in (state.cache, state.draft.cache) if one], Notes(state.draft.rows, state.ledger)
        batch = Batch(state.sequences, caches[0].lengths, caches[-1].lengths, batch.slots, notes)
        return Resident([one.pools for one in caches], state.draft.shared), batch

    own = _shares(model, drafter)
    return model.on_each_device(program, WHOLE, own, WHOLE, WHOLE, outputs=(own, WHOLE))(drafter, resident, batch, rest)


def _shares(model: Model, drafter: Drafter) -> Resident:
    return Resident([one.placement.split for one in models_of(model, drafter)], WHOLE)


class Site(NamedTuple):
    """All that a copy needs to know of a model."""

    route: Route
    layout: CacheLayout
    placement: Placement

    @classmethod
    def of(cls, model: Model) -> "Site":
        return cls(model.route, model.cache_layout, model.placement)


@functools.partial(jax.jit, static_argnames=["site", "unit"])
def copy_out(site: Site, unit: transfer.Unit, pools: Pools, place: Array) -> Pools:
    program, split = functools.partial(transfer.copy_out, site.route, site.layout, unit), site.placement.split
    return site.placement.each(program, (split, WHOLE), split)(pools, place)


@functools.partial(jax.jit, static_argnames=["site", "unit"], donate_argnames="pools")
def copy_in(site: Site, unit: transfer.Unit, pools: Pools, place: Array, content: Pools) -> Pools:
    program, split = functools.partial(transfer.copy_in, site.route, site.layout, unit), site.placement.split
    return site.placement.each(program, (split, WHOLE, split), split)(pools, place, content)
