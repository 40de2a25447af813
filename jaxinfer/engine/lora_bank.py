"""The LoRA adapters that an engine serves. They are padded to one shape, so that changing them compiles nothing."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.defaults import DEFAULT_LORA_RANK
from jaxinfer.engine.replicas import on_replica
from jaxinfer.errors import ModelError, RequestError, check_count
from jaxinfer.host import format_bytes
from jaxinfer.memory import free_memory
from jaxinfer.models.latent_up import JOINED
from jaxinfer.models.lora import Adapters, Lora, adaptable_specs, segment_ends, stacked_factors, stacked_spans
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import check_readable

Name = str | None  # None is the default adapter, which serves the requests that name no other


@dataclass
class ServedLora:
    """An adapter's index in the bank. Requests hold this object, so they see when the adapter's weights change."""

    name: Name
    bank_index: int
    digest: bytes = b""  # of its weights, which keeps its cached prefixes apart from all others
    changes_tower: bool = False
    is_removed: bool = False


@dataclass(frozen=True)
class LoraCapacity:
    """The room in a bank. The head's factors are large, so matrices outside the layers have room only `with_outer`."""

    slots: int
    rank: int
    with_outer: bool

    @classmethod
    def for_adapters(cls, adapters: Mapping[Name, Lora], max_loras: int | None, max_rank: int | None) -> "LoraCapacity":
        for name, value in (("max_loras", max_loras), ("max_lora_rank", max_rank)):
            if value is not None:
                check_count(name, value, 1, error=ModelError)
        slots = max_loras + (None in adapters) if max_loras else len(adapters)
        highest_rank = max((lora.rank for lora in adapters.values()), default=DEFAULT_LORA_RANK)
        with_outer = any(target.spec.layer is None for lora in adapters.values() for target, _ in lora.scales)
        return cls(slots, max_rank or highest_rank, with_outer)


