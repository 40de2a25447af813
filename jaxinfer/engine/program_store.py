"""Holds an engine's compiled programs, and chooses the program for each piece of work."""

from collections.abc import Callable
from typing import Any

from jaxinfer.engine.program_key import ProgramKey


class ProgramStore:
    """Compiles each program on its first use. Any thread may call it."""

    def __init__(self, compile_program: Callable[[ProgramKey], Any]) -> None:
        self._compile = compile_program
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


def _padding_sort_key(key: ProgramKey) -> tuple[int, ...]:
    """A sort key that orders programs by the padding that they waste, the costliest dimension first."""
    return key.rows, key.tokens, key.has_adapters, key.width, key.plan is None
