"""Keeps compiled programs on disk. JAX's own cache finds one only after seconds of tracing and lowering."""

import contextlib
import functools
import hashlib
import operator
import os
import pickle
import time
import uuid
import zlib
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jaxlib.version import __version__ as jaxlib_version

from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.cache_files import keep_if_possible, read_cached
from jaxinfer.decode.drafter import Drafter
from jaxinfer.host import processor_name
from jaxinfer.models.model import Model

_IMPORTED_AT = time.time()
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class ExecutableCache:
    """Loads compiled prefill and decoding programs from disk, by their arguments' shapes.

    Only the command line gives it a folder: its key cannot know what a caller's own code would change.
    """

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._loaded: dict[object, Any] = {}

    def run(self, program: Any, model: Model, drafter: Drafter, *rest: Any, **static: Any) -> Any:
        """Calls a jitted program, to which the first of `rest` is donated."""
        # Other routes call libraries that JAX sets up only as it lowers.
        is_plain = isinstance(model.route, NativeRoute) and model.placement.mesh is None
        if self.folder is None or not is_plain or not _environment():
            return program(model, drafter, *rest, **static)
        arguments = model, drafter, *rest
        leaves, tree = jax.tree.flatten((arguments, {}))
        key = program.__name__, *static.items(), tree, *map(_shape_and_dtype, leaves)
        if (compiled := self._loaded.get(key)) is None:
            path = self.folder / hashlib.sha256(repr((key, _environment())).encode()).hexdigest()[:32]
            compiled = _read(path, tree) or _write(path, _compile_afresh(program, arguments, static))
            self._loaded[key] = compiled
        return compiled(*arguments)


executable_cache = ExecutableCache()


@functools.cache
def _environment() -> object:
    """Everything but its arguments that decides a program. None if the source files changed after import."""
    sources = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(path.read_bytes())
        if path.stat().st_ctime > _IMPORTED_AT:
            return None
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    return sources.digest(), jax.__version__, jaxlib_version, settings, processor_name()


def _compile_afresh(program: Any, arguments: tuple[Any, ...], static: dict[str, Any]) -> Any:
    """Under a name that JAX's cache cannot hold: what XLA has loaded from there, it saves without its machine code."""

    def renamed(*arguments: Any) -> Any:
        return program(*arguments, **static)

    renamed.__name__ = f"{program.__name__}_{uuid.uuid4().hex}"
    return jax.jit(renamed, donate_argnums=2).lower(*arguments).compile()


def _read(path: Path, tree: Any) -> Any:
    if stored := read_cached(path):
        code, results = pickle.loads(zlib.decompress(stored))
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # it is another CPU's
            return serialize_executable.deserialize_and_load(code, tree, results, execution_devices=jax.devices()[:1])
    return None


def _write(path: Path, compiled: Any) -> Any:
    code, _, results = serialize_executable.serialize(compiled)
    keep_if_possible(path, zlib.compress(pickle.dumps((code, results)), 1), "a compiled program")
    return compiled
