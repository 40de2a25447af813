"""Has a model's route choose its kernels, by tracing what the model will run."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxinfer.backends.route import Route
from jaxinfer.decode.budget import Costs
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import LoopState, prefill, step
from jaxinfer.decode.sequences import Sequences
from jaxinfer.models.model import Model
from jaxinfer.sharding import REPLICATED
from jaxinfer.spec import NoDrafter
from jaxinfer.spec.hidden_state import HiddenStateDrafter


def with_chosen_kernels(model: Model) -> Model:
    return replace(model, route=model.route.for_program(lambda route: trace_step(replace(model, route=route))))


def drafter_with_chosen_kernels(drafter: HiddenStateDrafter, target: Model) -> HiddenStateDrafter:
    def on(route: Route) -> HiddenStateDrafter:
        return replace(drafter, net=replace(drafter.net, body=replace(drafter.net.body, route=route)))

    return on(target.route.for_program(lambda route: trace_step(target, on(route))))


def trace_step(model: Model, drafter: Drafter | None = None) -> None:
    """It computes nothing, so the model may hold shapes in place of weights."""

    def run(model: Model, drafter: Drafter) -> jax.Array:
        state = LoopState.alone(model, drafter, Sequences.greedy(jnp.zeros((1, 32), jnp.int32), jnp.ones(1, jnp.int32)))
        state = prefill(model, drafter, state, 1) if drafter.taps else state
        return step(model, drafter, Costs.assumed(model, drafter.small_model(), 1), state)[0].sequences.lengths

    jax.eval_shape(lambda model, drafter: model.on_each_device(run, REPLICATED)(drafter), model, drafter or NoDrafter())
