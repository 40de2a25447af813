"""Keeps the Responses API's responses in memory, for `previous_response_id`."""

import json
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import Json

_BYTES_PER_ENTRY = 300  # the overhead of an entry, besides its JSON


class StoredResponse(NamedTuple):
    """A response, and the conversation that it ends, without its instructions."""

    response: Json
    messages: list[Json]


class ResponseStore:
    """Responses by API key and id, up to a total size. It is thread-safe.

    When the store is full, the API key that holds the most bytes loses its least recently used response. So each key is
    sure of an equal share.
    """

    def __init__(self, max_bytes: int, id_prefix: str = "") -> None:
        """`id_prefix` starts each id after its kind, so that a router can tell which replica holds a response."""
        self._id_prefix = id_prefix
        self._max_bytes = max_bytes
        # Entries are JSON, whose size is known. Each has its whole conversation, so none depends on an older entry.
        self._entries: defaultdict[str | None, OrderedDict[str, bytes]] = defaultdict(OrderedDict)
        self._bytes = Counter[str | None]()
        self._lock = threading.Lock()

    def new_id(self) -> str:
        return self._id_prefix + uuid.uuid4().hex

    def put(self, api_key: str | None, stored: StoredResponse) -> bool:
        """Stores the response if it is small enough, and returns whether it was stored."""
        data = json.dumps(stored).encode()
        size = len(data) + _BYTES_PER_ENTRY
        with self._lock:
            # Other API keys give up only what they hold beyond the size of this response.
            if size + sum(min(held, size) for key, held in self._bytes.items() if key != api_key) > self._max_bytes:
                return False
            self._entries[api_key][stored.response["id"]] = data
            self._bytes[api_key] += size
            while self._bytes.total() > self._max_bytes:
                fullest, _ = self._bytes.most_common(1)[0]
                self._remove(fullest, next(iter(self._entries[fullest])))
        return True

    def get(self, api_key: str | None, response_id: str) -> StoredResponse:
        with self._lock:
            self._check_exists(api_key, response_id)
            self._entries[api_key].move_to_end(response_id)
            data = self._entries[api_key][response_id]
        return StoredResponse(*json.loads(data))

    def delete(self, api_key: str | None, response_id: str) -> None:
        with self._lock:
            self._check_exists(api_key, response_id)
            self._remove(api_key, response_id)

    def _check_exists(self, api_key: str | None, response_id: str) -> None:
        """Raises 404 unless this API key has the response. Another key's response looks as if it never existed."""
        if response_id not in self._entries[api_key]:
            reason = "it was not stored, or has made room for newer ones; see --max-stored-mb"
            raise ApiError(
                404, f"there is no response {response_id!r:.80}: {reason}", code="previous_response_not_found"
            )

    def _remove(self, api_key: str | None, response_id: str) -> None:
        self._bytes[api_key] -= len(self._entries[api_key].pop(response_id)) + _BYTES_PER_ENTRY
