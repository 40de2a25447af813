"""A server's settings. This module needs none of the server's packages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike

from jaxinfer.defaults import DEFAULT_BODY_MB, DEFAULT_BODY_MB_WITH_PICTURES, DEFAULT_QUEUE, DEFAULT_STORED_MB
from jaxinfer.errors import JaxinferError, check_count
from jaxinfer.sampling_params import check_sampling_value

_LISTS = ("api_keys", "allow_hosts", "allow_origins", "allow_image_hosts")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """What the options of `jaxinfer serve` set.

    Attributes:
        api_keys: a client must send one of them. Keys share no cache.
        allow_hosts: the names, besides loopback's, by which clients may reach the server. "*" allows any name. A server
            with keys and no such names allows any name too.
        allow_origins: of the web pages that may call the server.
        allow_image_hosts: from which pictures may be fetched.
        allow_image_dir: a folder whose pictures requests may name, by file: URLs.
        lora_dir: a folder from which clients may load adapters. The `LLM` needs room for them, from `max_loras`.
        temperature: for requests that give none. By default the model's own, or else 1.
        log_prompts: puts each request's prompt in its line of the log.
        max_queue: the sequences that may wait. More get 429.
        max_body_mb: a larger request gets 413. By default 4, or 32 for a model that reads pictures.
        max_stored_mb: the memory for `previous_response_id`.
    """

    api_keys: Sequence[str] = field(default=(), repr=False)
    allow_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    allow_image_hosts: Sequence[str] = ()
    allow_image_dir: str | PathLike[str] | None = None
    lora_dir: str | PathLike[str] | None = None
    temperature: float | None = None
    log_prompts: bool = False
    max_queue: int = DEFAULT_QUEUE
    max_body_mb: float | None = None
    max_stored_mb: float = DEFAULT_STORED_MB

    def __post_init__(self) -> None:
        for name in _LISTS:
            # One string would pass for a list of its letters, and an empty key would match a request that has none.
            items = getattr(self, name)
            if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item.strip() for item in items):
                raise JaxinferError(f"{name} must be a list of strings, none of them empty")
        if self.temperature is not None:
            check_sampling_value("temperature", self.temperature)
        check_count("max_queue", self.max_queue, 0, error=JaxinferError)
        for name in ("max_body_mb", "max_stored_mb"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise JaxinferError(f"{name} must be a number of at least 0, not {value!r:.80}")

    def body_bytes(self, *, reads_pictures: bool) -> int:
        default = DEFAULT_BODY_MB_WITH_PICTURES if reads_pictures else DEFAULT_BODY_MB
        return int(1e6 * (default if self.max_body_mb is None else self.max_body_mb))
