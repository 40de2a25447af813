"""What one step of the loop costs for a tree of a given size, and what the memory bus would allow."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.paged import PagedCache
from jaxinfer.decode.loop import State, decode
from jaxinfer.decode.sequences import Penalties, Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.models.decoder import Model
from jaxinfer.ops.device import host_buffer, to_device
from jaxinfer.ops.route import Route
from jaxinfer.ops.sampling import SamplingRule

_decode = jax.jit(decode, donate_argnames="state")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FullTree:
    """Drafts a binary tree of arbitrary tokens, with every node live."""

    nodes: int = field(metadata={"static": True})

    def propose(self, sequences: Sequences) -> Tree:
        index = jnp.broadcast_to(jnp.arange(self.nodes, dtype=jnp.int32), (len(sequences.lengths), self.nodes))
        return Tree(index.at[:, 0].set(sequences.last_tokens), jnp.maximum(index - 1, 0) // 2, index >= 0)

    def observe(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> Self:
        return self


def time_steps(model: Model, sizes: Sequence[int], *, context: int, steps: int, rounds: int) -> dict[int, float]:
    """Median seconds a greedy step, head and verification included, after `context` cached tokens.

    The sizes take turns, so that a machine whose speed drifts treats them alike.
    """
    model = replace(model, end_tokens=())
    width = context + 1 + steps * max(sizes).bit_length()
    cache = PagedCache.empty(model.pool_layout, 1, width)
    seconds: dict[int, list[float]] = {nodes: [] for nodes in sizes}
    for _ in range(rounds + 1):  # the first compiles
        for nodes in sizes:
            cache = replace(cache, lengths=jnp.array([context], jnp.int32))
            state = jax.block_until_ready(State(greedy_row(context + 1, width), cache, FullTree(nodes)))
            started = time.perf_counter()
            state = jax.block_until_ready(_decode(model, state, steps))
            seconds[nodes].append((time.perf_counter() - started) / steps)
            if state.sequences.steps[0] != steps:
                raise RuntimeError(f"the loop ended after {state.sequences.steps[0]} of {steps} steps")
            cache = state.cache
    return {nodes: statistics.median(times[1:]) for nodes, times in seconds.items()}


def bytes_per_step(model: Model) -> int:
    """The weights that a step reads whole: all but an embedding that is not also the head."""
    read = model.params.layers, model.params.final_norm, model.head
    return sum(leaf.nbytes for leaf in jax.tree.leaves(read))


def measure_bandwidth(route: Route, size: int) -> float:
    """The best bytes/s at which a sum, or the route's own matmul, reads `size` bytes (at most 1 GiB)."""
    ones = host_buffer((max(1, min(size, 1 << 30) // 4096), 1024), np.float32)
    ones[...] = 1
    matrix, vector, live = to_device(ones), jnp.ones((1, 1024), jnp.float32), jnp.ones(1, bool)
    readers = jax.jit(jnp.sum), jax.jit(lambda matrix: route.linear(vector, matrix, live))
    return matrix.nbytes / min(_best_seconds(read, matrix) for read in readers)


def _best_seconds(read: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        jax.block_until_ready([read(matrix) for _ in range(4)])  # several, to hide the cost of a launch
        times.append((time.perf_counter() - started) / 4)
    return min(times)


def greedy_row(length: int, width: int) -> Sequences:
    def ints(value: int) -> jax.Array:
        return jnp.full(1, value, jnp.int32)

    def floats(value: float) -> jax.Array:
        return jnp.full(1, value, jnp.float32)

    rule = SamplingRule(floats(0), ints(0), floats(1), floats(0), jnp.zeros((1, 2), jnp.uint32))
    tokens, logprobs = jnp.zeros((1, width), jnp.int32), jnp.zeros((1, width), jnp.float32)
    penalties = Penalties(floats(1), floats(0), floats(0))
    return Sequences(tokens, logprobs, ints(length), ints(length), ints(width + 1), ints(0), ints(0), rule, penalties)
