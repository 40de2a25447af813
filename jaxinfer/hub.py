"""Where a model's files are: a folder, or a Hugging Face repository fetched a file at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from jaxinfer.errors import ModelError, first_line

_LFS_POINTER = b"version https://git-lfs"
_HUB_TIMEOUT_S = 10
_MODEL_SUFFIXES = (".json", ".safetensors", ".jinja", ".model")


@dataclass(frozen=True)
class Source:
    """A model's files, in a local folder or in a Hugging Face repository."""

    name: str
    folder: Path
    remote_files: frozenset[str] = frozenset()  # those that can be fetched into the folder

    def has(self, file: str) -> bool:
        return file in self.remote_files or (self.folder / file).is_file()

    def file_names(self) -> list[str]:
        return sorted({*self.remote_files, *(path.name for path in self.folder.iterdir())})

    def path(self, file: str) -> Path:
        path = self.folder / file
        if not self.has(file):
            raise ModelError(f"{self.name} lacks {file}; download or copy the whole model")
        if not path.is_file():
            _download(self.name, file, revision=self.folder.name)
        try:
            with path.open("rb") as stream:
                start = stream.read(len(_LFS_POINTER))
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error
        if start == _LFS_POINTER:
            raise ModelError(f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` there")
        return path

    def read_text(self, file: str) -> str:
        data = self.path(file).read_bytes()
        try:
            # As a text-mode read would, since a template's line ends reach the prompt.
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ModelError(f"{self.folder / file} is not UTF-8 text ({error.reason}); download it again") from error

    def read_json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(file):
            return {}
        try:
            value = json.loads(self.read_text(file))
        except json.JSONDecodeError as error:
            raise ModelError(f"{self.folder / file} is not valid JSON ({error}); fix or download it again") from error
        if not isinstance(value, dict):
            raise ModelError(f"{self.folder / file} must hold a JSON object, not {type(value).__name__}")
        return value


def is_inside(file: object) -> bool:
    """Whether a name that a model's file gives stays within its folder."""
    return isinstance(file, str) and not file.startswith("/") and ".." not in PurePosixPath(file).parts


def is_folder(source: Source) -> bool:
    return Path(source.name).expanduser().is_dir()


def full_name(source: Source) -> str:
    """A repository's, or a folder's whole path."""
    return str(source.folder.resolve()) if is_folder(source) else source.name


def revision_of(source: Source) -> str:
    """Changes when its files do: a repository's commit, or when a folder's were last written."""
    if not is_folder(source):
        return source.folder.name
    return str(max(path.stat().st_mtime_ns for path in source.folder.iterdir() if path.suffix in _MODEL_SUFFIXES))


def open_source(name_or_folder: str | PathLike[str]) -> Source:
    name, path = str(name_or_folder), Path(name_or_folder).expanduser()
    if not name:
        raise ModelError("a model's name is empty; give a hub name or a folder")
    if path.is_dir():
        return Source(name, path)
    if path.exists():
        raise ModelError(f"{name} is a file; give the folder that holds config.json and the safetensors weights")
    if not isinstance(name_or_folder, str) or name.startswith((".", "~")) or path.is_absolute() or name.count("/") > 1:
        raise ModelError(f"there is no folder {name}")
    return _open_repository(name)


def _open_repository(name: str) -> Source:
    import huggingface_hub as hub

    try:
        with _explaining_hub_errors(name):
            files = frozenset(file.rfilename for file in hub.model_info(name, timeout=_HUB_TIMEOUT_S).siblings or ())
    except ModelError:
        with _explaining_hub_errors(name):
            cached = hub.try_to_load_from_cache(name, "config.json")
        if not isinstance(cached, str):
            raise
        return Source(name, Path(cached).parent)
    if "config.json" not in files:
        raise ModelError(f"{name} lacks config.json; choose a repository in the transformers format")
    # The folder is named after the commit, which pins every later download.
    return Source(name, _download(name, "config.json", revision=None).parent, files)


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    with _explaining_hub_errors(name):
        return Path(hub.hf_hub_download(name, file, revision=revision))


@contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated; accept its terms at huggingface.co/{name}, then set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        advice = "check the name, or set HF_TOKEN if it is private"
        raise ModelError(f"{name} is neither a folder nor a model on Hugging Face; {advice}") from error
    except errors.HfHubHTTPError as error:
        advice = "check the name and HF_TOKEN, or give a folder"
        raise ModelError(f"Hugging Face answered {error.response.status_code} for {name}; {advice}") from error
    except Exception as error:  # the HTTP client's own errors differ between versions of the hub library
        advice = "check the network and the disk, or give a folder"
        raise ModelError(f"cannot download {name} ({first_line(error)}); {advice}") from error
