"""The name of each compiled program of the engine."""

from typing import Literal, NamedTuple

from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.decode.processors import Chain
from jaxinfer.engine.interventions import TracedFunction
from jaxinfer.models.pictures import PictureLayout

# A step under a grammar is "propose" and then "verify". See `programs` for all five.
ProgramKind = Literal["prefill", "mixed", "decode", "propose", "verify"]


class UserHooks(NamedTuple):
    """What a batch's requests add to a program. Only the library's callers can ask for any of it."""

    processors: tuple[Chain, ...] = ()
    interventions: tuple[TracedFunction, ...] = ()
    read_layers: tuple[int, ...] = ()  # whose hidden states are returned


class ProgramKey(NamedTuple):
    """Identifies a compiled program for one model and drafter. A new field multiplies the number of programs."""

    kind: ProgramKind
    rows: int  # in a mixed pass, only the rows that are decoding
    width: int  # of the token buffer
    tokens: int  # in the pass for "prefill" and "mixed", and otherwise in each row's tree
    plan: RunPlan | None = None
    has_adapters: bool = False
    hooks: UserHooks = UserHooks()
    pictures: PictureLayout | None = None  # for a chunk of prefill that has pictures

    def __str__(self) -> str:
        work = {
            "prefill": f"prefill of {self.tokens} tokens{' with pictures' if self.pictures else ''}",
            "mixed": f"a mixed pass of {self.tokens} tokens",
            "decode": f"decoding for a batch of {self.rows}",
            "propose": f"drafting under a grammar for a batch of {self.rows}",
            "verify": f"verifying under a grammar for a batch of {self.rows}",
        }
        return f"{work[self.kind]}, with up to {self.width} tokens of context"

    def covers(self, other: "ProgramKey") -> bool:
        """Whether this program can do the other's work, with more padding. A batch's shape changes no token."""
        if self.kind in ("prefill", "mixed"):
            has_enough_tokens = self.tokens >= other.tokens
        else:  # any tree will do, as it only decides how many tokens a step yields
            has_enough_tokens = self.tokens > 1 or other.tokens == 1
        return (
            (self.kind, self.hooks, self.pictures) == (other.kind, other.hooks, other.pictures)
            and has_enough_tokens
            and self.rows >= other.rows
            and self.width >= other.width
            and self.plan in (None, other.plan)
            and self.has_adapters >= other.has_adapters
        )
