"""Test cases for lookup's kernels: the tables learn from a tree, and then a tree grows from them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.gpu.operations import Lookup
from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.backends.route import Route
from jaxinfer.bench.kernel_cases import KernelCase, cases_for, random_tree
from jaxinfer.decode.budget import MAX_NODES, Budget, Costs, draft_pass_nodes
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import SUCCESSORS, Tree, Verdict
from jaxinfer.spec.lookup import empty_tables

_VOCABULARY = 24  # so few tokens that n-grams repeat
_WIDTH = 2500
_LESSONS = 2  # verified trees to learn from; the second updates what the first wrote


@cases_for.register
def _lookup(operation: Lookup, counts: Sequence[int]) -> list[KernelCase]:
    """Two cases, whatever `counts` is: one is greedy, and one has groups of samples and a grammar."""
    return [KernelCase(_learn_and_grow, lookup_inputs(seed=0, is_sampled=is_sampled)) for is_sampled in (False, True)]


def lookup_inputs(*, seed: int, is_sampled: bool) -> tuple[Sequences, list[tuple[Tree, Verdict]]]:
    """Four random sequences, and verified trees for the lookup tables to learn from.

    The first two rows share a scope and a prompt, and the last row has ended.
    """
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, _VOCABULARY, (4, _WIDTH), np.int32)
    tokens[0, -50:] = tokens[0, 100:150]  # a match that is longer than any that is counted
    tokens[1, :7] = tokens[0, -7:]
    sequences = Sequences.greedy(jnp.asarray(tokens), jnp.array([_WIDTH, 7, 2, 90], jnp.int32))
    sequences = sequences._replace(plan=RunPlan(sampled=is_sampled), status=sequences.status.at[-1].set(1))
    sequences = sequences.with_settings(scopes=jnp.asarray(rng.integers(0, 2**32, (3, 2), np.uint32)[[0, 0, 1, 2]]))
    if is_sampled:
        seeds = jnp.asarray(rng.integers(0, 2**32, (4, 2), np.uint32))
        rule = sequences.rule._replace(temperature=jnp.array([0.7, 1, 0, 1], jnp.float32), seed=seeds)
        sequences = sequences.with_settings(rule=rule, in_group=jnp.array([True, True, False, True]))
        sequences = sequences._replace(next_masks=jnp.asarray(rng.integers(0, 2**32, (4, 1), np.uint32)))

    def random_verified_tree() -> tuple[Tree, Verdict]:
        tree = random_tree(rng, 4, MAX_NODES)
        shape = *tree.tokens.shape, SUCCESSORS
        successors = rng.random((*shape[:2], _VOCABULARY)).argsort()[..., :SUCCESSORS].astype(np.int32)
        probabilities = -np.sort(-rng.dirichlet(np.full(SUCCESSORS, 0.5), shape[:2])).astype(np.float32)
        probabilities[2, 3] = np.nan
        tree_tokens = jnp.asarray(rng.integers(0, _VOCABULARY, shape[:2], np.int32)).at[:, 0].set(sequences.last_tokens)
        verdict = Verdict(tree.live, tree.tokens, jnp.asarray(successors), jnp.asarray(probabilities))
        return tree._replace(tokens=tree_tokens), verdict

    return sequences, [random_verified_tree() for _ in range(_LESSONS)]


def _learn_and_grow(route: Route, sequences: Sequences, lessons: list[tuple[Tree, Verdict]]) -> Array:
    """Updates empty tables with the verified trees, and then grows a draft tree from the tables.

    Returns [rows, nodes, 4]: each node's token, parent, chance and path chance, all scaled to at most 1.
    """
    tables = empty_tables(route, _VOCABULARY)
    for tree, verdict in lessons:
        tables = tables.learn(sequences, tree, verdict)
    batch = len(sequences.lengths)
    seconds = np.ones(batch * MAX_NODES + 1, np.float32)
    budget = Budget.of(Costs(seconds, seconds), sequences.running, jnp.ones(batch), jnp.linspace(1, 0.8, batch))
    budget = budget._replace(loops_wait_for_host=True)
    count = draft_pass_nodes(MAX_NODES)
    builder = tables.new_tree(sequences, budget._replace(prices=budget.prices[:count]), max_nodes=2 * count + 1)
    nodes = tables.grow(builder, sequences, budget, count).nodes
    fields = nodes.tokens / _VOCABULARY, nodes.parents / MAX_NODES, nodes.chances, nodes.path_chances
    return jnp.where(nodes.path_chances[..., None] > 0, jnp.stack(fields, axis=-1), 0)
