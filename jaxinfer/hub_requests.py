"""Names on Hugging Face, and the requests that list and download a repository's files."""

import functools
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from jaxinfer.errors import ModelError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_TIMEOUT_S = 10
_RATE_LIMITED = 429
_RETRY_WAITS_S = (1, 4, 15)  # unless the hub says how long to wait
_LONGEST_WAIT_S = 60


class HubName(NamedTuple):
    """OWNER/REPOSITORY, with any @REVISION and :QUANT."""

    repository: str
    revision: str | None = None
    quant: str | None = None  # picks a GGUF file by its name, or by a part of its name

    @classmethod
    def parse(cls, name: str) -> "HubName":
        """Also takes the address of a repository, of one of its revisions, or of one of its GGUF files."""
        if "://" in name or name.startswith(tuple(f"{host}/" for host in _HOSTS)):
            name = _name_in_address(name)
        repository = re.split("[@:]", name)[0]
        revision, quant = (re.search(f"{mark}([^@:]*)", name) for mark in "@:")
        if revision and not revision[1]:
            raise ModelError(f"{name} has no revision after the @; give a branch, a tag or a commit")
        return cls(repository, revision[1] if revision else None, quant[1] if quant else None)

    @property
    def without_revision(self) -> str:
        return str(self._replace(revision=None))

    def __str__(self) -> str:
        return self.repository + "".join(f"{mark}{part}" for mark, part in zip("@:", self[1:], strict=True) if part)


def _name_in_address(address: str) -> str:
    host, _, path = re.split("[?#]", address)[0].rpartition("://")[2].partition("/")
    if host.lower() not in _HOSTS:
        raise ModelError(f"{address:.200} is not on huggingface.co; download the model, and give its folder")
    match path.strip("/").split("/"):
        case [owner, name]:
            return f"{owner}/{name.removesuffix('.git')}"
        case [owner, name, "tree" | "blob" | "resolve" | "commit" as view, revision, *file]:
            pinned = f"{owner}/{name}" if revision == "main" else f"{owner}/{name}@{unquote(revision)}"
            if file and file[-1].lower().endswith(".gguf"):
                return f"{pinned}:{unquote('/'.join(file))}"
            if len(file) <= (view != "tree"):  # a model in a subfolder would be another model
                return pinned
    raise ModelError(f"{address:.200} is not the address of a model's repository or of a GGUF file in one")


def list_repository(name: HubName) -> tuple[str | None, list[str]]:
    """Returns the commit and its files. It does not wait out a rate limit if the cache has the repository."""
    import huggingface_hub as hub

    request = functools.partial(hub.model_info, name.repository, revision=name.revision, timeout=_TIMEOUT_S)
    listing = ask_hub(name, request, retries=not cached_snapshots(name))
    return listing.sha, [file.rfilename for file in listing.siblings or ()]


def download(name: HubName, file: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    return Path(ask_hub(name, lambda: hub.hf_hub_download(name.repository, file, revision=revision)))


def cached_snapshots(name: HubName) -> list[Path]:
    """The folders of the repository's commits that are on this machine, newest first; or only that of its revision."""
    import huggingface_hub as hub

    folder = Path(hub.constants.HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}")
    snapshots = sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
    if name.revision is None:
        return snapshots
    ref = folder / "refs" / name.revision
    commit = ref.read_text().strip() if ref.is_file() else name.revision
    return [snapshot for snapshot in snapshots if snapshot.name == commit]


def ask_hub(name: HubName, request: Callable[[], T], *, retries: bool = True) -> T:
    """Makes a request, again if it meets a rate limit. Any failure becomes a `ModelError` that names its cause."""
    waits = iter(_RETRY_WAITS_S if retries else ())
    while True:
        try:
            return request()
        except Exception as error:  # the HTTP client's own errors differ between versions of the hub library
            response = _rate_limit_response(error)
            if response is None or (wait := next(waits, None)) is None:
                raise ModelError(_explain(error, name)) from error
        stated = response.headers.get("Retry-After", "")
        wait = min(int(stated), _LONGEST_WAIT_S) if stated.isdecimal() else wait
        logger.warning("Hugging Face is limiting the rate of requests; trying again in %d s", wait)
        time.sleep(wait)


def _rate_limit_response(error: BaseException) -> Any:
    """The hub library may wrap a refused download in an error of its cache."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return next((found for found in responses if getattr(found, "status_code", None) == _RATE_LIMITED), None)


def _explain(error: Exception, name: HubName) -> str:
    from huggingface_hub import errors

    repository = name.repository
    if _rate_limit_response(error) is not None:
        return f"Hugging Face is limiting the rate of requests, so {name} was not fetched; wait, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated; accept its terms at huggingface.co/{repository}, then set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {name.revision!r}; give one of its branches, tags or commits"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        advice = "check the name, or set HF_TOKEN if it is private"
        return f"{name} is neither a folder nor a model on Hugging Face; {advice}"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = "try again later" if status >= 500 else "check the name and HF_TOKEN"
        return f"Hugging Face answered {status} for {name}; {advice}, or give a folder"
    return f"cannot download {name} ({first_line(error)}); check the network and the disk, or give a folder"
