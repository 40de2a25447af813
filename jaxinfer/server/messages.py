"""/v1/messages: Anthropic's API."""

import json
import uuid
from collections.abc import Iterable

from jaxinfer.engine.input_processor import TOKENIZING, InputProcessor
from jaxinfer.outputs import Completion
from jaxinfer.server.blocks import Block, BlocksBuilder
from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import Json
from jaxinfer.server.messages_body import CountTokensBody, MessagesBody

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(body: CountTokensBody, inputs: InputProcessor) -> Json:
    conversation, _ = inputs.open_pictures(body.conversation())
    with TOKENIZING:
        ids, _ = conversation.encode(inputs.tokenizer, body.sampling()[0].json_schema)
    return {"input_tokens": len(ids)}


class MessagesResponseBuilder(BlocksBuilder):
    """Turns a request to /v1/messages into an engine request, and its output into Anthropic's message."""

    body: MessagesBody

    def __init__(self, body: MessagesBody, inputs: InputProcessor, model: str) -> None:
        super().__init__()
        if body.thread is not None:  # on this error code, Anthropic's client sends the whole conversation instead
            raise ApiError(400, "thread is not supported", code="thread_unsupported_request")
        params = body.sampling(max_tokens=body.max_tokens, stop=[*body.stop, *body.stop_sequences])
        self.body = body
        self.requests = inputs.requests(body.conversation(), params)
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def opening(self) -> Iterable[Json]:
        usage = {"input_tokens": self.requests[0].prompt_length, "output_tokens": 0}
        message: Json = {**self._envelope, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def block_opened(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def block_grew(self, block: Block, text: str) -> Iterable[Json]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def block_closed(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def finished(self, completion: Completion) -> Json:
        stop = completion.stop_reason
        cached = completion.stats.cached_tokens
        if completion.finish_reason == "length":
            is_context_full = len(completion.token_ids) < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_context_full else "max_tokens"
        elif completion.tool_calls and not any(block.is_malformed for block in self.blocks):
            reason = "tool_use"  # not beside a broken call, as clients complete its JSON and would run it
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        usage = {"input_tokens": len(completion.prompt_token_ids) - cached, "output_tokens": len(completion.token_ids)}
        return {
            **self._envelope,
            "content": [_content(block) for block in self.blocks if not block.is_malformed],
            "stop_reason": reason,
            "stop_sequence": stop if reason == "stop_sequence" else None,
            "usage": usage | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0},
        }

    def last_events(self, response: Json) -> Iterable[Json]:
        delta = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        return [{"type": "message_delta", "delta": delta, "usage": response["usage"]}, {"type": "message_stop"}]


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
