"""/v1/chat/completions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Token
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.choices import ChoicesBuilder
from jaxinfer.server.content import tool_call
from jaxinfer.server.fields import Json
from jaxinfer.server.tools import custom_input
from jaxinfer.text.parsers.events import Arguments, CallEnd, CallStart, Content, Reasoning


@dataclass
class _StreamedCall:
    id: str
    name: str
    is_custom: bool  # such a call is sent whole at its end, as its input is only a part of its arguments
    arguments: str = ""


class ChatResponseBuilder(ChoicesBuilder):
    """Turns a chat request into engine requests, and their outputs into OpenAI's chat completion."""

    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    empty_piece: ClassVar[Json] = {"delta": {}}
    body: ChatBody

    def __init__(self, body: ChatBody, inputs: InputProcessor, model: str) -> None:
        max_tokens = body.max_completion_tokens or body.max_tokens or inputs.max_sequence_length
        params = body.sampling(body.n, max_tokens=max_tokens, top_logprobs=body.top_logprobs)
        super().__init__(body, inputs.requests(body.conversation(), params), model)
        self._tokenizer = inputs.tokenizer
        self._calls: list[list[_StreamedCall]] = [[] for _ in range(body.n)]
        self._with_broken_call: set[int] = set()  # the choices that have streamed a malformed call

    def choice(self, index: int, output: RequestOutput) -> Json:
        reply = output.completion
        assert reply is not None
        message: Json = {
            "role": "assistant",
            "content": reply.content or (None if reply.tool_calls else ""),
            "refusal": None,
        }
        if reply.reasoning and self.body.include_reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [self._call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        return {"index": index, "message": message, **self._logprobs_and_finish_reason(index, output)}

    def opening(self) -> Iterable[Json]:
        """An empty chunk for each choice. OpenAI's clients expect the choices to open in order, and empty."""
        opening = {"delta": {"role": "assistant", "content": None}, "logprobs": None, "finish_reason": None}
        return [self.chunk({"index": index, **opening}) for index in range(self.body.n)]

    def piece(self, index: int, output: RequestOutput) -> Json | None:
        reasoning = ""
        content = ""
        streamed = self._calls[index]
        calls = dict[int, Json]()
        for event in output.events:
            match event:
                case Reasoning(text) if self.body.include_reasoning:
                    reasoning += text
                case Content(text):
                    content += text
                case CallStart(id, name):
                    streamed.append(_StreamedCall(id, name, self.body.toolbox.find(name).kind == "custom"))
                    if not streamed[-1].is_custom:
                        calls[len(streamed) - 1] = tool_call(id, name, "")
                case Arguments(text) if streamed[-1].is_custom:
                    streamed[-1].arguments += text
                case Arguments(text):
                    call = calls.setdefault(len(streamed) - 1, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case CallEnd(malformed):
                    if (last := streamed[-1]).is_custom:
                        calls[len(streamed) - 1] = self._call(last.id, last.name, last.arguments)
                    if malformed is not None:
                        self._with_broken_call.add(index)
        indexed_calls = [{"index": call_index, **call} for call_index, call in calls.items()]
        delta = {"reasoning_content": reasoning, "content": content, "tool_calls": indexed_calls}
        delta = {key: value for key, value in delta.items() if value}
        is_empty = not (delta or output.completion or self.body.logprobs)
        return None if is_empty else {"index": index, "delta": delta, **self._logprobs_and_finish_reason(index, output)}

    def _call(self, call_id: str, name: str, arguments: str) -> Json:
        if self.body.toolbox.find(name).kind == "custom":
            return {"id": call_id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
        return tool_call(call_id, name, arguments)

    def _logprobs_and_finish_reason(self, index: int, output: RequestOutput) -> Json:
        reply = output.completion
        is_broken = index in self._with_broken_call  # on "tool_calls", a client would run the malformed call too
        has_called = reply and reply.finish_reason == "stop" and reply.tool_calls and not is_broken
        return {
            "logprobs": {"content": [self._logprobs_entry(token) for token in output.tokens]}
            if self.body.logprobs
            else None,
            "finish_reason": "tool_calls" if has_called else reply and reply.finish_reason,
        }

    def _logprobs_entry(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            spelling = self._tokenizer.spell(token_id)
            return {"token": spelling.decode(errors="backslashreplace"), "bytes": list(spelling), "logprob": logprob}

        return entry(token.id, token.logprob) | {
            "top_logprobs": [entry(*alternative) for alternative in token.top_logprobs.items()]
        }
