"""Logits processors: users' own functions, which run at every node of a tree, inside the compiled loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.errors import RequestError, first_line


class TokenPath(NamedTuple):
    """The tokens before the one that is being chosen, as a logits processor sees them."""

    tokens: Array  # [width]: the prompt, the output so far, and then zeros
    length: Array
    prompt_length: Array

    def last(self, count: int) -> Array:
        """The last `count` tokens, oldest first. A shorter path is padded with -1 on the left."""
        positions = self.length + jnp.arange(-count, 0)
        return jnp.where(positions >= 0, self.tokens[jnp.maximum(positions, 0)], -1)


LogitsProcessor = Callable[[Array, TokenPath], Array]  # float32 [tokens] -> the same
Chain = tuple[LogitsProcessor, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Processors:
    """The chains of processors that a batch's rows use. A program is compiled for them."""

    chains: tuple[Chain, ...] = field(metadata={"static": True})
    indices: Array  # [batch]: 1 + an index into `chains`, or 0 for a row with none

    def apply(self, logits: Array, rows: TokenPath, drafted: Array, ancestry: Array, *, at_once: bool) -> Array:
        """Applies each row's chain of processors to logits of [batch, nodes, tokens].

        A node's path is its row's tokens, and then the `drafted` tokens from below the root down to that node.
        Unless `at_once`, each node is computed by itself, so that XLA gives it the same bits in any batch or tree.
        """
        batch, nodes, _ = logits.shape
        branches = [functools.partial(_apply_chain, chain) for chain in ((), *self.chains)]

        def process(row: Array, scores: Array, on_path: Array) -> Array:
            tokens, length, prompt_length = (field[row] for field in rows)
            is_draft_ancestor = on_path.at[0].set(False)
            positions = jnp.where(is_draft_ancestor, length + jnp.cumsum(is_draft_ancestor) - 1, len(tokens))
            tokens = jnp.where(jnp.arange(len(tokens)) < length, tokens, 0).at[positions].set(drafted[row], mode="drop")
            path = TokenPath(tokens, length + is_draft_ancestor.sum(dtype=jnp.int32), prompt_length)
            processed = jax.lax.switch(self.indices[row] * on_path.any(), branches, scores, path)
            return jnp.where(jnp.isneginf(scores), scores, processed)  # what a grammar forbids stays so

        by_node = (
            jnp.arange(batch).repeat(nodes),
            logits.reshape(batch * nodes, -1),
            ancestry.reshape(batch * nodes, -1),
        )
        return (jax.vmap(process)(*by_node) if at_once else jax.lax.map(lambda node: process(*node), by_node)).reshape(
            logits.shape
        )


def _apply_chain(chain: Chain, logits: Array, path: TokenPath) -> Array:
    for processor in chain:
        logits = jnp.asarray(processor(logits, path), jnp.float32)
    return logits


def check_processors(chain: Sequence[LogitsProcessor], unpadded_vocab_size: int, width: int) -> None:
    """Traces each processor, so that a faulty processor fails its own request and not the whole batch."""
    logits = jax.ShapeDtypeStruct((unpadded_vocab_size,), jnp.float32)
    scalar = jax.ShapeDtypeStruct((), jnp.int32)
    path = TokenPath._make([jax.ShapeDtypeStruct((width,), jnp.int32), scalar, scalar])
    for processor in chain:
        name = f"the logits processor {getattr(processor, '__name__', type(processor).__name__)}"
        try:
            result = jax.eval_shape(processor, logits, path)
        except Exception as error:  # it is the user's code
            raise RequestError(f"{name} cannot be traced: {type(error).__name__}: {first_line(error)}") from error
        is_array = isinstance(result, jax.ShapeDtypeStruct)
        if not is_array or result.shape != logits.shape or not jnp.issubdtype(result.dtype, jnp.floating):
            given = f"{result.dtype} {list(result.shape)}" if is_array else type(result).__name__
            raise RequestError(f"{name} must return floats of shape [{unpadded_vocab_size}], and returns {given}")
