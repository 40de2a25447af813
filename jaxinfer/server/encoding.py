"""/v1/embeddings, as OpenAI has it, and /v1/rerank, as Cohere and Jina have it."""

import asyncio
import base64
import json
import uuid
from abc import abstractmethod
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from jaxinfer.engine.encoder_runner import EncoderRunner, check_finite, rank
from jaxinfer.errors import GenerationError, RequestError
from jaxinfer.server.errors import ApiError, json_response
from jaxinfer.server.fields import Fields, Json
from jaxinfer.server.generation import CLIENT_LEFT, wait_for_disconnect
from jaxinfer.server.limits import MAX_ENCODER_INPUTS
from jaxinfer.server.schema import Body, Count, Items
from jaxinfer.text.encoder_tokenizer import EncoderInput

# Names that Cohere, Jina and NVIDIA give the two sides of a search, and the names that models give their prompts.
_QUERY_PROMPTS = ("query",)
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_PROMPTS_BY_INPUT_TYPE: dict[str, tuple[str, ...]] = {
    "query": _QUERY_PROMPTS,
    "search_query": _QUERY_PROMPTS,
    "document": _DOCUMENT_PROMPTS,
    "passage": _DOCUMENT_PROMPTS,
    "search_document": _DOCUMENT_PROMPTS,
}


class EncoderBody(Body):
    """The fields of every route that runs an encoder."""

    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # as in vLLM, where -1 is the model's length

    unused = {"user", "request_id", "cache_salt"}
    unsupported = {"priority": 0, "add_special_tokens": True, "truncation_side": "right"}

    @abstractmethod
    def inputs(self, runner: EncoderRunner) -> list[EncoderInput]:
        """Checks the request, and tokenizes its texts."""

    @abstractmethod
    def response(self, runner: EncoderRunner, results: np.ndarray, model: str, tokens: int) -> Response:
        """The response, from the encoder's result for each input."""

    def truncate_to(self, runner: EncoderRunner, *, is_asked: bool = False) -> int | None:
        """The length to cut the inputs to, or None if a long input is to be refused."""
        length = self.truncate_prompt_tokens
        if length == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1")
        if length == -1 or (length is None and (is_asked or self.truncate)):
            return runner.encoder.tokenizer.max_length
        return length


def _as_inputs(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


class EmbeddingsBody(EncoderBody):
    """The body of a request to /v1/embeddings."""

    input: Annotated[Items[Any], BeforeValidator(_as_inputs), Field(min_length=1, max_length=MAX_ENCODER_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None
    input_type: Literal["query", "search_query", "document", "passage", "search_document"] | None = None

    unsupported = EncoderBody.unsupported | {"embed_dtype": "float32", "endianness": "little", "late_chunking": False}
    unsupported |= dict.fromkeys(["normalize", "normalized", "use_activation", "instruction", "task", "messages"])
    elsewhere = {"prompt", "texts", "output_dimension", "embedding_types"}

    def inputs(self, runner: EncoderRunner) -> list[EncoderInput]:
        runner.check_dimensions(self.dimensions)
        tokenizer = runner.encoder.tokenizer
        names = _PROMPTS_BY_INPUT_TYPE.get(self.input_type or "", ())
        prompt_name = self.prompt_name or next(filter(tokenizer.prompts.get, names), None)
        return runner.text_inputs(self.input, tokenizer.choose_prompt(None, prompt_name), self.truncate_to(runner))

    def response(self, runner: EncoderRunner, results: np.ndarray, model: str, tokens: int) -> Response:
        # A vector at a time, as one call for them all would keep the GIL from the chat's stream for seconds.
        data = ", ".join(
            json.dumps({"object": "embedding", "index": index, "embedding": self._formatted(vector)})
            for index, vector in enumerate(runner.shortened(results, self.dimensions))
        )
        others = json.dumps({"object": "list", "model": model, "usage": _usage(tokens)})
        return Response(f'{{"data": [{data}], {others[1:]}', media_type="application/json")

    def _formatted(self, vector: np.ndarray) -> list[float] | str:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class _Document(Fields):
    text: str

    unsupported = {"image": None}


def _as_document(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


class RerankBody(EncoderBody):
    """The body of a request to /v1/rerank."""

    query: str
    documents: Annotated[
        Items[Annotated[_Document, BeforeValidator(_as_document)]], Field(max_length=MAX_ENCODER_INPUTS)
    ]
    top_n: Count | None = None
    return_documents: bool = True
    max_tokens_per_doc: Count | None = None  # Cohere's way to ask for truncation
    truncation: bool = False  # Jina's

    unsupported = EncoderBody.unsupported | {"rank_fields": ["text"], "max_chunks_per_doc": 1, "raw_scores": False}
    unsupported |= dict.fromkeys(["relevant_spans", "instruction", "use_activation", "max_doc_length"])
    elsewhere = {"top_k", "texts"}

    def inputs(self, runner: EncoderRunner) -> list[EncoderInput]:
        truncate_to = self.truncate_to(runner, is_asked=self.truncation or self.max_tokens_per_doc is not None)
        return runner.encoder.tokenizer.encode_pairs(self.query, self._texts, truncate_to, self.max_tokens_per_doc)

    def response(self, runner: EncoderRunner, results: np.ndarray, model: str, tokens: int) -> Response:
        ranking = []
        for document in rank(results, self._texts, self.top_n):
            text = {"document": {"text": document.text}} if self.return_documents else {}
            ranking.append({"index": document.index, "relevance_score": document.score, **text})
        fields = {"id": f"rerank-{uuid.uuid4().hex}", "model": model, "usage": _usage(tokens)}
        return json_response(fields | {"results": ranking})

    @property
    def _texts(self) -> list[str]:
        return [document.text for document in self.documents]


async def results_while_connected(future: "asyncio.Future[np.ndarray]", request: Request) -> np.ndarray:
    """Waits for an encoder's results, and cancels the work as soon as the client disconnects."""
    watcher = asyncio.create_task(wait_for_disconnect(request.receive))
    either: list[asyncio.Future[Any]] = [future, watcher]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise ApiError(CLIENT_LEFT, "the client has left")
        check_finite(future.result())
        return future.result()
    except GenerationError as error:
        raise ApiError(500, str(error)) from error
    finally:
        future.cancel()
        watcher.cancel()


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
