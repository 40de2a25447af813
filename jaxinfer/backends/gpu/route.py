"""The `pallas` route."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.gpu import autotune
from jaxinfer.backends.gpu.kernels import XLA, Card, Kernel, candidates
from jaxinfer.backends.gpu.operations import (
    Attention,
    Delta,
    Index,
    Lookup,
    Matmul,
    Norm,
    Operation,
    Rope,
    Sampling,
    Uncached,
)
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.backends.reference.attention import AttentionOptions, PagedInputs, TreeInputs
from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates, DeltaSteps
from jaxinfer.backends.reference.layers import ExpertPicks, LayerNorm, MatmulInput, RopeInputs
from jaxinfer.backends.route import LookupKernels, Route
from jaxinfer.backends.traits import GPU_TRAITS, RouteTraits
from jaxinfer.digests import digest
from jaxinfer.quant.arrays import Quantized
from pallas_kernels import has_triton

logger = logging.getLogger(__name__)

_ARITHMETIC_VERSION = 2  # of the Mosaic kernels; raise it whenever a kernel's rounding changes
_ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
}


@dataclass(frozen=True)
class PallasRoute(GpuRoute):
    """The back end for GPUs: it sends each operation to the kernel that was chosen for it.

    Before `for_program`, the route runs everything in XLA, unless `unchecked` names kernels to trust without a trial.
    """

    card: Card
    unchecked: tuple[str, ...] = ()
    chosen: tuple[tuple[Operation, Kernel, bool], ...] = ()  # the bool: whether the kernel proved batch invariant
    graphed: frozenset[str] = frozenset()  # digests of the loops that are one CUDA graph, control flow included
    has_adapters: bool = False

    @property
    def name(self) -> str:
        return "pallas-interpret" if self.card.interpret else "pallas"

    @property
    def kernels(self) -> tuple[str, ...]:
        if not self.chosen and not self.unchecked:
            return (XLA.name,)
        return tuple(sorted({kernel.name for _, kernel, _ in self.chosen}))

    @property
    def arithmetic(self) -> str:
        used = [(str(operation), str(kernel)) for operation, kernel, _ in self._choices_without_lookup]
        if not any(kernel.startswith("mosaic") for _, kernel in used):
            return self.name
        return f"{self.name} {digest((sorted(used), _ARITHMETIC_VERSION))}"

    @property
    def is_batch_invariant(self) -> bool:
        return bool(self.chosen) and all(same_bits for *_, same_bits in self._choices_without_lookup)

    @property
    def _choices_without_lookup(self) -> list[tuple[Operation, Kernel, bool]]:
        """The entries of `chosen` other than lookup's. Lookup only drafts, and a draft changes no result."""
        return [choice for choice in self.chosen if choice[0] != Lookup()]

    @property
    def gates_outputs(self) -> bool:
        return not self.has_adapters

    def for_adapters(self) -> "PallasRoute":
        return replace(self, has_adapters=True)

    @property
    def traits(self) -> RouteTraits:
        return replace(GPU_TRAITS, is_interpreted=self.card.interpret)

    @property
    def has_checks(self) -> bool:
        return not self.unchecked

    def start_checks(self, trace: Callable[[Route], object]) -> None:
        autotune.early_trials.start(operations_of(trace, self.card, has_adapters=self.has_adapters), self.card)

    def wait_before_allocating(self) -> None:
        autotune.early_trials.wait_for_memory()

    def for_program(self, trace: Callable[[Route], object]) -> "PallasRoute":
        needed = operations_of(trace, self.card, has_adapters=self.has_adapters)
        if self.unchecked:
            kernels = zip(needed, map(self.kernel_for, needed), strict=True)
            results = [TrialResult(kernel, same_bits=kernel.promises_same_bits(op)) for op, kernel in kernels]
            graphed = self.graphed
        else:
            autotune.early_trials.wait()
            results = autotune.choose_kernels(needed, self.card)
            graphed = frozenset(TrialResults.load(self.card).graphed)
        chosen = tuple((op, result.kernel, result.same_bits) for op, result in zip(needed, results, strict=True))
        return replace(self, chosen=chosen, graphed=graphed)

    def kernel_for(self, operation: Operation) -> Kernel:
        for known, kernel, _ in self.chosen:
            if known == operation:
                return kernel
        if self.unchecked:
            usable = candidates(operation, self.card, on_request=True)
            return next((kernel for kernel in usable if kernel.name in self.unchecked), XLA)
        return _choose_late(operation, self.card, self.is_batch_invariant) if self.chosen else XLA

    def _route_for(self, operation: Operation) -> GpuRoute:
        return self.kernel_for(operation).route(self.card)

    def loop_options(self, loop: object) -> tuple[tuple[str, Any], ...]:
        return tuple(_ONE_GRAPH.items()) if self.graphed and digest(loop) in self.graphed else ()

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def addressable_pages(self, pages: int, page_bytes: int) -> int:
        """Rounds a pool of 2 to 4 GiB up past 4 GiB, if a Triton kernel is in use.

        Triton indexes one-byte arrays of 2 to 4 GiB with signed 32-bit offsets, which overflow.
        """
        if not has_triton() or pages * page_bytes <= 2**31:
            return pages
        return max(pages, 2**32 // page_bytes + 1) if "triton" in (*self.kernels, *self.unchecked) else pages

    def prepare(self, rows: MatmulInput) -> Array:
        return rows.inputs() if rows.gain is None else self._route_for(Norm(rows.x.shape[1])).prepare(rows)

    def layer_norm(self, x: Array, offset: Array, norm: LayerNorm, epsilon: float, live: Array) -> Array:
        return self._route_for(Norm(x.shape[1], centred=True)).layer_norm(x, offset, norm, epsilon, live)

    def linear(self, rows: MatmulInput, weight: Array) -> Array:
        return self._route_for(Matmul.of(rows, weight, weight.dtype)).linear(rows, weight)

    def quantized_linear(self, rows: MatmulInput, weight: Quantized, dtype: DTypeLike) -> Array:
        return self._route_for(Matmul.of(rows, weight, dtype)).quantized_linear(rows, weight, dtype)

    def grouped_linear(
        self, rows: MatmulInput, picks: ExpertPicks, weight: Array | Quantized, dtype: DTypeLike
    ) -> Array:
        return self._route_for(Matmul.of(rows, weight, dtype, picks.num_experts)).grouped_linear(
            rows, picks, weight, dtype
        )

    def split_heads(
        self, qkv: Array, kv_heads: int, rope_inputs: RopeInputs, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        return self._route_for(Rope.of(qkv, kv_heads, rope_inputs, dtype)).split_heads(
            qkv, kv_heads, rope_inputs, live, dtype
        )

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: AttentionOptions) -> Array:
        return self._route_for(Attention.of(tree, past, scoring)).attention(tree, past, scoring)

    def index_products(self, queries: Array, keys: Array, live: Array) -> Array:
        *_, heads, size = queries.shape
        return self._route_for(Index(heads, size, keys.dtype.name)).index_products(queries, keys, live)

    def sequence_attention(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        positions: Array,
        scoring: AttentionOptions,
        *,
        causal: bool,
        dtype: str,
    ) -> Array:
        route = self._route_for(Uncached.of(queries, keys, scoring, causal, dtype))
        return route.sequence_attention(queries, keys, values, positions, scoring, causal=causal, dtype=dtype)

    def delta_rule(
        self, tree: DeltaInputs, states: DeltaStates, layer: Array, *, mamba: bool = False
    ) -> tuple[Array, DeltaSteps]:
        return self._route_for(Delta.of(states, tree.earlier, mamba)).delta_rule(tree, states, layer, mamba=mamba)

    def advance_states(self, states: DeltaStates, steps: DeltaSteps, path: Array) -> Array:
        return self._route_for(Delta.of(states, steps)).advance_states(states, steps, path)

    def lookup_kernels(self) -> LookupKernels | None:
        return self._route_for(Lookup()).lookup_kernels()

    def summarize(self, logits: Array, count: int, live: Array) -> tuple[Array, Array]:
        return self._route_for(Sampling(logits.shape[1])).summarize(logits, count, live)


@functools.cache
def _choose_late(operation: Operation, card: Card, is_expected_invariant: bool) -> Kernel:
    """Chooses the kernel for an operation that `for_program` did not see. Any trials that it needs run now."""
    [result] = autotune.choose_kernels([operation], card)
    if is_expected_invariant and not result.same_bits and operation != Lookup():
        logger.warning("%s runs on %s, so its results can depend on the batch", operation, result.kernel)
    return result.kernel


@dataclass(frozen=True, eq=False)
class _Recorder(PallasRoute):
    """A route that lists the operations that a traced program asks for."""

    seen: dict[Operation, None] = field(default_factory=dict, repr=False)

    # Each recorder equals only itself. Otherwise JAX would reuse an earlier trace, and nothing would be recorded.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def kernel_for(self, operation: Operation) -> Kernel:
        self.seen[operation] = None
        return XLA


def operations_of(trace: Callable[[Route], object], card: Card, *, has_adapters: bool = False) -> list[Operation]:
    """Calls `trace` with a recording route, and lists the operations that the traced program uses."""
    recorder = _Recorder(card, has_adapters=has_adapters)
    trace(recorder)
    return list(recorder.seen)
