"""/v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Token
from jaxinfer.server.generation import Json, ResponseBuilder
from jaxinfer.server.schema import ChatBody
from jaxinfer.text.parsers.reply import THINK, ReplyParser
from jaxinfer.text.parsers.tool_calls import ToolCall

_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9  # Mistral's templates take no other
_ENDING_TOKENS = 16  # of a prompt: enough to spell <think> and the space after it


class ChatResponseBuilder(ResponseBuilder):
    """Turns a chat request into engine requests, and their outputs into OpenAI's chat completion."""

    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, inputs: InputProcessor, model: str) -> None:
        self._tokenizer, tools = inputs.tokenizer, body.offered_tools
        max_tokens = body.max_completion_tokens or body.max_tokens or inputs.context_length
        params = [body.sampling(n, max_tokens=max_tokens, top_logprobs=body.top_logprobs) for n in range(body.n)]
        messages = [message.for_template() for message in body.messages]
        ids = self._tokenizer.encode_chat(messages, tools, body.chat_template_kwargs)
        super().__init__(body, inputs.requests(ids, params, is_reply=True), model)
        thinking = b"".join(map(self._tokenizer.spell, ids[-_ENDING_TOKENS:])).rstrip().endswith(THINK.encode())
        self._parsers = [ReplyParser(tools, thinking=thinking) for _ in params]
        self._calls = [0] * body.n

    def openings(self) -> list[Json]:
        """OpenAI's clients expect the choices to open in order, and empty."""
        opening = {"delta": {"role": "assistant", "content": None}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **opening} for index in range(self.body.n)]

    def piece(self, index: int, output: RequestOutput) -> Json | None:
        completion = output.completion
        parts = self._parsers[index].push(output.text, last=completion is not None)
        calls = parts.calls if self.body.parallel_tool_calls else parts.calls[: 1 - self._calls[index]]
        delta: Json = {
            "reasoning_content": parts.thinking,
            "content": parts.answer,
            "tool_calls": [_call(place, call) for place, call in enumerate(calls, self._calls[index])],
        }
        delta = {key: value for key, value in delta.items() if value}
        self._calls[index] += len(calls)
        if not (delta or completion or self.body.logprobs):
            return None
        reason = completion and completion.finish_reason
        return {
            "index": index,
            "delta": delta,
            "logprobs": {"content": [self._ranked(one) for one in output.tokens]} if self.body.logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[index] else reason,
        }

    def joined(self, pieces: Sequence[Json]) -> Json:
        deltas = [piece["delta"] for piece in pieces]
        answer, thinking = ("".join(one.get(key, "") for one in deltas) for key in ("content", "reasoning_content"))
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": answer or (None if calls else ""), "refusal": None}
        if thinking:
            message["reasoning_content"] = thinking
        if calls:
            message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        ranked = [token for piece in pieces if piece["logprobs"] for token in piece["logprobs"]["content"]]
        return {
            "index": pieces[0]["index"],
            "message": message,
            "logprobs": {"content": ranked} if self.body.logprobs else None,
            "finish_reason": pieces[-1]["finish_reason"],
        }

    def _ranked(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            spelling = self._tokenizer.spell(token_id)
            return {"token": spelling.decode(errors="backslashreplace"), "bytes": list(spelling), "logprob": logprob}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*one) for one in token.top_logprobs.items()]}


def _call(index: int, call: ToolCall) -> Json:
    name = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
    return {"index": index, "id": name, "type": "function", "function": call._asdict()}
