"""Has a model's route choose its kernels, by tracing what the model will run."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxinfer.decode.costs import Costs
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import State, prefill, step
from jaxinfer.decode.sequences import Sequences
from jaxinfer.draft.none import NoDrafter
from jaxinfer.draft.rider import Rider
from jaxinfer.models.model import Model
from jaxinfer.ops.placement import WHOLE
from jaxinfer.ops.route import Route


def with_chosen_kernels(model: Model) -> Model:
    return replace(model, route=model.route.for_program(lambda route: trace_step(replace(model, route=route))))


def drafter_with_chosen_kernels(drafter: Rider, target: Model) -> Rider:
    def on(route: Route) -> Rider:
        return replace(drafter, net=replace(drafter.net, body=replace(drafter.net.body, route=route)))

    return on(target.route.for_program(lambda route: trace_step(target, on(route))))


def trace_step(model: Model, drafter: Drafter | None = None) -> None:
    """It computes nothing, so the model may hold shapes in place of weights."""

    def run(model: Model, drafter: Drafter) -> jax.Array:
        state = State.alone(model, drafter, Sequences.greedy(jnp.zeros((1, 32), jnp.int32), jnp.ones(1, jnp.int32)))
        state = prefill(model, drafter, state, 1) if drafter.taps else state
        return step(model, drafter, Costs.assumed(model, drafter.small_model(), 1), state)[0].sequences.lengths

    jax.eval_shape(lambda model, drafter: model.on_each_device(run, WHOLE)(drafter), model, drafter or NoDrafter())
