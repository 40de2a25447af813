"""What the tests of drafting share."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import Drafter, Proposal
from jaxinfer.decode.budget import Costs
from jaxinfer.decode.sequences import Sequences

NODES = np.arange(65, dtype=np.float32)
FREE = Costs(np.ones(17, np.float32), np.zeros(17, np.float32))


def cpu_like(batch=1, draft=0.1):
    """Four nodes cost little more than one, and each further node a sixth of a step."""
    verify = np.maximum(1 + 0.02 * (NODES - 1), 1.06 + (NODES - 4) / 6)[: min(16 * batch, 64) + 1]
    return Costs(verify, draft * verify)


def free_costs(target, small, batch, timer=None):
    """In place of `Costs.assumed`, by which a model's twin is too dear to draft for it."""
    return Costs(np.ones(16 * batch + 1, np.float32), np.zeros(16 * batch + 1, np.float32))


def greedy_rows(prompts, width):
    tokens = jnp.array([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts])
    return Sequences.greedy(tokens, jnp.array([len(prompt) for prompt in prompts]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Braggart(Drafter):
    """Always sure of a long chain of one token."""

    token: int = field(metadata={"static": True})

    def propose(self, state, sequences, budget):
        return Proposal.chain(jnp.full((len(sequences.lengths), 40), self.token), 1.0), state
