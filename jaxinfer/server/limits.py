"""What the server accepts, and the checks that come before anything is tokenized."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from jaxinfer.inputs.json_items import MAX_DEPTH, nests_too_deep
from jaxinfer.server.errors import ApiError

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_ENCODER_INPUTS = 2048  # texts or documents in one request, as in OpenAI's API
MAX_PROMPT_SCORES = 1_000_000  # log-probabilities of the prompts, in one answer

_BODY_TIMEOUT_S = 60


@dataclass(frozen=True)
class ServerLimits:
    """The largest body, queue, batch and context that the server takes."""

    body_bytes: int
    queue: int  # sequences that may wait, besides the running sequences
    batch: int
    context: int
    stored_bytes: int  # of responses, for `previous_response_id`

    @property
    def sequences(self) -> int:
        return self.queue + self.batch


async def read_json(request: Request, max_bytes: int) -> dict[str, Any]:
    # A web page can post other content types to a server on loopback without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON; send the header 'Content-Type: application/json'")
    too_deep = ApiError(400, f"the body nests deeper than {MAX_DEPTH} levels")
    try:
        body = json.loads(await read_body(request, max_bytes))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        given = f"{body!r:.80}"
        raise ApiError(400, f"the body must be a JSON object, not {given}", quote=given)
    if nests_too_deep(body):
        raise too_deep
    return body


async def read_body(request: Request, max_bytes: int) -> bytearray:
    too_large = ApiError(413, f"the body is larger than {max_bytes} bytes; see --max-body-mb")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for piece in request.stream():
                body += piece
                if len(body) > max_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    return body
