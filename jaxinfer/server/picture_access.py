"""Where the server may get a picture from: the request itself, and only the hosts and the folder that options name."""

import http.client
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jaxinfer.errors import RequestError
from jaxinfer.pictures import is_data_url, read_data_url, read_file

_FETCH_S = 20
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class PictureAccess:
    hosts: Sequence[str] = ()  # each a name, for the scheme's own port, or NAME:PORT
    folder: Path | None = None
    max_fetched_bytes: int = 32_000_000

    def read(self, url: str) -> bytes:
        if is_data_url(url):
            return read_data_url(url)
        try:
            return self._read_file(url) if urlsplit(url).scheme == "file" else self._fetch(url)
        except RequestError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            # A URL may hold a secret, and a refusal is logged.
            cause = getattr(error, "code", None) or type(getattr(error, "reason", error)).__name__
            raise RequestError(f"a picture's URL cannot be read ({cause})") from None

    def check_host(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS:
            raise RequestError("a picture must be given as a data: URL, as in data:image/png;base64,...")
        default_port = _DEFAULT_PORTS[parts.scheme]
        # The whole of `netloc`, so that no trick with a user's name can make urllib see another host.
        address = parts.netloc.lower().removesuffix(f":{default_port}")
        if address not in [host.lower().removesuffix(f":{default_port}") for host in self.hosts]:
            advice = "send it as a data: URL, or see --allow-image-host"
            raise RequestError(f"this server fetches no picture from {parts.hostname!r:.80}; {advice}")

    def _read_file(self, url: str) -> bytes:
        parts = urlsplit(url)
        path = Path(
            urllib.request.url2pathname(parts.path)
        ).resolve()  # follows links, which may lead out of the folder
        if (
            self.folder is None
            or parts.netloc not in ("", "localhost")
            or not path.is_relative_to(self.folder.resolve())
        ):
            raise RequestError("this server opens no picture there; send it as a data: URL, or see --allow-image-dir")
        return read_file(path)

    def _fetch(self, url: str) -> bytes:
        self.check_host(url)
        deadline = time.monotonic() + _FETCH_S
        data = bytearray()
        with urllib.request.build_opener(_CheckedRedirects(self)).open(url, timeout=_FETCH_S) as response:
            while piece := response.read1(1 << 16):
                data += piece
                if len(data) > self.max_fetched_bytes:
                    raise RequestError(f"a picture's URL gives over {self.max_fetched_bytes} bytes; see --max-body-mb")
                if time.monotonic() > deadline:
                    raise RequestError(f"a picture's URL took over {_FETCH_S} s")
        return bytes(data)


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, access: PictureAccess) -> None:
        self._access = access

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # or urllib would read the redirect's body, of any size
        self._access.check_host(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)
