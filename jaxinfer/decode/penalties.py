"""Biases, and penalties on repeats. A node counts its row's tokens and its own ancestors, as it would alone."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.ops.sampling import if_needed, planned


def with_penalties(
    choose: Callable[[Array], Array], logits: Array, sequences: Sequences, tree: Tree, ancestry: Array
) -> Array:
    """Chooses from [batch, nodes, vocab]. Unless some row has a bias or a penalty, that is not even copied."""
    repetition, frequency, presence = (value[:, None, None] for value in sequences.penalties)
    (batch, nodes, vocab_size), bias = logits.shape, sequences.bias

    def apply(logits: Array) -> Array:
        rows, positions = jnp.arange(batch)[:, None], jnp.arange(sequences.tokens.shape[1])

        def count_before(ends: Array) -> Array:
            counted = (positions < ends[:, None]).astype(jnp.int32)
            return jnp.zeros((batch, vocab_size), jnp.int32).at[rows, sequences.tokens].add(counted)[:, None]

        drafted = ancestry.at[:, :, 0].set(False).astype(jnp.int32)  # the root is among the row's tokens
        on_path = jnp.zeros(logits.shape, jnp.int32)
        on_path = on_path.at[rows[..., None], jnp.arange(nodes)[:, None], tree.tokens[:, None, :]].add(drafted)
        seen = count_before(sequences.lengths) + on_path
        generated = seen - count_before(sequences.prompt_lengths)

        logits = jnp.where(seen > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits = jnp.where(generated > 0, logits - frequency * generated - presence, logits)
        if bias is None:
            return logits
        return logits + jnp.zeros((batch, vocab_size), logits.dtype).at[rows, bias.tokens].add(bias.values)[:, None]

    needed = jnp.any((repetition != 1) | (frequency != 0) | (presence != 0))
    if bias is not None:
        needed |= jnp.any(bias.values != 0)
    is_used = planned(sequences.plan, "penalties")
    return if_needed(is_used, needed, lambda: choose(apply(logits)), lambda: choose(logits))
