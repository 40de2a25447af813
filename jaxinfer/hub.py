"""Where a model's files are: a folder, a GGUF file, or a Hugging Face repository fetched a file at a time."""

import glob
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from jaxinfer.digests import digest, file_digest
from jaxinfer.errors import ModelError
from jaxinfer.hub_requests import HubName, ask_hub, cached_snapshots, download, list_repository

if TYPE_CHECKING:
    from jaxinfer.gguf_files.header import Header

_LFS_POINTER = b"version https://git-lfs"
_MTP_FILE = r"(^|/)mtp-[^/]*\.gguf$"
_MODEL_SUFFIXES = (".json", ".safetensors", ".jinja", ".model")


@dataclass(frozen=True)
class Source:
    """A model's files, in a local folder or in a Hugging Face repository."""

    name: str
    folder: Path
    remote_files: frozenset[str] = frozenset()  # the files that can be downloaded into the folder

    @property
    def location(self) -> Path:
        """The folder or the file that identifies this model."""
        return self.folder

    def has(self, file: str) -> bool:
        return file in self.remote_files or (self.folder / file).is_file()

    def file_names(self) -> list[str]:
        return sorted({*self.remote_files, *(path.name for path in self.folder.iterdir())})

    def path(self, file: str) -> Path:
        path = self.folder / file
        if not self.has(file):
            raise ModelError(f"{self.name} lacks {file}; download or copy the whole model")
        if not path.is_file():
            download(HubName.parse(self.name), file, revision=self.folder.name)
        _first_bytes(path)
        return path

    def read_bytes(self, file: str) -> bytes:
        return self.path(file).read_bytes()

    def read_text(self, file: str) -> str:
        data = self.read_bytes(file)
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


@dataclass(frozen=True, kw_only=True)
class GgufSource(Source):
    """A GGUF file, with config and tokenizer files in memory that are made from its header."""

    header: "Header"
    files: Mapping[str, bytes] = field(repr=False, compare=False)
    repository: Source | None = None  # if the file is from the hub
    mmproj: Path | None = None  # if the user named one

    @classmethod
    def open(cls, name: str, path: Path, repository: Source | None = None) -> "GgufSource":
        from jaxinfer.gguf_files.companions import read_with_companions  # the gguf package takes a while to import

        if not _first_bytes(path).startswith(b"GGUF"):
            advice = "give a GGUF file, or the folder that holds config.json and the safetensors weights"
            raise ModelError(f"{name} is a file, and does not start as GGUF does; {advice}")
        header, files = read_with_companions(path)
        return cls(name, path.parent, header=header, files=files, repository=repository)

    @property
    def location(self) -> Path:
        return self.header.path

    def has(self, file: str) -> bool:
        return file in self.files

    def read_bytes(self, file: str) -> bytes:
        return self.files[file]


@dataclass(frozen=True, kw_only=True, eq=False)
class CopiedSource(Source):
    """A copy in memory of a model's config and tokenizer files, which outlives its folder. Compared by content."""

    original: str  # a repository's name, or a folder's without its path
    files: Mapping[str, bytes] = field(repr=False)
    digest: str
    tower: Any = field(default=None, repr=False)  # the `TowerFiles` of a model that reads pictures

    @classmethod
    def of(cls, name: str, files: Mapping[str, bytes]) -> "CopiedSource":
        original = name if is_hub_name(name) else Path(name).resolve().name
        checksums = [(file, hashlib.sha256(content).digest()) for file, content in sorted(files.items())]
        label = f"{original} (in memory)"
        return cls(label, Path(label), original=original, files=files, digest=digest(checksums, 64))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CopiedSource) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def has(self, file: str) -> bool:
        return file in self.files

    def file_names(self) -> list[str]:
        return sorted(self.files)

    def read_bytes(self, file: str) -> bytes:
        return self.files[file]


def is_hub_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+([@:][\w./-]+)*", name))
        and not Path(name).exists()
    )


