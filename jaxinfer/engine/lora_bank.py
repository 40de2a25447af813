"""The LoRA adapters that an engine serves. They are padded to one shape, so that changing them compiles nothing."""

import hashlib
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.engine.replicas import on_replica
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.host import format_bytes
from jaxinfer.memory import free_memory
from jaxinfer.models.latent_up import JOINED
from jaxinfer.models.lora import Adapters, Lora, adaptable_specs, segment_ends, stacked_factors, stacked_spans
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import check_readable


@dataclass
class ServedLora:
    """An adapter's index in the bank. Requests hold this object, so they see when the adapter's weights change."""

    bank_index: int
    digest: bytes  # of its weights, which keeps its cached prefixes apart from all others
    changes_tower: bool = False


class LoraBank:
    """Preallocated factors for `count` adapters of up to that rank, on every adaptable matrix of the layers.

    The head's factors are large, so the matrices outside the layers get factors only `with_outer`.
    """

    def __init__(self, model: Model, count: int, rank: int, with_outer: bool) -> None:
        self.count = count
        self.rank = rank
        self._config = model.config
        self._placement = model.placement.replicated
        self._served: dict[str, ServedLora] = {}
        self._route = model.route
        self._on_host = {}
        self._spans = {}
        for spec in adaptable_specs(model.config) if count else ():
            if spec.layer is None and not with_outer:
                continue
            width = rank * len(spec.segments)
            dtype = np.dtype("float32" if spec.exact else model.dtype)
            shapes = (count, width, spec.shape[1]), (count, spec.shape[0], width)
            self._on_host[spec] = Factors(*(np.zeros(shape, dtype) for shape in shapes))
            self._spans[spec] = np.zeros((count, len(spec.segments), 2), np.int32)
        needed = sum(factor.nbytes for pair in self._on_host.values() for factor in pair)
        if 2 * needed > (free := free_memory(model.placement.local_devices)):  # an update holds two copies
            raise ModelError(
                f"{count} adapters of rank {rank} need {format_bytes(2 * needed)}, and {format_bytes(free)} are free; "
                "lower max_loras or max_lora_rank"
            )
        self._copy_to_devices()

    def adapters_on(self, mesh: Mesh | None) -> Adapters:
        """Returns the adapters' arrays on `mesh`, which is the model's own mesh or the mesh of one replica."""
        return self._on_devices[mesh]

    @property
    def names(self) -> list[str]:
        return list(self._served)

    def find(self, name: str) -> ServedLora:
        if name not in self._served:
            raise RequestError(f"there is no adapter {name!r:.80}; this LLM has {self.names or 'none'}")
        return self._served[name]

    def put(self, name: str, lora: Lora) -> None:
        """Adds an adapter, or replaces the adapter of that name. An adapter that is refused changes nothing."""
        self._check(name, lora)
        stacked = stacked_factors(lora, np)
        spans = stacked_spans(lora)
        if not all(np.isfinite(factor).all() for pair in stacked.values() for factor in pair):
            raise ModelError(f"the adapter {name!r} has weights that are NaN or infinite")
        served = self._served.get(name) or ServedLora(len(self._served), b"")
        digest = hashlib.sha256()
        for spec, bank_factors in self._on_host.items():
            a, b = (factor[served.bank_index] for factor in bank_factors)
            a[:] = 0
            b[:] = 0
            self._spans[spec][served.bank_index] = spans.get(spec, 0)
            if new_factors := stacked.get(spec):
                a[: len(new_factors.a)], b[:, : len(new_factors.a)] = new_factors
            if new_factors or spec.layer is not None:  # stored snapshots are filed by this digest
                digest.update(a.tobytes() + b.tobytes())
        self._copy_to_devices()
        served.digest = digest.digest()
        served.changes_tower = lora.changes_tower
        self._served[name] = served

    def _check(self, name: str, lora: Lora) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"an adapter's name must be text, not {name!r:.80}")
        check_readable(lora, "the adapter's factors")
        lora.check_fits(self._config)
        if lora.rank > self.rank:
            raise ModelError(f"the adapter {name!r} has rank {lora.rank}, and max_lora_rank is {self.rank}")
        if name not in self._served and len(self._served) == self.count:
            reuse = f", or reuse one of {self.names}" if self.names else ""
            raise ModelError(f"max_loras is {self.count}, so {name!r} does not fit; raise it{reuse}")
        if outer := [target.module for target, _ in lora.scales if target.spec not in self._on_host]:
            raise ModelError(f"the adapter {name!r} changes {outer[0]}, which has room only if one of `loras` does too")

    def _copy_to_devices(self) -> None:
        def pack(spec: WeightSpec, factors: Factors) -> Factors | PackedFactors:
            if spec.field == JOINED:  # `Route.add_lora` never sees it
                return factors
            return self._route.pack_factors(factors, self._spans[spec], segment_ends(spec))

        adapters = Adapters.of(self._config, {spec: pack(spec, factors) for spec, factors in self._on_host.items()})
        # Copied, since a CPU may go on reading the array that it is given. The method, unlike np.copy, gives C order.
        on_whole_mesh = self._placement.assemble(
            jax.device_put(jax.tree.map(np.ndarray.copy, adapters), device) for device in self._placement.local_shards()
        )
        replicas: dict[Mesh | None, Adapters] = {
            mesh: on_replica(on_whole_mesh, mesh) for mesh in self._placement.replica_meshes()
        }
        self._on_devices = {self._placement.mesh: on_whole_mesh, **replicas}