class LoraBank:
    """Preallocated factors on the devices, with a slot for each adapter."""

    def __init__(self, model: Model, capacity: LoraCapacity) -> None:
        self.count = capacity.slots
        self.rank = capacity.rank
        self._config = model.config
        self._placement = model.placement.replicated
        self._served: dict[Name, ServedLora] = {}
        self._route = model.route
        self._dtype = model.dtype
        specs = adaptable_specs(model.config) if self.count else ()
        empty = {spec: self._padded(spec) for spec in specs if spec.layer is not None or capacity.with_outer}
        needed = (self.count + 1) * sum(factor.nbytes for pair in empty.values() for factor in pair)
        if needed > (free := free_memory(model.placement.local_devices)):
            raise ModelError(
                f"{self.count} adapters of rank {self.rank} need {format_bytes(needed)}, and {format_bytes(free)} are "
                "free; lower max_loras or max_lora_rank"
            )
        self._factors = {spec: self._allocate(spec, factors) for spec, factors in empty.items()}
        for spec, factors in empty.items():  # compiles the writes, so that adding an adapter does not
            self._write(spec, 0, factors)
        self._share_with_replicas()

    def adapters_on(self, mesh: Mesh | None) -> Adapters:
        """Returns the adapters' arrays on `mesh`, which is the model's own mesh or the mesh of one replica."""
        return self._on_devices[mesh]

    @property
    def names(self) -> list[str]:
        return [name for name in list(self._served) if name is not None]

    def find(self, name: Name) -> ServedLora | None:
        served = self._served.get(name)
        if served is None and name is not None:
            raise RequestError(f"there is no adapter {name!r:.80}; this LLM has {self.names or 'none'}")
        return served

    def put(self, name: Name, lora: Lora) -> None:
        """Adds an adapter, or replaces the adapter of that name. An adapter that is refused changes nothing.

        No run may be under way, as the bank's arrays are donated.
        """
        self._check(name, lora)
        stacked = stacked_factors(lora, np)
        spans = stacked_spans(lora)
        if not all(np.isfinite(factor).all() for pair in stacked.values() for factor in pair):
            raise ModelError(f"{_describe(name)} has weights that are NaN or infinite")
        free_slots = set(range(self.count)) - {served.bank_index for served in self._served.values()}
        served = self._served.get(name) or ServedLora(name, min(free_slots))
        digest = hashlib.sha256()
        try:
            for spec in self._factors:
                padded = self._padded(spec, stacked.get(spec))
                self._write(spec, served.bank_index, padded, spans.get(spec))
                if spec in stacked or spec.layer is not None:  # stored snapshots are filed by this digest
                    digest.update(padded.a.tobytes() + padded.b.tobytes())
        finally:
            self._share_with_replicas()
        served.digest = digest.digest()
        served.changes_tower = lora.changes_tower
        self._served[name] = served

    def remove(self, name: str) -> None:
        if name not in self.names:
            raise ModelError(f"there is no adapter {name!r:.80}; this LLM has {self.names or 'none'}")
        self._served.pop(name).is_removed = True

    def _check(self, name: Name, lora: Lora) -> None:
        check_readable(lora, "the adapter's factors")
        lora.check_fits(self._config)
        if lora.rank > self.rank:
            raise ModelError(f"{_describe(name)} has rank {lora.rank}, and max_lora_rank is {self.rank}")
        if name not in self._served and len(self._served) == self.count:
            reuse = f", or remove one of {self.names}" if self.names else ""
            raise ModelError(f"max_loras is {len(self.names)}, so {name!r} does not fit; raise it{reuse}")
        if outer := [target.module for target, _ in lora.scales if target.spec not in self._factors]:
            raise ModelError(f"{_describe(name)} changes {outer[0]}, which has room only if one of `loras` does too")

    def _padded(self, spec: WeightSpec, factors: Factors | None = None) -> Factors:
        """One slot's factors for a matrix, [1, ...], on the host."""
        width = self.rank * len(spec.segments)
        dtype = np.dtype("float32" if spec.exact else self._dtype)
        a = np.zeros((1, width, spec.shape[1]), dtype)
        b = np.zeros((1, spec.shape[0], width), dtype)
        if factors:
            a[0, : len(factors.a)] = factors.a
            b[0, :, : len(factors.a)] = factors.b
        return Factors(a, b)

    def _packed(self, spec: WeightSpec, factors: Factors, spans: np.ndarray | None) -> Factors | PackedFactors:
        if spec.field == JOINED:  # `Route.add_lora` never sees it
            return factors
        all_spans = np.zeros((len(factors.a), len(spec.segments), 2), np.int32)
        all_spans[:] = 0 if spans is None else spans
        return self._route.pack_factors(factors, all_spans, segment_ends(spec))

    def _allocate(self, spec: WeightSpec, slot: Factors) -> Any:
        slots = Factors(*(np.repeat(factor, self.count, axis=0) for factor in slot))
        return self._upload(self._packed(spec, slots, None))

    def _upload(self, factors: Factors | PackedFactors) -> Any:
        packed = jax.tree.map(np.ascontiguousarray, factors)
        return self._placement.assemble(jax.device_put(packed, device) for device in self._placement.local_shards())

    def _write(self, spec: WeightSpec, index: int, factors: Factors, spans: np.ndarray | None = None) -> None:
        slot = self._upload(self._packed(spec, factors, spans))
        self._factors[spec] = _with_slot(self._factors[spec], slot, np.int32(index))

    def _share_with_replicas(self) -> None:
        adapters = Adapters.of(self._config, self._factors)
        replicas: dict[Mesh | None, Adapters] = {
            mesh: on_replica(adapters, mesh) for mesh in self._placement.replica_meshes()
        }
        self._on_devices = {self._placement.mesh: adapters, **replicas}


@functools.partial(jax.jit, donate_argnames="bank")
def _with_slot(bank: Any, slot: Any, index: Array) -> Any:
    def write(field: str) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(getattr(bank, field), getattr(slot, field), index, axis=0)

    return bank._replace(**{field: write(field) for field in bank._fields if field != "segment_ends"})


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError(f"an adapter's name must be text, not {name!r:.80}")


def _describe(name: Name) -> str:
    return "the adapter" if name is None else f"the adapter {name!r}"
