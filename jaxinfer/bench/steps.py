"""What one step of the loop costs for a tree of a given size, and what the memory bus would allow."""

import functools
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.backends.route import Route
from jaxinfer.decode.budget import MAX_NODES, Budget, Costs
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import LoopState, decode, jit_loop
from jaxinfer.decode.sequences import Sequences
from jaxinfer.memory import host_buffer, to_device
from jaxinfer.models.model import Model
from jaxinfer.sharding import REPLICATED
from jaxinfer.spec.draft_model import ModelDrafter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FullTree(Drafter):
    """A drafter that always fills its tree with arbitrary tokens, for timing verification."""

    nodes: int = field(metadata={"static": True})
    stride: int = field(metadata={"static": True})  # between token ids, as close ids might pick the same experts

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        index = jnp.broadcast_to(jnp.arange(self.nodes), (len(sequences.lengths), self.nodes))
        return Proposal(index * self.stride, jnp.zeros_like(index), jnp.ones(index.shape)), state


def time_steps(model: Model, sizes: Sequence[int], *, context: int, steps: int, rounds: int) -> dict[int, float]:
    """The median seconds per greedy step for each tree size, after `context` cached tokens.

    A step includes the head and verification. The sizes take turns, so that a machine whose speed drifts treats them
    alike.
    """
    seconds: dict[int, list[float]] = {nodes: [] for nodes in sizes}
    for _ in range(rounds + 1):  # the first round compiles
        for nodes in sizes:
            seconds[nodes].append(_run_steps(model, *_full_tree_and_flat_costs(model, nodes), context, steps)[0])
    return {nodes: statistics.median(times[1:]) for nodes, times in seconds.items()}


def compile_steps(model: Model, sizes: Sequence[int], *, context: int, steps: int) -> None:
    """Compiles what `time_steps` will run. The model may hold shapes in place of weights."""
    for nodes in sizes:
        drafter, costs = _full_tree_and_flat_costs(model, nodes)
        start = _start.lower(model, drafter, context, steps, False)
        start.compile()
        loop = jit_loop(_decode, model, drafter, donated="state")
        loop.lower(model, drafter, costs, start.out_info, steps).compile()


def _full_tree_and_flat_costs(model: Model, nodes: int) -> tuple[Drafter, Costs]:
    """A drafter that fills a tree of `nodes`, and costs under which no node is worth pruning."""
    return FullTree(nodes, model.unpadded_vocab_size // nodes), Costs(np.ones(nodes + 1), np.zeros(nodes + 1))


def time_drafted_steps(target: Model, small: Model, *, context: int, steps: int) -> tuple[float, float]:
    """Returns the seconds per step with a draft model, and the draft passes per step.

    Draft passes are priced at next to nothing, so that the budget allows as many as it can.
    """
    pass_s = 2.0**-10
    costs = Costs(np.ones(MAX_NODES + 1), np.full(MAX_NODES + 1, pass_s))
    runs = [_run_steps(target, ModelDrafter(small), costs, context, steps) for _ in range(4)][1:]
    return statistics.median(seconds for seconds, _ in runs), float(runs[0][1].stats.draft_s[0]) / pass_s / steps


def try_loop(model: Model, drafter: Drafter) -> tuple[float, np.ndarray]:
    """Runs a few steps with top-k and top-p sampling. Returns the seconds per step, and the tokens."""
    costs = Costs(np.ones(17), np.full(17, 2.0**-10))
    runs = [_run_steps(model, drafter, costs, context=64, steps=8, sampled=True) for _ in range(4)][1:]
    return statistics.median(seconds for seconds, _ in runs), np.asarray(runs[0][1].sequences.tokens)


def _run_steps(
    model: Model, drafter: Drafter, costs: Costs, context: int, steps: int, sampled: bool = False
) -> tuple[float, LoopState]:
    state = jax.block_until_ready(_start(model, drafter, context, steps, sampled))
    run = jit_loop(_decode, model, drafter, donated="state")
    started = time.perf_counter()
    state = jax.block_until_ready(run(model, drafter, costs, state, steps))
    seconds = (time.perf_counter() - started) / steps
    if (taken := np.asarray(state.sequences.steps)[0]) != steps:
        raise RuntimeError(f"the loop ended after {taken} of {steps} steps")
    return seconds, state


@functools.partial(jax.jit, static_argnames=["context", "steps", "sampled"])
def _start(model: Model, drafter: Drafter, context: int, steps: int, sampled: bool) -> LoopState:
    def start(model: Model, drafter: Drafter) -> LoopState:
        tokens = jnp.zeros((1, context + 2 + MAX_NODES * steps), jnp.int32)
        tokens = tokens.at[0, : context + 1].set(
            jnp.arange(context + 1) % model.unpadded_vocab_size
        )  # no repeats to copy
        sequences = Sequences.greedy(tokens, jnp.full(1, context + 1, jnp.int32))
        if model.route.traits.branches_wait_for_host:
            sequences = sequences._replace(plan=RunPlan(sampled, sampled, sampled))
        if sampled:
            rule = sequences.rule
            rule = rule._replace(temperature=rule.temperature + 1, top_k=rule.top_k + 40, top_p=rule.top_p * 0.9)
            sequences = sequences.with_settings(rule=rule)
        state = LoopState.alone(model, drafter, sequences)
        return state._replace(
            cache=replace(state.cache, lengths=state.cache.lengths + context),
            draft=drafter.prefill(state.draft, state.sequences, context),
            stats=state.stats._replace(hits=state.stats.hits + 1e9),  # so that misses never lower `trust`
        )

    return model.on_each_device(start, REPLICATED, outputs=model.placement.sharded)(drafter)


def _decode(model: Model, drafter: Drafter, costs: Costs, state: LoopState, steps: int) -> LoopState:
    sharded = model.placement.sharded
    program = model.on_each_device(decode, REPLICATED, REPLICATED, sharded, REPLICATED, outputs=sharded)
    return program(drafter, costs, state, steps)


def measure_bandwidth(route: Route, size: int) -> float:
    """The best bytes/s at which a sum, or the route's own matmul, reads `size` bytes (at most 1 GiB)."""
    ones = host_buffer((max(1, min(size, 1 << 30) // 4096), 1024), np.float32)
    ones[...] = 1
    matrix = to_device(ones)
    vector = jnp.ones((1, 1024), jnp.float32)
    live = jnp.ones(1, bool)
    readers = jax.jit(jnp.sum), jax.jit(lambda matrix: route.linear(MatmulInput(vector, live), matrix))
    return matrix.nbytes / min(min(seconds_of_rounds(functools.partial(read, matrix))) for read in readers)


def seconds_of_rounds(run: Callable[[], object], launches: int = 4) -> list[float]:
    """The seconds per call of `run`, in each of five rounds. A round launches several calls, to hide launch cost."""
    timer = timeit.Timer(lambda: jax.block_until_ready([run() for _ in range(launches)]))
    return [seconds / launches for seconds in timer.repeat(5, number=1)]
