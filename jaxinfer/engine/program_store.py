"""Holds an engine's compiled programs, and chooses the program for each piece of work."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxinfer.decode.drafter import Drafter
from jaxinfer.engine.executable_cache import executable_cache
from jaxinfer.engine.program_inputs import ProgramInputs
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.engine.programs import DeviceState, jitted_program
from jaxinfer.engine.tree_masks import fit_trees
from jaxinfer.models.model import Model


class ProgramStore:
    """Compiles each program on its first use. Any thread may call it."""

    def __init__(self, model: Model, drafter: Drafter, state: DeviceState, inputs: ProgramInputs) -> None:
        # Programs are compiled from shapes, as the arrays themselves may be donated or replaced meanwhile.
        self._shapes = jax.tree.map(_shape_of, (model, drafter, state))
        self._inputs = inputs
        self._source_count = len(drafter.sources)
        self._ready: dict[ProgramKey, Any] = {}
        # If set, this callback must have another thread compile the given program. A larger program serves meanwhile.
        self.compile_later: Callable[[ProgramKey], None] | None = None

    @property
    def ready(self) -> list[ProgramKey]:
        return list(self._ready)

    def get(self, key: ProgramKey) -> Any:
        """The compiled program. It takes the model, the drafter, the device's state, and the inputs of its kind."""
        if key not in self._ready:
            self._ready[key] = self._compile(key)
        return self._ready[key]

    def choose(self, wanted: ProgramKey) -> ProgramKey:
        """The program that is to do the work of `wanted`: that program itself, or a ready program that covers it."""
        if wanted in self._ready:
            return wanted
        if self.compile_later and (covering := [key for key in self.ready if key.covers(wanted)]):
            self.compile_later(wanted)
            return min(covering, key=_padding_sort_key)
        # A warm-up leaves a program without a plan, for the settings that it did not expect.
        without_plan = wanted._replace(plan=None)
        return without_plan if without_plan in self._ready else wanted

    def blank_inputs(self, key: ProgramKey) -> tuple[Any, ...]:
        """Returns inputs of padding alone, which that program takes after the device's state."""
        inputs = self._inputs.blank(key)
        if key.kind != "verify":
            return inputs
        *_, shapes = self.get(key._replace(kind="propose")).out_info
        proposed = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
        return *inputs, proposed, fit_trees([], inputs[-1], proposed, self._inputs.mask_words, self._source_count)

    def _compile(self, key: ProgramKey) -> Any:
        model, drafter, _ = self._shapes
        program, static = jitted_program(key, model, drafter)
        inputs = jax.tree.map(_shape_of, self.blank_inputs(key))  # they include the adapters' arrays
        return executable_cache.compile(program, (*self._shapes, *inputs), static)


def _shape_of(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):  # a user's drafter may hold NumPy arrays, or numbers
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=jax.typeof(leaf).weak_type)


def _padding_sort_key(key: ProgramKey) -> tuple[int, ...]:
    """A sort key that orders programs by the padding that they waste, the costliest dimension first."""
    return key.rows, key.tokens, key.has_adapters, key.width, key.plan is None
