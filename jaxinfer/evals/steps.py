"""What one step of the loop costs for a tree of a given size, and what the memory bus would allow."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.costs import MAX_NODES, Costs
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import State, decode
from jaxinfer.decode.sequences import Sequences
from jaxinfer.draft.model import ModelDrafter
from jaxinfer.models.decoder import Model
from jaxinfer.ops.memory import host_buffer, to_device
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows

_decode = jax.jit(decode, donate_argnames="state")
_prefill_drafter = jax.jit(lambda drafter, *arguments: drafter.prefill(*arguments), static_argnums=3)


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
    seconds: dict[int, list[float]] = {nodes: [] for nodes in sizes}
    for _ in range(rounds + 1):  # the first compiles
        for nodes in sizes:
            free = Costs(np.ones(nodes + 1), np.zeros(nodes + 1))
            seconds[nodes].append(_run_steps(model, FullTree(nodes), free, context, steps)[0])
    return {nodes: statistics.median(times[1:]) for nodes, times in seconds.items()}


def time_drafted_steps(target: Model, small: Model, *, context: int, steps: int) -> tuple[float, float]:
    """Seconds a step with a draft model whose passes are priced at next to nothing, and the passes in a step."""
    unit = 2.0**-10
    costs = Costs(np.ones(MAX_NODES + 1), np.full(MAX_NODES + 1, unit))
    runs = [_run_steps(target, ModelDrafter(small), costs, context, steps) for _ in range(4)][1:]
    return statistics.median(seconds for seconds, _ in runs), float(runs[0][1].ledger.draft_s[0]) / unit / steps


def _run_steps(model: Model, drafter: Drafter, costs: Costs, context: int, steps: int) -> tuple[float, State]:
    tokens = jnp.zeros((1, context + 2 + MAX_NODES * steps), jnp.int32)
    tokens = tokens.at[0, : context + 1].set(jnp.arange(context + 1) % model.token_count)  # no repeats to copy
    state = State.alone(model, drafter, Sequences.greedy(tokens, jnp.full(1, context + 1, jnp.int32)))
    state = state._replace(
        cache=replace(state.cache, lengths=state.cache.lengths + context),
        draft=_prefill_drafter(drafter, state.draft, state.sequences, context),
        ledger=state.ledger._replace(hits=state.ledger.hits + 1e9),  # so that trust outlasts the misses
    )
    jax.block_until_ready(state)
    started = time.perf_counter()
    state = jax.block_until_ready(_decode(replace(model, end_tokens=()), drafter, costs, state, steps))
    seconds = (time.perf_counter() - started) / steps
    if state.sequences.steps[0] != steps:
        raise RuntimeError(f"the loop ended after {state.sequences.steps[0]} of {steps} steps")
    return seconds, state


def bytes_per_step(model: Model) -> int:
    """The weights that a step reads whole: all but an embedding that is not also the head."""
    read = model.params.layers, model.params.final_norm, model.head
    return sum(leaf.nbytes for leaf in jax.tree.leaves(read))


def measure_bandwidth(route: Route, size: int) -> float:
    """The best bytes/s at which a sum, or the route's own matmul, reads `size` bytes (at most 1 GiB)."""
    ones = host_buffer((max(1, min(size, 1 << 30) // 4096), 1024), np.float32)
    ones[...] = 1
    matrix, vector, live = to_device(ones), jnp.ones((1, 1024), jnp.float32), jnp.ones(1, bool)
    readers = jax.jit(jnp.sum), jax.jit(lambda matrix: route.linear(Rows(vector, live), matrix))
    return matrix.nbytes / min(best_seconds(functools.partial(read, matrix)) for read in readers)


def best_seconds(run: Callable[[], jax.Array]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        jax.block_until_ready([run() for _ in range(4)])  # several, to hide the cost of a launch
        times.append((time.perf_counter() - started) / 4)
    return min(times)
