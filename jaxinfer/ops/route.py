"""Every operation that the engine runs, as plain XLA. The other routes override what they do faster."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.ops import attention, sampling
from jaxinfer.ops.rows import Rows

INT8_GROUP = 64  # consecutive inputs that share a scale


@dataclass(frozen=True)
class Route:
    """The reference route.

    Activations are float32 between operations. `live` marks the rows whose results matter: a route
    may skip the others, and then returns anything for them.
    """

    @property
    def name(self) -> str:
        return "xla"

    @property
    def free_rows(self) -> int:
        """About how many rows a matmul takes before its arithmetic outlasts reading its weights."""
        return 32

    @property
    def skips_dead_rows(self) -> bool:
        return False

    @property
    def prefill_chunks(self) -> tuple[int, ...]:
        """The sizes that a piece of a prompt is padded to, in rising order."""
        return (32, 128, 512)

    def pool_dtype(self, dtype: str) -> str:
        """How the cache is stored. On a CPU, XLA widens a whole bfloat16 array to reach any part of it."""
        return "uint16" if dtype == "bfloat16" else dtype

    def linear(self, rows: Rows, weight: Array) -> Array:
        """[rows, inputs] x [outputs, inputs] -> [rows, outputs]."""
        precision = "highest" if weight.dtype == jnp.float32 else None
        x = rows.inputs().astype(weight.dtype)
        y = jnp.einsum("ri,oi->ro", x, weight, precision=precision, preferred_element_type=jnp.float32)
        return rows.plus_residual(y)

    def pack_int8(self, values: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lays out int8 [outputs, groups * 64] and float16 [groups, outputs] as this route reads them."""
        return values, scales

    def int8_rows(self, values: Array, scales: Array, rows: Array) -> Array:
        """Some rows of a packed weight in float32: [rows] -> [rows, groups * 64]."""
        return values[rows] * jnp.repeat(scales[:, rows].T.astype(jnp.float32), INT8_GROUP, axis=1)

    def int8_linear(self, rows: Rows, values: Array, scales: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        """`linear` with a packed weight. `dtype` is the model's, which the inputs may be rounded to."""
        weight = values * jnp.repeat(scales.T.astype(jnp.float32), INT8_GROUP, axis=1)
        return self.linear(rows, weight[:, : shape[1]].astype(dtype))

    def split_heads(
        self, qkv: Array, kv_heads: int, positions: Array, frequencies: Array, live: Array
    ) -> tuple[Array, Array, Array]:
        """[rows, heads + 2 * kv_heads, 2 * half] -> queries, keys and values.

        RoPE turns dimensions i and i + half of the queries and keys by position * frequencies[i].
        """
        angles = positions.astype(jnp.float32)[:, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high = jnp.split(qkv[:, :-kv_heads], 2, axis=-1)
        turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
        return turned[:, :-kv_heads], turned[:, -kv_heads:], qkv[:, -kv_heads:]

    def attention(self, tree: attention.TreeInputs, past: attention.PagedInputs, scale: float) -> Array:
        return attention.paged_tree_attention(tree, past, scale)

    def write_pages(self, pool: Array, entries: Array, slots: Array) -> Array:
        return attention.write_pages(pool, entries, slots)

    def sample(self, logits: Array, rule: sampling.SamplingRule, positions: Array, live: Array) -> Array:
        return sampling.sample(logits, rule, positions)

    def summarize(self, logits: Array, count: int, live: Array) -> tuple[Array, Array]:
        """For [rows, vocab]: the log-sum-exp, and the `count` likeliest tokens, best first."""
        return jax.nn.logsumexp(logits, axis=-1), jax.lax.top_k(logits, count)[1]
