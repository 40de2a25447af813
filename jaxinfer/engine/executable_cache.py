"""Keeps compiled programs on disk, without changing JAX's settings."""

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
from jaxinfer.cache_files import read_cached, try_write_cached
from jaxinfer.digests import digest
from jaxinfer.host import cache_folder, processor_name
from jaxinfer.models.model import Model

_IMPORTED_AT = time.time()
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class ExecutableCache:
    """Compiles the engine's programs, and keeps them in the cache folder.

    A program's cache key is its lowered code, which is right whatever the caller has defined or patched. Lowering takes
    seconds, so where jaxinfer's code alone decides a program, the key is its arguments' shapes and a digest of
    jaxinfer's source.
    """

    def __init__(self) -> None:
        self.is_enabled = True
        self.runs_only_our_code = False  # the CLI commands set it

    def compile(self, program: Any, arguments: tuple[Any, ...], static: dict[str, Any]) -> Any:
        """Returns the executable of a jitted program, from disk if possible.

        The program's first argument must be the model, and its third argument must be donated. It must be jitted with
        `keep_unused`, or its code would not say which argument is which.
        """
        model: Model = arguments[0]
        if not self.is_enabled or model.placement.mesh is not None:
            return program.lower(*arguments, **static).compile()
        leaves, tree = jax.tree.flatten((arguments, {}))
        devices = list(leaves[0].sharding.device_set)
        # Other routes call libraries that JAX sets up only as it lowers.
        if self.runs_only_our_code and isinstance(model.route, NativeRoute) and (sources := _package_digest()):
            path = _path_for((program.__name__, static, tree, [*map(_shape_and_dtype, leaves)], sources), devices)
            return _read(path, devices, tree) or _write(
                path, _compile_afresh(program, arguments, static), with_tree=True
            )

        lowered = program.lower(*arguments, **static)
        if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            return lowered.compile()  # JAX's own cache keeps it on disk
        code = lowered.as_text()
        if "python" in code:  # a callback into Python means nothing to another process
            return lowered.compile()
        path = _path_for((code, model.route), devices)  # the route decides the compiler's options
        return _read(path, devices, tree, lowered.out_tree) or _write(path, lowered.compile())


executable_cache = ExecutableCache()


def _path_for(program: object, devices: list[Any]) -> Path:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_")))
    [device] = devices
    hardware = processor_name(), device.id, device.device_kind, device.client.platform_version
    key = program, jax.__version__, jaxlib_version, settings, hardware
    return cache_folder() / "programs" / digest(key, 32)


@functools.cache
def _package_digest() -> bytes | None:
    """A digest of jaxinfer's source files. None if they changed after import."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
        if path.stat().st_ctime > _IMPORTED_AT:
            return None
    return digest.digest()


def _compile_afresh(program: Any, arguments: tuple[Any, ...], static: dict[str, Any]) -> Any:
    """Compiles the program under a unique name, so that JAX's own compilation cache cannot supply it.

    XLA serializes an executable that it loaded from that cache without the machine code.
    """

    def renamed(*arguments: Any) -> Any:
        return program(*arguments, **static)

    renamed.__name__ = f"{program.__name__}_{uuid.uuid4().hex}"
    return jax.jit(renamed, donate_argnums=2).lower(*arguments).compile()


def _read(path: Path, devices: list[Any], arguments_tree: Any, results_tree: Any = None) -> Any:
    if stored := read_cached(path):
        code, stored_tree = pickle.loads(zlib.decompress(stored))
        trees = arguments_tree, results_tree or stored_tree
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # it was compiled for another CPU
            return serialize_executable.deserialize_and_load(code, *trees, execution_devices=devices)
    return None


def _write(path: Path, compiled: Any, *, with_tree: bool = False) -> Any:
    """Saves an executable to disk, and returns it.

    The results' pytree structure is saved only `with_tree`, as it may hold a user's classes, which need not pickle.
    """
    code, _, results_tree = serialize_executable.serialize(compiled)
    stored = pickle.dumps((code, results_tree if with_tree else None))
    try_write_cached(path, zlib.compress(stored, 1), "a compiled program")
    return compiled
