"""The server as an ASGI app, for a program of the user's own. Importing this needs none of the server's packages."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxinfer.errors import needing_extra
from jaxinfer.llm import LLM
from jaxinfer.server.options import ServerOptions

if TYPE_CHECKING:
    from fastapi import FastAPI


def build_app(models: Mapping[str, LLM], options: ServerOptions | None = None) -> "FastAPI":
    """Builds the ASGI app of `jaxinfer serve`, and returns once it can serve. More is compiled in the background.

    The end of the app's lifespan stops its threads. The models stay the caller's to close.

    Args:
        models: by the names that requests give them. One may be generative, and the others embed or rerank.
        options: by default there is no key, and the app answers only to loopback's names.
    """
    with needing_extra("serve", "build_app"):
        from jaxinfer.server.builder import Application

    return Application(models, options or ServerOptions()).app
