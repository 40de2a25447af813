"""What the Responses and Anthropic APIs share: one reply, as a list of blocks that open, grow and close in turn."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.outputs import Completion
from jaxinfer.server.fields import Json
from jaxinfer.server.generation import ResponseBuilder
from jaxinfer.text.parsers.events import CallEnd, CallStart, Content, Event, Reasoning, TextDelta


@dataclass
class Block:
    """A run of reasoning, a run of content, or a call."""

    index: int
    kind: Literal["reasoning", "content", "call"]
    text: str = ""  # of a call: its arguments
    call_id: str = ""
    name: str = ""
    is_malformed: bool = False


class BlocksBuilder(ResponseBuilder):
    """Builds a response from one request's blocks. Subclasses say how each step looks in their protocol."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self._tokens = 0
        self.open_block: Block | None = None

    @abstractmethod
    def block_opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def block_closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def finished(self, completion: Completion) -> Json:
        """The whole response, once `blocks` is complete."""

    @abstractmethod
    def last_events(self, response: Json) -> Iterable[Json]: ...

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """Builds the unstreamed response from the completion's parts, in which a malformed call has become content."""
        (output,) = outputs
        reply = output.completion
        assert reply is not None
        self._count_tokens(output)
        self.blocks = [Block(0, "reasoning", reply.reasoning)] if reply.reasoning else []
        if reply.content or not reply.tool_calls:
            self.blocks.append(Block(len(self.blocks), "content", reply.content))
        for call in reply.tool_calls:
            self.blocks.append(Block(len(self.blocks), "call", call.arguments, call.id, call.name))
        return self.finished(reply)

    def events(self, index: int, output: RequestOutput) -> Iterator[Json]:
        self._count_tokens(output)
        for event in output.events:
            yield from self._on_event(event)
        if output.completion:
            if all(block.kind == "reasoning" for block in self.blocks):  # clients look for an answer, even an empty one
                yield from self._start(Block(len(self.blocks), "content"))
            yield from self._close()
            yield from self.last_events(self.finished(output.completion))

    def _on_event(self, event: Event) -> Iterator[Json]:
        if isinstance(event, CallStart):
            yield from self._start(Block(len(self.blocks), "call", "", event.id, event.name))
        elif isinstance(event, CallEnd):
            self.blocks[-1].is_malformed = event.malformed is not None
            yield from self._close()
        elif isinstance(event, Reasoning | Content):
            block = Block(len(self.blocks), "reasoning" if isinstance(event, Reasoning) else "content")
            if self.open_block is None or self.open_block.kind != block.kind:
                yield from self._start(block)
        if isinstance(event, TextDelta):
            self.blocks[-1].text += event.text
            yield from self.block_grew(self.blocks[-1], event.text)

    def _start(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        self.open_block = block
        yield from self.block_opened(block)

    def _close(self) -> Iterable[Json]:
        block = self.open_block
        self.open_block = None
        return self.block_closed(block) if block else ()

    def _count_tokens(self, output: RequestOutput) -> None:
        for token in output.tokens:
            self._tokens += 1
            if any(isinstance(event, Reasoning) for event in token.events):
                self.reasoning_tokens = self._tokens
