"""Validates a finished reply against the schemas that constrained it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jaxinfer.outputs import ToolCall
from jaxinfer.text.schema.validation import Validator


@dataclass(frozen=True)
class ReplyCheck:
    """The schema of the answer, if it has one, and that of each tool whose calls are constrained."""

    answer: Validator | None = None
    functions: Mapping[str, Validator] = field(default_factory=dict)
    must_call: bool = False
    begun: str = ""  # the start of the answer, if the prompt holds it

    def fault(self, answer: str, calls: Sequence[ToolCall], *, is_cut_off: bool) -> str | None:
        """What is wrong with the reply, if anything. In a reply that is cut off, only the calls are checked."""
        for call in calls if self.functions else ():
            if call.name not in self.functions:
                return f"the model called {call.name!r:.80}, which is not among the tools"
            if fault := self.functions[call.name].fault_in_text(call.arguments):
                return f"the model's call of {call.name} breaks its schema: {fault}"
        if calls or is_cut_off:
            return None
        if self.must_call:
            return "the reply has no call, and tool_choice requires one"
        fault = self.answer.fault_in_text(self.begun + answer) if self.answer else None
        return f"the reply breaks its schema: {fault}" if fault else None
