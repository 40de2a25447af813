"""Moves single pages between a pool and the host, where each is [layers, 2, page_size, kv_heads, width]."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.cache.paged import PAGE_SIZE
from jaxinfer.ops.attention import Stored
from jaxinfer.ops.route import Route


@functools.partial(jax.jit, static_argnames="route")
def copy_out(route: Route, pool: Stored, page: Array) -> list[Array]:
    def read(leaf: Array) -> Array:
        *heads, pages, page_size, width = leaf.shape
        rows = jnp.arange(math.prod(heads)) * pages + page
        return route.take_rows(leaf.reshape(-1, page_size * width), rows).reshape(*heads, -1, width).swapaxes(2, 3)

    return [read(leaf) for leaf in jax.tree.leaves(pool)]


@functools.partial(jax.jit, static_argnames="route", donate_argnames="pool")
def copy_in(route: Route, pool: Stored, page: Array, content: list[np.ndarray]) -> Stored:
    slots = page * PAGE_SIZE + jnp.arange(PAGE_SIZE, dtype=jnp.int32)
    write = functools.partial(route.write_pages, slots=slots)
    return jax.tree.map(write, pool, jax.tree.unflatten(jax.tree.structure(pool), content))


def from_bytes(pool: Stored, data: np.ndarray) -> list[np.ndarray]:
    """Splits what `copy_out` gave, joined, into what `copy_in` takes."""
    content = []
    for leaf in jax.tree.leaves(pool):
        layers, sides, kv_heads, _, page_size, width = leaf.shape
        shape = layers, sides, page_size, kv_heads, width
        part, data = np.split(data, [math.prod(shape) * leaf.dtype.itemsize])
        content.append(part.view(leaf.dtype).reshape(shape))
    return content
