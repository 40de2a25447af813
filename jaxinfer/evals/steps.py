"""What one step of the loop costs for a tree of a given size, and what the memory bus would allow."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.costs import Costs
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import State, decode
from jaxinfer.decode.sequences import Sequences
from jaxinfer.models.decoder import Model
from jaxinfer.ops.device import host_buffer, to_device
from jaxinfer.ops.route import Route

_decode = jax.jit(decode, donate_argnames="state")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FullTree(Drafter):
    """Drafts arbitrary tokens, and is sure of each."""

    nodes: int = field(metadata={"static": True})

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        index = jnp.broadcast_to(jnp.arange(self.nodes), (len(sequences.lengths), self.nodes))
        return Proposal(index, jnp.zeros_like(index), jnp.ones(index.shape)), state


def time_steps(model: Model, sizes: Sequence[int], *, context: int, steps: int, rounds: int) -> dict[int, float]:
    """Median seconds a greedy step, head and verification included, after `context` cached tokens.

    The sizes take turns, so that a machine whose speed drifts treats them alike.
    """
    model, width = replace(model, end_tokens=()), context + 2 + 2 * steps
    seconds: dict[int, list[float]] = {nodes: [] for nodes in sizes}
    for _ in range(rounds + 1):  # the first compiles
        for nodes in sizes:
            drafter, free = FullTree(nodes), Costs(np.ones(nodes + 1), np.zeros(nodes + 1))
            sequences = Sequences.greedy(jnp.zeros((1, width), jnp.int32), jnp.full(1, context + 1, jnp.int32))
            state = State.alone(model, drafter, sequences)
            state = state._replace(
                cache=replace(state.cache, lengths=state.cache.lengths + context),
                ledger=state.ledger._replace(hits=state.ledger.hits + 1e9),  # so that trust outlasts the misses
            )
            jax.block_until_ready(state)
            started = time.perf_counter()
            state = jax.block_until_ready(_decode(model, drafter, free, state, steps))
            seconds[nodes].append((time.perf_counter() - started) / steps)
            if state.sequences.steps[0] != steps:
                raise RuntimeError(f"the loop ended after {state.sequences.steps[0]} of {steps} steps")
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
