"""Random inputs for the kernels, with NaN wherever a kernel must not look."""

from dataclasses import astuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.reference.attention import PagedInputs, Stored, TreeInputs
from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates
from jaxinfer.backends.route import Route
from jaxinfer.decode.tree import Tree
from jaxinfer.kv_cache.paged import CODE_TYPES, PAGE_SIZE, pages_for
from jaxinfer.kv_cache.recurrent import StateLayout
from jaxinfer.models.config import DeltaNet
from jaxinfer.quant.arrays import Quantized, QuantizedKV
from jaxinfer.quant.formats import Format


def random_tree(rng: np.random.Generator, batch: int, nodes: int) -> Tree:
    """Its tokens are zeros. The last node of row 0 is dead, unless it is the root."""
    parents = rng.integers(0, np.maximum(np.arange(nodes), 1), (batch, nodes), dtype=np.int32)
    live = np.ones((batch, nodes), bool)
    live[0, -1] = nodes == 1
    return Tree(jnp.zeros((batch, nodes), jnp.int32), jnp.asarray(parents), jnp.asarray(live))


def random_weight(kind: Format, outputs: int, inputs: int) -> Quantized:
    """On the host. It holds every code that is a number, those that rounding never gives too."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.integers(0, 256, shape, np.uint8) for name, (shape, _) in kind.arrays(outputs, inputs).items()}
    if kind.element == "e4m3":
        arrays["codes"][arrays["codes"] & 127 == 127] -= 1
    scales = {"float16": arrays["scales"].astype(np.float16) / 64 - 1, "e4m3": arrays["scales"] % 127}
    arrays["scales"] = (scales | {"e8m0": arrays["scales"] % 8 + 120}).get(kind.scale, arrays["scales"])
    arrays["row_scales"] = rng.uniform(0.5, 2, outputs).astype(np.float32)
    return Quantized(**arrays, shape=(outputs, inputs), format=kind)


def attention_inputs(
    lengths: list[int], nodes: int, heads: int, kv_heads: int, head_size: int, dtype: str, *, chain: bool = False
) -> tuple[TreeInputs, PagedInputs]:
    """A tree for each row, or a prefill chain, after `lengths` tokens in shuffled pages of layer 1."""
    rng, batch, width = np.random.default_rng(0), len(lengths), pages_for(max(lengths)) + 1
    page_table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
    pool = np.full((2, 2, kv_heads, batch * width, PAGE_SIZE, head_size), np.nan, np.float32)
    for row, length in enumerate(lengths):
        page, offset = np.divmod(np.arange(length), PAGE_SIZE)
        pool[1][:, :, page_table[row, page], offset] = rng.normal(size=(2, kv_heads, length, head_size))

    def stored(x: np.ndarray) -> Stored:
        return (
            QuantizedKV.of(jnp.asarray(x, jnp.float32), CODE_TYPES[dtype])
            if dtype in CODE_TYPES
            else jnp.asarray(x, dtype)
        )

    queries = jnp.asarray(
        rng.normal(size=(batch, nodes, heads, head_size)), "bfloat16" if dtype in CODE_TYPES else dtype
    )
    keys, values = (stored(rng.normal(size=(batch, nodes, kv_heads, head_size))) for _ in range(2))
    mask = jnp.tile(jnp.tri(nodes, dtype=bool), (batch, 1, 1)) if chain else random_tree(rng, batch, nodes).ancestry()
    past = PagedInputs(stored(pool), jnp.int32(1), jnp.asarray(page_table), jnp.asarray(lengths, jnp.int32))
    return TreeInputs(queries.astype(jnp.float32), keys, values, mask), past


def delta_inputs(
    lengths: list[int], nodes: int, shape: DeltaNet, *, chain: bool = False
) -> tuple[DeltaInputs, DeltaStates]:
    """A tree for each row, or a chain, after the states of layer 1. The slots are in reverse order."""
    rng, batch, layout = np.random.default_rng(0), len(lengths), StateLayout(2, *astuple(shape))

    def normal(*sizes: int) -> Array:
        return jnp.asarray(rng.normal(size=sizes), jnp.float32)

    slots, pool = jnp.arange(batch, 0, -1, dtype=jnp.int32), layout.allocate(batch + 1, Route()).matrices + np.nan
    begun = jnp.array(lengths)[:, None, None, None] > 0
    pool = pool.at[slots, 1].set(jnp.where(begun, normal(batch, *pool.shape[2:]), np.nan))
    mask = jnp.tile(jnp.tri(nodes, dtype=bool), (batch, 1, 1)) if chain else random_tree(rng, batch, nodes).ancestry()
    qkv, rates = normal(batch, nodes, layout.channels), normal(batch, nodes, 2 * shape.heads)
    speeds, earlier = jnp.linspace(-4, 2, shape.heads), layout.blank_entry(batch, 0).steps
    tree = DeltaInputs(qkv, rates, speeds, normal(shape.heads), mask, earlier)
    return tree, DeltaStates(pool, slots, jnp.array(lengths, jnp.int32))
