"""Helpers for `jax.custom_jvp` rules that take symbolic zeros."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


def is_zero(tangents: Any) -> bool:
    return all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents))


def jvp_without_zeros(function: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    """As `jax.jvp`, but arrays with a symbolic zero tangent, such as weights that are not trained, are left out."""
    leaves, tree = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent for index, tangent in enumerate(jax.tree.leaves(tangents)) if not is_zero(tangent)
    }

    def with_leaves(values: dict[int, Array]) -> Array:
        return function(*jax.tree.unflatten(tree, [values.get(index, leaf) for index, leaf in enumerate(leaves)]))

    return jax.jvp(with_leaves, ({index: leaves[index] for index in nonzero_tangents},), (nonzero_tangents,))
