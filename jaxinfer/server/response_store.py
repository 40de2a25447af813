"""Keeps the Responses API's responses in memory, for `previous_response_id`."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from jaxinfer.server.errors import ApiError
from jaxinfer.server.schema import Json

_BYTES_PER_ENTRY = 300  # beside its JSON


class StoredResponse(NamedTuple):
    """A response, and the conversation that it ends, without its instructions."""

    response: Json
    messages: list[Json]


class ResponseStore:
    """Responses by API key and id, up to a total size. The least recently used go first. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        # As JSON, whose size is known. Each has its whole conversation, so none depends on an older one.
        self._entries: OrderedDict[tuple[str | None, str], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, api_key: str | None, stored: StoredResponse) -> bool:
        """Returns whether it was small enough to keep."""
        data = json.dumps(stored).encode()
        if len(data) + _BYTES_PER_ENTRY > self._max_bytes:
            return False
        with self._lock:
            self._entries[api_key, stored.response["id"]] = data
            self._bytes += len(data) + _BYTES_PER_ENTRY
            while self._bytes > self._max_bytes:
                self._remove(next(iter(self._entries)))
        return True

    def get(self, api_key: str | None, response_id: str) -> StoredResponse:
        with self._lock:
            self._entries.move_to_end(key := self._existing(api_key, response_id))
            data = self._entries[key]
        return StoredResponse(*json.loads(data))

    def delete(self, api_key: str | None, response_id: str) -> None:
        with self._lock:
            self._remove(self._existing(api_key, response_id))

    def _existing(self, api_key: str | None, response_id: str) -> tuple[str | None, str]:
        """Another key's response gets the same answer as one that never was."""
        if (api_key, response_id) not in self._entries:
            reason = "it was not stored, or has made room for newer ones; see --max-stored-mb"
            raise ApiError(
                404, f"there is no response {response_id!r:.80}: {reason}", code="previous_response_not_found"
            )
        return api_key, response_id

    def _remove(self, key: tuple[str | None, str]) -> None:
        self._bytes -= len(self._entries.pop(key)) + _BYTES_PER_ENTRY
