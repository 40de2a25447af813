"""Answers the lines of OpenAI's batch format in OpenAI's output format, by the server's own code."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxinfer.batch.encoding import RowInputs
from jaxinfer.batch.rows import Result, Row, is_openai_line
from jaxinfer.batch.scheduling import RowRequests
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.errors import ContextError, GenerationError, RequestError
from jaxinfer.llm import LLM
from jaxinfer.sampling_params import merge_with_defaults
from jaxinfer.server.chat import ChatResponseBuilder
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.completions import CompletionBody, CompletionResponseBuilder
from jaxinfer.server.encoding import EmbeddingsBody
from jaxinfer.server.errors import ApiError, context_error
from jaxinfer.server.fields import Json
from jaxinfer.server.picture_access import PictureAccess
from jaxinfer.server.served_models import ServedModels

_GENERATION_ROUTES: dict[str, Any] = {
    "/v1/chat/completions": (ChatBody, ChatResponseBuilder),
    "/v1/completions": (CompletionBody, CompletionResponseBuilder),
}
_MOST_CHOICES = 128  # in one line, as in OpenAI's API


class _Lines:
    """Whatever is random in the server's response follows from the line here, so that a job always gives one file."""

    def __init__(self, llm: LLM, settings: BatchSettings, name: str) -> None:
        self._llm = llm
        self._models = ServedModels({name: llm})
        self._seed = settings.params.seed or 0

    def failure(self, row: Row, error: RequestError | GenerationError) -> Result:
        if isinstance(error.__cause__, ApiError):
            refusal = error.__cause__
        elif isinstance(error, ContextError):
            refusal = context_error(error, "")
        else:
            refusal = ApiError(400 if isinstance(error, RequestError) else 500, str(error))
        summary = {"code": refusal.code or "invalid_request", "message": str(refusal)}
        return self._line(row, refusal.status, refusal.body("")) | {"error": summary}

    def _line(self, row: Row, status: int, body: Json) -> Result:
        response = {"status_code": status, "request_id": f"req_{self._id(row)}", "body": body}
        return {"id": f"batch_req_{self._id(row)}", "custom_id": row.cells.get("custom_id"), "response": response}

    def _id(self, row: Row) -> str:
        return row.digest(self._seed).hex()[:32]

    @contextlib.contextmanager
    def _reading(self, row: Row, urls: Sequence[str]) -> Iterator[tuple[str, Json]]:
        """Yields the line's url and body, and turns the server's refusals into the row's error."""
        if not is_openai_line(row.cells):
            raise RequestError('the job is in OpenAI\'s batch format, so a line needs a "custom_id" and a "body"')
        if (url := row.cells.get("url", urls[0])) not in urls:
            raise RequestError(f"the url must be {' or '.join(urls)} for this model, not {url!r:.80}")
        try:
            yield url, row.cells["body"]
        except ApiError as error:
            raise RequestError(str(error)) from error


class GenerationLines(_Lines):
    def __init__(self, llm: LLM, settings: BatchSettings, name: str) -> None:
        super().__init__(llm, settings, name)
        if unknown := settings.sampling.keys() - (ChatBody.model_fields.keys() & CompletionBody.model_fields.keys()):
            raise RequestError(f"{min(unknown)} has no effect on OpenAI's batch format; state it in each line")
        self._defaults = merge_with_defaults(settings.sampling, llm.sampling_defaults)
        self._pictures = PictureAccess() if llm.reads_pictures else None

    def content(self, row: Row) -> object:
        body = row.cells["body"] if is_openai_line(row.cells) else {}
        return [body.get(key) for key in ("model", "tools", "messages", "prompt")]

    def start(self, row: Row) -> RowRequests:
        with self._reading(row, list(_GENERATION_ROUTES)) as (url, fields):
            body_kind, builder_kind = _GENERATION_ROUTES[url]
            body = body_kind.parse(fields).with_pictures(self._pictures)
            if body.sequences > _MOST_CHOICES:
                raise RequestError(f"n and the prompts make {body.sequences} choices, and the limit is {_MOST_CHOICES}")
            name = self._models.choose(body.model, "generate")
            body = body.with_defaults(self._defaults | {"seed": row.seed(self._seed)})
            body = body.with_lora(name if self._models.is_adapter(name) else None)
            builder = builder_kind(body, self._llm.engine.inputs, name)

        def finish(outputs: Sequence[RequestOutput]) -> Result:
            response = builder.whole(outputs) | {"id": f"{builder.id_prefix}-{self._id(row)}", "created": 0}
            del response["usage"]["prompt_tokens_details"]
            messages = [choice.get("message", {}) for choice in response["choices"]]
            for index, call in enumerate(call for message in messages for call in message.get("tool_calls", ())):
                call["id"] = f"call_{self._id(row)[:16]}_{index}"
            return self._line(row, 200, response)

        return RowRequests(builder.requests, finish)


class EmbeddingLines(_Lines):
    def start(self, row: Row) -> RowInputs:
        runner = self._llm.runner_to("embed")
        with self._reading(row, ["/v1/embeddings"]) as (_, fields):
            body = EmbeddingsBody.parse(fields)
            name = self._models.choose(body.model, "embed")
            inputs = body.inputs(runner)

        def finish(vectors: np.ndarray) -> Result:
            response = body.response(runner, vectors, name, sum(map(len, inputs)))
            return self._line(row, 200, json.loads(bytes(response.body)))

        return RowInputs(inputs, finish)
