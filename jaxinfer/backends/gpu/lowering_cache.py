"""Lowers each Mosaic kernel once, and keeps the result on disk.

Lowering one takes seconds of Python. JAX would repeat that for every program in every process, as its own cache finds a
program only after lowering it.
"""

import dataclasses
import functools
import hashlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import jax

from jaxinfer.backends.gpu.results import kernel_sources
from jaxinfer.cache_files import keep_if_possible, read_cached
from jaxinfer.host import cache_folder


def call_lowered(kernel: Any, *arrays: Any, **options: Any) -> Any:
    """`kernel(*arrays, **options)`. Options that are not arrays are static, and their `repr` must identify them."""
    if options["target"].interpret or not jax.sharding.get_abstract_mesh().empty:  # an export is for one device
        return kernel(*arrays, **options)
    named = {
        name: value for name, value in options.items() if any(hasattr(one, "shape") for one in jax.tree.leaves(value))
    }
    static = tuple((name, value) for name, value in options.items() if name not in named)
    leaves, tree = jax.tree.flatten((arrays, named))
    shapes = tuple(jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in map(jax.typeof, leaves))
    return _lowered(kernel, static, tree, shapes)(*leaves)


@functools.cache
def _lowered(kernel: Any, static: tuple[tuple[str, Any], ...], tree: Any, shapes: Any) -> Callable[..., Any]:
    settings = jax.__version__, jax.enable_x64.value, kernel_sources()
    key = hashlib.sha256(repr((settings, kernel.__name__, static, tree, shapes)).encode()).hexdigest()
    path = cache_folder() / "lowered" / key[:32]
    if stored := read_cached(path):
        return jax.jit(pickle.loads(zlib.decompress(stored)).call)

    def flat(*leaves: Any) -> Any:
        arrays, named = jax.tree.unflatten(tree, leaves)
        return kernel(*arrays, **named, **dict(static))

    exported = jax.export.export(jax.jit(flat), platforms=["cuda"])(*shapes)
    keep_if_possible(path, zlib.compress(pickle.dumps(dataclasses.replace(exported, _get_vjp=None))), "a kernel")
    return jax.jit(exported.call)
