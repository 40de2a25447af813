"""/v1/responses: OpenAI's Responses API."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.outputs import Completion
from jaxinfer.server.blocks import Block, BlocksBuilder
from jaxinfer.server.content import tool_call
from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import Json
from jaxinfer.server.response_store import ResponseStore, StoredResponse
from jaxinfer.server.responses_body import ResponsesBody
from jaxinfer.server.responses_tools import call_item

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"}
_ECHOED |= {"temperature", "tool_choice", "top_p"}


class ResponsesBuilder(BlocksBuilder):
    """Turns a request to /v1/responses into an engine request, and its output into a response, which it stores."""

    body: ResponsesBody

    def __init__(
        self, body: ResponsesBody, inputs: InputProcessor, model: str, *, store: ResponseStore, api_key: str | None
    ) -> None:
        super().__init__()
        self.body = body
        self._store = store
        self._api_key = api_key
        earlier = store.get(api_key, body.previous_response_id).messages if body.previous_response_id else []
        self._messages = earlier + body.messages(self._stored_item)
        self._toolbox = body.toolbox(self._messages)
        params = body.sampling(max_tokens=body.max_output_tokens or inputs.max_sequence_length)
        self.requests = inputs.requests(body.conversation(self._messages, self._toolbox), params)

        self._id = store.new_id()
        self._numbers = itertools.count()
        self._response = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._response |= body.model_dump(include=_ECHOED) | {
            "tools": body.echoed_tools,
            "status": "in_progress",
            "output": [],
        }
        self._response |= dict.fromkeys(["error", "incomplete_details", "usage"])

    def frame(self, event: Json) -> str:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def opening(self) -> Iterable[Json]:
        return [_event(kind, response=self._response) for kind in ("created", "in_progress")]

    def keep_alive(self) -> Json:
        # A client may take this response for its new snapshot, so it has the items that were sent so far.
        items = [self._item(block) for block in self.blocks if block is not self.open_block]
        if self.open_block and self._is_streamed(self.open_block):
            items.append(self._item(self.open_block, "in_progress"))
        return _event("in_progress", response=self._response | {"output": items})

    def block_opened(self, block: Block) -> Iterator[Json]:
        if not self._is_streamed(block):
            return
        empty: Json = {} if block.kind == "call" else {"content": []}
        yield _event("output_item.added", output_index=block.index, item=self._item(block, "in_progress") | empty)
        if block.kind != "call":
            yield _event("content_part.added", **self._location_fields(block), part=_part(block))

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        if self._is_streamed(block):
            yield self._text_event(block, "delta", delta=text)

    def block_closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        location = self._location_fields(block)
        if block.kind != "call":
            yield self._text_event(block, "done", text=block.text)
            yield _event("content_part.done", **location, part=_part(block))
        elif item["type"] == "function_call":
            yield self._text_event(block, "done", name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":
            yield _event(
                "output_item.added", output_index=block.index, item=item | {"input": "", "status": "in_progress"}
            )
            yield _event("custom_tool_call_input.delta", **location, delta=item["input"])
            yield _event("custom_tool_call_input.done", **location, input=item["input"])
        else:
            yield _event("output_item.added", output_index=block.index, item=item | {"status": "in_progress"})
        yield _event("output_item.done", output_index=block.index, item=item)

    def finished(self, completion: Completion) -> Json:
        prompt = len(completion.prompt_token_ids)
        generated = len(completion.token_ids)
        is_cut_off = completion.finish_reason == "length"
        response = self._response | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": completion.stats.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt + generated,
            },
        }
        stored = StoredResponse(response, [*self._messages, self._reply_message()])
        return response | {"store": self.body.store and self._store.put(self._api_key, stored)}

    def last_events(self, response: Json) -> Iterable[Json]:
        return [_event(response["status"], response=response)]

    def failure(self, error: ApiError, path: str) -> Json:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return _event("failed", response=self._response | failed)

    def _reply_message(self) -> Json:
        """The reply as it was sent. The completion has a broken call as text, and the client may send its result."""
        message: Json = {"role": "assistant", "content": ""}
        for block in self.blocks:
            if block.kind == "call":
                arguments = None if block.is_malformed else json.loads(block.text)
                message.setdefault("tool_calls", []).append(tool_call(block.call_id, block.name, arguments))
            else:
                key = "content" if block.kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + block.text
        return message

    def _is_streamed(self, block: Block) -> bool:
        """A call of any tool but a function is sent when it is whole, as its item is made from its parsed arguments."""
        return block.kind != "call" or self._toolbox.find(block.name).kind == "function"

    def _item_id(self, block: Block) -> str:
        """An output item's id. It holds the response's id, so that a later request can refer to the item."""
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _stored_item(self, item_id: str) -> Json:
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        for item in self._store.get(self._api_key, response_id).response["output"]:
            if item["id"] == item_id:
                return item
        raise ApiError(404, f"there is no item {item_id!r:.80}")

    def _item(self, block: Block, status: str = "completed") -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_malformed else status}
        if block.kind == "call":
            return {**item, "call_id": block.call_id, **call_item(self._toolbox.find(block.name), block.text)}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _location_fields(self, block: Block) -> Json:
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"item_id": self._item_id(block), "output_index": block.index, **part}

    def _text_event(self, block: Block, step: str, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "content" else {}
        return _event(f"{_TEXT_EVENTS[block.kind]}.{step}", **self._location_fields(block), **fields)


def _event(kind: str, **fields: Any) -> Json:
    return {"type": f"response.{kind}", **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
