"""The interface of every back end, and its default implementation in plain JAX."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.reference import attention, blockwise, delta, layers, sampling, sparse
from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.backends.traits import RouteTraits
from jaxinfer.quant.arrays import Quantized

# Calls a kernel of `pallas_kernels.mosaic.lookup` for the route's card: (kernel, *arrays, **options). It is hashable.
LookupKernels = Callable[..., Any]


@dataclass(frozen=True)
class Route:
    """A back end: every operation that the engine runs.

    This base class is the `xla` route. The other routes override its methods.

    Activations are float32 between operations. `live` marks the rows whose results matter: a route may skip the other
    rows, and then returns arbitrary values for them.
    """

    @property
    def name(self) -> str:
        return "xla"

    @property
    def kernels(self) -> tuple[str, ...]:
        """The names of the kernels in use, for a route that chooses among several."""
        return ()

    @property
    def description(self) -> str:
        return f"{self.name} ({', '.join(self.kernels)})" if self.kernels else self.name

    @property
    def arithmetic(self) -> str:
        """An identifier of the route's numerics. Two routes share it only if they round identically."""
        return self.name

    @property
    def traits(self) -> RouteTraits:
        return RouteTraits()

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row gets the same bits in any batch, tree or chunk."""
        return False

    @property
    def gates_outputs(self) -> bool:
        """Whether to fuse an MLP's gated activation into the matmul before it, and not into the matmul after it."""
        return False

    @property
    def has_checks(self) -> bool:
        """Whether the route checks each kernel on the device before the kernel's first use."""
        return False

    def start_checks(self, trace: Callable[["Route"], object]) -> None:
        """Starts in the background whatever slow checks `for_program` will need for that trace."""

    def wait_before_allocating(self) -> None:
        """Blocks until the caller can allocate device memory without starving the checks of `start_checks`."""

    def for_program(self, trace: Callable[["Route"], object]) -> "Route":
        """Returns this route with a kernel chosen for each operation of a program.

        `trace` takes a route, and traces the program on that route.
        """
        return self

    def for_adapters(self) -> "Route":
        """Returns this route set up for LoRA, whose delta is added between a matmul and the gated activation."""
        return self

    def loop_options(self, loop: object) -> tuple[tuple[str, Any], ...]:
        """XLA's compiler options for the decoding loop with that key."""
        return ()

    def pool_dtype(self, dtype: str) -> str:
        """Returns the dtype in which to store a KV cache of `dtype`.

        bfloat16 is stored as uint16, because on a CPU XLA converts a whole bfloat16 array to access any part of it.
        """
        return "uint16" if dtype == "bfloat16" else dtype

    def addressable_pages(self, pages: int, page_bytes: int) -> int:
        """Rounds `pages` up to the nearest size of an 8-bit pool that this route's kernels can index."""
        return pages

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocates a pool, most of which may never be touched."""
        return jnp.zeros(shape, dtype)

    def prepare(self, rows: MatmulInput) -> Array:
        """Applies the norm or the gate alone, where no matmul follows."""
        return rows.inputs()

    def layer_norm(self, x: Array, offset: Array, norm: layers.LayerNorm, epsilon: float, live: Array) -> Array:
        """Norms the rows of x + offset. The offset, [width], is the bias of the matmul before the norm."""
        return norm(x + offset, epsilon)

    def activate(self, x: Array, bias: Array, activation: str, live: Array) -> Array:
        """Applies the function of that name in `ACTIVATIONS` to x + bias."""
        return layers.ACTIVATIONS[activation](x + bias)

    def segment_sum(self, x: Array, segments: Array, count: int) -> Array:
        """[rows, width] -> [count, width]. A row whose segment is -1 is left out."""
        return jax.ops.segment_sum(x, segments, count)

    def linear(self, rows: MatmulInput, weight: Array) -> Array:
        """[rows, inputs] x [outputs, inputs] -> [rows, outputs]."""
        precision = "highest" if weight.dtype == jnp.float32 else None
        x = rows.inputs().astype(weight.dtype)
        y = jnp.einsum("ri,oi->ro", x, weight, precision=precision, preferred_element_type=jnp.float32)
        return rows.finish(y)

    def take_rows(self, table: Array, rows: Array) -> Array:
        return table[rows]

    def pack(self, weight: Quantized) -> Quantized:
        """Converts a weight on the host to the layout that this route's kernels read."""
        return weight

    def unpack(self, weight: Quantized) -> Quantized:
        """Undoes `pack`."""
        return weight

    def select_rows(self, weight: Quantized, rows: Array) -> Quantized:
        """Returns the given rows of a packed weight, in the unpacked layout."""
        return weight.select_rows(rows)

    def quantized_linear(self, rows: MatmulInput, weight: Quantized, dtype: DTypeLike) -> Array:
        """`linear` with a packed weight. `dtype` is the model's, which the inputs may be rounded to."""
        return self.linear(rows, weight.dequantize().astype(dtype))

    def pick_experts(self, logits: Array, picks: int, normalized: bool, live: Array) -> layers.ExpertPicks:
        return layers.pick(logits, picks, normalized, live)

    def grouped_linear(
        self, rows: MatmulInput, picks: layers.ExpertPicks, weight: Array | Quantized, dtype: DTypeLike
    ) -> Array:
        """Multiplies each row by the matrices of its picked experts. Returns [rows * picks, outputs].

        `weight` holds the experts' matrices one after another, and only the picked experts' matrices are read. `rows.x`
        has one input for each row, or one input for each pick of each row.
        """
        outputs = weight.shape[0] // picks.num_experts
        if picks.picks_all:
            matrices = weight.dequantize().astype(dtype) if isinstance(weight, Quantized) else weight
            return layers.every_expert(rows.inputs(), picks, matrices.reshape(picks.num_experts, outputs, -1))

        def multiply(expert: Array, x: Array) -> Array:
            expert_rows = expert * outputs + jnp.arange(outputs)
            inputs = MatmulInput(x, picks.experts[:, 0] >= 0)
            if isinstance(weight, Quantized):
                return self.quantized_linear(inputs, self.select_rows(weight, expert_rows), dtype)
            return self.linear(inputs, self.take_rows(weight, expert_rows))

        return layers.each_expert(rows.inputs(), picks, outputs, multiply)

    def mix_experts(self, outputs: Array, picks: layers.ExpertPicks, start: Array) -> Array:
        """Adds each row's weighted sum of its experts' `outputs`, [rows * picks, width], to `start`, [rows, width]."""
        return start + layers.mix(outputs, picks)

    def pack_factors(self, factors: Factors, spans: np.ndarray, segment_ends: np.ndarray) -> Factors | PackedFactors:
        """Converts several adapters' factors, on the host, to this route's layout.

        `PackedFactors` explains `spans` and `segment_ends`.
        """
        return factors

    def add_lora(self, y: Array, rows: MatmulInput, factors: Factors | PackedFactors, indices: Array | None) -> Array:
        """Adds the LoRA delta to y, which is the base matmul's result for `rows`. `rows` must have no residual.

        `indices` is each row's adapter, or -1 for none. `indices` is None if a single adapter applies to all the rows.
        """
        assert isinstance(factors, Factors), "only the route that packed them can read them"
        a, b = (factor.reshape(-1, factor.shape[-1]) for factor in factors)
        if indices is None:
            return self.linear(MatmulInput(self.linear(rows, a), rows.live, residual=y), b)
        # Reuses the MoE matmul, with each adapter as an expert.
        in_use = rows.live & (indices >= 0)
        picks = layers.ExpertPicks(jnp.where(in_use, indices, -1)[:, None], jnp.ones((len(in_use), 1)), len(factors.a))
        low_rank = MatmulInput(self.grouped_linear(rows, picks, a, a.dtype), in_use)
        return jnp.where(in_use[:, None], y + self.grouped_linear(low_rank, picks, b, b.dtype), y)

    def split_heads(
        self, qkv: Array, kv_heads: int, rope_inputs: layers.RopeInputs, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        """Splits [rows, heads + 2 * kv_heads, head_size] into queries, keys and values, with any QK norm and RoPE.

        A route may already round the keys and values for a pool of `dtype`.
        """
        return layers.split_heads(qkv, kv_heads, rope_inputs)

    def sequence_attention(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        positions: Array,
        scoring: attention.AttentionOptions,
        *,
        causal: bool,
        dtype: str,
    ) -> Array:
        """Attention with no cache, on [batch, length, heads, head_size]. Returns float32 of the queries' shape.

        A row may hold several sequences, one after another. `positions` counts from 0 in each sequence, and is negative
        for padding. `dtype` is the model's, which the inputs may be rounded to.
        """
        return blockwise.sequence_attention(queries, keys, values, positions, scoring, causal)

    def stacked_attention(self, qkv: Array, positions: Array, scoring: attention.AttentionOptions, dtype: str) -> Array:
        """`sequence_attention` in both directions, on [batch, length, 3 * heads, head_size] as one matmul gives it."""
        queries, keys, values = jnp.split(qkv, 3, axis=2)
        return self.sequence_attention(queries, keys, values, positions, scoring, causal=False, dtype=dtype)

    def index_products(self, queries: Array, keys: Array, live: Array) -> Array:
        """[batch, nodes, heads, size] x [batch, keys, size] -> [batch, nodes, heads, keys], in the keys' dtype.

        On a batch-invariant route, a product does not depend on the number of keys either.
        """
        precision = "highest" if keys.dtype == jnp.float32 else None
        queries = queries.astype(keys.dtype)
        return jnp.einsum("bnhd,bkd->bnhk", queries, keys, precision=precision, preferred_element_type=jnp.float32)

    def _index_products_by_experts(self, queries: Array, keys: Array, live: Array) -> Array:
        """`index_products` by `grouped_linear`, with each sequence's keys as an expert."""
        batch, nodes, heads, size = queries.shape
        sequences = jnp.where(live, jnp.arange(batch, dtype=jnp.int32)[:, None], -1).repeat(heads).reshape(-1, 1)
        picks = layers.ExpertPicks(sequences, jnp.ones(sequences.shape), batch)
        rows = MatmulInput(queries.reshape(-1, size), sequences[:, 0] >= 0)
        return self.grouped_linear(rows, picks, keys.reshape(-1, size), keys.dtype).reshape(batch, nodes, heads, -1)

    def sparse_attention(
        self, tree: attention.TreeInputs, past: attention.PagedInputs, selection: sparse.Selection, scale: float
    ) -> Array:
        """`attention` in which each node sees only the keys of its `selection`."""
        attend = functools.partial(self.attention, scoring=attention.AttentionOptions(scale))
        return sparse.attend_to_gathered(attend, tree, past, selection)

    def attention(
        self, tree: attention.TreeInputs, past: attention.PagedInputs, scoring: attention.AttentionOptions
    ) -> Array:
        return attention.paged_tree_attention(tree, past, scoring)

    def write_pages(self, pool: Array, entries: Array, addresses: Array) -> Array:
        return attention.write_pages(pool, entries, addresses)

    def convolve(self, inputs: Array, taps: Array, weights: Array, live: Array) -> Array:
        return delta.convolve(inputs, taps, weights)

    def delta_rule(
        self, tree: delta.DeltaInputs, states: delta.DeltaStates, layer: Array, *, mamba: bool = False
    ) -> tuple[Array, delta.DeltaSteps]:
        return delta.delta_rule(tree, states, layer, mamba)

    def advance_states(self, states: delta.DeltaStates, steps: delta.DeltaSteps, path: Array) -> Array:
        return delta.advance_states(states, steps, path)

    def lookup_kernels(self) -> LookupKernels | None:
        """Returns the function that calls the lookup kernels, or None if lookup is to run as plain JAX."""
        return None

    def sample(
        self,
        logits: Array,
        rule: sampling.SamplingRule,
        positions: Array,
        live: Array,
        plan: sampling.RunPlan | None = None,
        masks: Array | None = None,
    ) -> Array:
        """Picks a token at each node. `masks`, uint32 [batch, nodes, words], have a bit for each allowed token."""
        return sampling.sample(sampling.with_masks(logits, masks), rule, positions, plan)

    def summarize(self, logits: Array, count: int, live: Array) -> tuple[Array, Array]:
        """Returns each row's log-sum-exp and its `count` likeliest tokens, best first, for logits of [rows, vocab]."""
        return jax.nn.logsumexp(logits, axis=-1), jax.lax.top_k(logits, count)[1]