def _first_bytes(path: Path) -> bytes:
    """Reads the start of a file. Raises `ModelError` if the file is unreadable or is a Git LFS pointer."""
    try:
        with path.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if start == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` there")
    return start


def is_safe_relative_path(file: object) -> bool:
    """Whether a file name read from a checkpoint's index is a relative path that stays inside the model's folder."""
    return isinstance(file, str) and not file.startswith("/") and ".." not in PurePosixPath(file).parts


def is_local(source: Source) -> bool:
    return Path(source.name).expanduser().exists()


def full_name(source: Source) -> str:
    """The repository's name, or the absolute path of a local folder or file."""
    if not is_local(source):
        return source.name
    # The parts of a split GGUF file are found by the first part's name, so a link to that file is not followed.
    return str(source.folder.resolve() / source.location.relative_to(source.folder))


def revision_of(source: Source) -> str:
    """A string that changes with the model's files: a repository's commit, or the mtime of GGUF or local files."""
    if isinstance(source, GgufSource):
        return str(source.location.stat().st_mtime_ns)
    if not is_local(source):
        return source.folder.name
    return str(max(path.stat().st_mtime_ns for path in source.folder.iterdir() if path.suffix in _MODEL_SUFFIXES))


def content_id(source: Source) -> str:
    """As `revision_of`, but the same for a copy of the files on another machine. It reads every local file."""
    repository = source.repository if isinstance(source, GgufSource) else source
    if repository and not is_local(source):
        return f"{source.location.name} {repository.folder.name}"
    if isinstance(source, GgufSource):
        first_of_parts = source.location.name.partition("-00001-of-")
        paths = source.folder.glob(f"{glob.escape(first_of_parts[0])}-*-of-{first_of_parts[2]}")
        return digest(sorted(map(file_digest, {source.location, *paths})), 32)
    paths = (path for path in source.folder.iterdir() if path.suffix in _MODEL_SUFFIXES)
    return digest(sorted(map(file_digest, paths)), 32)


def open_source(name_or_folder: str | PathLike[str], config: str = "config.json") -> Source:
    """Opens a folder, a GGUF file, or a `HubName`. A repository must have the `config` file."""
    if not isinstance(name_or_folder, str | PathLike):
        raise ModelError(f"expected a hub name or a folder, not {type(name_or_folder).__name__}")
    name = str(name_or_folder)
    path = Path(name_or_folder).expanduser()
    if not name:
        raise ModelError("a model's name is empty; give a hub name or a folder")
    if path.is_dir():
        if not (path / "config.json").exists() and (files := sorted(path.glob("*.gguf"))):
            raise ModelError(f"{name} has no config.json; give one of its GGUF files, such as {files[0]}")
        return Source(name, path)
    if path.exists():
        return GgufSource.open(name, path)
    is_path = not isinstance(name_or_folder, str) or name.startswith((".", "~")) or path.is_absolute()
    on_hub = HubName(name) if is_path else HubName.parse(name)
    if on_hub.repository.lower().endswith(".gguf") and on_hub.quant is None:
        raise ModelError(f"there is no file {name}; one in a Hugging Face repository is named as REPOSITORY:Q4_K_M")
    if is_path or on_hub.repository.count("/") > 1:
        raise ModelError(f"there is no folder {name}")
    return _open_repository(on_hub, config) if on_hub.quant is None else _open_gguf_in(on_hub)


def with_mmproj(source: object, mmproj: str | PathLike[str]) -> GgufSource:
    if not isinstance(source, GgufSource):
        raise ModelError("mmproj is for a model that is read from a GGUF file; leave it out")
    if not isinstance(mmproj, str | PathLike) or not (path := Path(mmproj).expanduser()).is_file():
        raise ModelError(f"there is no mmproj file {mmproj!s:.200}")
    return replace(source, mmproj=path)


def mtp_file_of(source: GgufSource) -> str | None:
    """The file in a GGUF model's repository that holds its MTP head: in the model's own type, or else in Q8_0."""
    if source.repository is None:
        return None
    files = sorted(file for file in source.repository.remote_files if re.search(_MTP_FILE, file, re.IGNORECASE))
    preferred = (
        file for quant in (HubName.parse(source.name).quant, "Q8_0") for file in files if _has_word(file, quant)
    )
    return next(preferred, files[0] if files else None)


def _open_gguf_in(name: HubName) -> GgufSource:
    from jaxinfer.gguf_files.header import part_names

    repository = str(name._replace(quant=None))
    if re.search(_MTP_FILE, name.quant or "", re.IGNORECASE):
        raise ModelError(f"{name} is an MTP head; name the model's own file there, and that head drafts for it")
    try:
        commit, files = list_repository(name)
    except ModelError:
        for folder in cached_snapshots(name):
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            if cached := _files_of_quant(files, name.quant):
                return GgufSource.open(str(name), folder / cached[0], Source(repository, folder, frozenset(files)))
        raise
    if len(chosen := _files_of_quant(files, name.quant)) != 1:
        found = ", ".join(chosen or _files_of_quant(files, None)) or "none"
        advice = "after the colon, give one of these names or a part of it"
        raise ModelError(f"{repository} has {len(chosen)} GGUF files for {name.quant!r}; {advice}: {found:.600}")
    # Asked for by its own name, a revision is noted in the cache, and so opens again with no network.
    paths = [download(name, part, name.revision or commit) for part in part_names(chosen[0])]
    snapshot = Source(repository, paths[0].parents[chosen[0].count("/")], frozenset(files))
    return GgufSource.open(str(name), paths[0], snapshot)


def _has_word(file: str, word: str | None) -> bool:
    return word is None or bool(re.search(rf"(^|[-._/]){re.escape(word)}([-.]|$)", file, re.IGNORECASE))


def _files_of_quant(files: Iterable[str], quant: str | None) -> list[str]:
    """The GGUF files whose name equals `quant` or has it as a whole word. None matches every name.

    Of a split file, only the first part is listed. Files that hold no whole model, such as an MTP head, are left out.
    """
    exclude = r"mmproj|imatrix\.gguf|-(?!00001)\d{5}-of-\d{5}|" + _MTP_FILE
    models = (file for file in files if file.lower().endswith(".gguf") and not re.search(exclude, file, re.IGNORECASE))
    return sorted(file for file in models if _has_word(file, quant))


def _open_repository(name: HubName, config: str) -> Source:
    import huggingface_hub as hub

    try:
        files = frozenset(list_repository(name)[1])
    except ModelError:
        cached = ask_hub(name, lambda: hub.try_to_load_from_cache(name.repository, config, revision=name.revision))
        if not isinstance(cached, str):
            raise
        return Source(str(name), Path(cached).parent)
    if (quants := _files_of_quant(files, None)) and not any(file.endswith(".safetensors") for file in files):
        raise ModelError(f"{name} has GGUF files; choose one as in {name}:Q4_K_M, from {', '.join(quants):.600}")
    if config not in files:
        raise ModelError(f"{name} lacks {config}; choose a repository in the transformers format")
    # The folder is named after the commit, which pins every later download.
    return Source(str(name), download(name, config, name.revision).parent, files)
