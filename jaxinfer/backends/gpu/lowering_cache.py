"""Lowers each Mosaic kernel once, and keeps the result on disk.

Lowering a kernel takes seconds of Python. JAX would repeat that for every program in every process, as JAX's cache
finds a program only after lowering it. An interpreted kernel is likewise compiled once, and kept in memory.
"""

import dataclasses
import functools
import hashlib
import pickle
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import pallas_kernels
from jaxinfer.cache_files import read_cached, try_write_cached
from jaxinfer.digests import digest
from jaxinfer.host import cache_folder

_Options = tuple[tuple[str, Any], ...]
_INTERPRETER = threading.Lock()  # the Pallas interpreter's state is global


@functools.cache
def kernel_sources() -> str:
    """A digest of the kernels' source files. A kernel that has changed must be lowered and checked again."""
    folders = Path(pallas_kernels.__file__).parent, Path(__file__).parent
    files = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def call_lowered(kernel: Any, *arrays: Any, **options: Any) -> Any:
    """Calls `kernel(*arrays, **options)`, reusing the kernel's cached lowering.

    Options that are not arrays are static, and their `repr` must identify them.
    """
    with jax.enable_x64(False):  # the caller's program may have x64 on, and the kernels index in 32 bits
        return _call(kernel, arrays, options)


def _call(kernel: Any, arrays: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not jax.sharding.get_abstract_mesh().empty:  # an export is for one device
        return kernel(*arrays, **options)
    array_options = {
        name: value for name, value in options.items() if any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))
    }
    static_options = tuple((name, value) for name, value in options.items() if name not in array_options)
    leaves, tree = jax.tree.flatten((arrays, array_options))
    shapes = tuple(jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in map(jax.typeof, leaves))
    prepare = _interpreted if options["target"].interpret else _lowered
    return prepare(kernel, static_options, tree, shapes)(*leaves)


def _of_leaves(kernel: Any, static: _Options, tree: Any) -> Any:
    """Wraps the kernel in a jitted function that takes the flattened leaves of its array arguments."""

    @jax.jit
    def flat(*leaves: Any) -> Any:
        arrays, named = jax.tree.unflatten(tree, leaves)
        return kernel(*arrays, **named, **dict(static))

    return flat


@functools.cache
def _interpreted(kernel: Any, static: _Options, tree: Any, shapes: Any) -> Callable[..., Any]:
    """Compiles an interpreted kernel as a separate program, and returns a function that runs it by a host callback.

    If the kernel were inlined, XLA would compile the interpreter's code again for each layer, which takes many GB.
    """
    program = _of_leaves(kernel, static, tree).lower(*shapes).compile()
    results = jax.tree.map(lambda result: jax.ShapeDtypeStruct(result.shape, result.dtype), program.out_info)

    def run(*leaves: Any) -> Any:
        with _INTERPRETER:
            return jax.device_get(program(*leaves))

    return functools.partial(jax.pure_callback, run, results, vmap_method="sequential")


@functools.cache
def _lowered(kernel: Any, static: _Options, tree: Any, shapes: Any) -> Callable[..., Any]:
    """Returns the kernel as a jitted export: from the disk cache, or else lowered now and saved."""
    settings = jax.__version__, kernel_sources()
    key = digest((settings, kernel.__name__, static, tree, shapes), 64)
    path = cache_folder() / "lowered" / key[:32]
    if stored := read_cached(path):
        return jax.jit(pickle.loads(zlib.decompress(stored)).call)

    exported = jax.export.export(_of_leaves(kernel, static, tree), platforms=["cuda"])(*shapes)
    try_write_cached(path, zlib.compress(pickle.dumps(dataclasses.replace(exported, _get_vjp=None))), "a kernel")
    return jax.jit(exported.call)
