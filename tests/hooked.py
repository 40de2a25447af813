"""Steers a model of transformers with hooks, as the oracle for interventions."""

import contextlib
import functools

import numpy as np
import torch


def vectors_for(size, count):
    return np.random.default_rng(0).normal(size=(count, size)).astype(np.float32)


@contextlib.contextmanager
def hooked(oracle, change):
    """Calls `change(hidden, layer, positions)` on the embedding and after each layer. `positions` is [length, 1]."""

    def apply(layer, hidden):
        return change(hidden, layer, torch.arange(hidden.shape[1])[:, None])

    def after(layer, module, inputs, output):
        return apply(layer, output)

    layers = oracle.model.layers
    with contextlib.ExitStack() as stack:
        stack.enter_context(layers[0].register_forward_pre_hook(lambda _, inputs: (apply(0, inputs[0]), *inputs[1:])))
        for number, layer in enumerate(layers, 1):  # first, so that `hidden_states` records the changed state
            stack.enter_context(layer.register_forward_hook(functools.partial(after, number), prepend=True))
        yield
