"""What a pass of a model costs, by the number of live nodes in the whole batch."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.models.model import Model

MAX_NODES = 16  # in a row's tree
_CATCH_UP_TOKENS = 32  # in a pass of a draft model that lags, over the whole batch
_MAX_BATCH_NODES = 64
_MAX_DRAFT_PASS_NODES = 8
_NOMINAL_BYTES_PER_S = 3e10


def tree_nodes(batch: int) -> int:
    """The room in each row's tree."""
    return max(1, min(MAX_NODES, _MAX_BATCH_NODES // batch))


def draft_pass_nodes(batch: int) -> int:
    """The room for each row in one pass of a draft model."""
    return min(_MAX_DRAFT_PASS_NODES, tree_nodes(batch))


def catch_up_chunk(batch: int) -> int:
    """The tokens of each row in one pass of a draft model that lags."""
    return max(draft_pass_nodes(batch), _CATCH_UP_TOKENS // batch)


class Costs(NamedTuple):
    """Seconds, indexed by live nodes from 0 to the room in all the trees. Neither curve falls."""

    verify: Array | np.ndarray
    draft: Array | np.ndarray  # zeros without a draft model

    @classmethod
    def assumed(cls, target: Model, small: Model | None, batch: int) -> "Costs":
        """From the models' sizes, for where nothing can be timed. Only their ratios mean anything."""
        nodes = np.arange(batch * tree_nodes(batch) + 1)

        def roofline(model: Model) -> np.ndarray:
            def passes(read: np.ndarray | float, rows: np.ndarray) -> np.ndarray:
                return np.maximum(read, rows / model.route.free_rows) + 0.1 * rows / model.route.free_rows

            size = model.dense_bytes * passes(1, nodes)
            if experts := model.config.experts:
                size += model.expert_bytes * passes(
                    experts.share_read(np.maximum(nodes, 1)), nodes * experts.share_read(1)
                )
            return (size / _NOMINAL_BYTES_PER_S).astype(np.float32)

        return cls(roofline(target), roofline(small) if small else np.zeros(len(nodes), np.float32))

    @classmethod
    def plain(cls, batch: int, seconds: float = 1.0) -> "Costs":
        """With room for the roots alone."""
        return cls(np.full(batch + 1, seconds, np.float32), np.zeros(batch + 1, np.float32))

    def of_verifying(self, nodes: Array) -> Array:
        return jnp.take(self.verify, nodes, mode="clip")

    def of_drafting(self, nodes: Array) -> Array:
        """Past the curve's end, it goes on at the last slope."""
        beyond = jnp.maximum(nodes + 1 - len(self.draft), 0)
        return jnp.take(self.draft, nodes, mode="clip") + beyond * (self.draft[-1] - self.draft[-2])
