"""Copies one page, or one slot, out of the pools and back. Keys and values are [layers, 2, tokens, kv_heads, width]."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.layers import CacheLayout, Pools
from jaxinfer.cache.paged import PAGE_SIZE
from jaxinfer.ops.route import Route

Unit = Literal["page", "slot"]


def copy_out(route: Route, layout: CacheLayout, unit: Unit, pools: Pools, place: Array) -> Pools:
    if unit == "page":
        return Pools(pages=jax.tree.map(functools.partial(_read_pages, route, place[None]), pools.pages))
    rings = jax.tree.map(functools.partial(_read_pages, route, layout.ring_of(place)), pools.rings)
    return Pools(rings=rings, states=jax.tree.map(lambda pool: pool[place], pools.states))


def copy_in(route: Route, layout: CacheLayout, unit: Unit, pools: Pools, place: Array, content: Pools) -> Pools:
    pages = place[None] if unit == "page" else layout.ring_of(place)
    slots = (pages[:, None] * PAGE_SIZE + jnp.arange(PAGE_SIZE, dtype=jnp.int32)).ravel()
    write = functools.partial(route.write_pages, slots=slots)
    if unit == "page":
        return pools._replace(pages=jax.tree.map(write, pools.pages, content.pages))
    states = jax.tree.map(lambda pool, state: pool.at[place].set(state), pools.states, content.states)
    return pools._replace(rings=jax.tree.map(write, pools.rings, content.rings), states=states)


def _read_pages(route: Route, pages: Array, pool: Array) -> Array:
    *heads, count, page_size, width = pool.shape
    rows = jnp.arange(math.prod(heads))[:, None] * count + pages
    return route.take_rows(pool.reshape(-1, page_size * width), rows.ravel()).reshape(*heads, -1, width).swapaxes(2, 3)
