import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import DraftState
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import as_tree
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.spec.lookup import LookupDrafter
from jaxinfer.spec.lookup_tables import LookupTables
from tests.drafting import FREE, greedy_rows

EMPTY = LookupTables.empty(258)


@jax.jit
def propose(tables, sequences):
    budget = Budget.of(FREE, sequences.running, jnp.ones(1), jnp.ones(1))
    return as_tree(LookupDrafter().propose(DraftState(tables), sequences, budget)[0], sequences, 16, 258)[0]


def paths(tables, context):
    tree = propose(tables, greedy_rows([context], 64))
    tokens = np.asarray(tree.tokens[0])
    return [tokens[mask][1:].tolist() for mask in np.asarray(tree.ancestry()[0])[1:] if mask.any()]


def verdict(successors, probabilities):
    padding = [(0, 0), (0, 0), (0, 8 - len(successors[0]))]
    return Verdict(None, None, jnp.pad(jnp.array([successors]), padding), jnp.pad(jnp.array([probabilities]), padding))


def test_lookup_copies_from_the_longest_match_and_not_the_latest():
    assert paths(EMPTY, [1, 2, 3, 4, 50, 51, 52, 9, 4, 60, 1, 2, 3, 4])[:3] == [[50], [50, 51], [50, 51, 52]]


def test_a_long_match_fills_the_tree_and_no_match_leaves_it_empty():
    assert paths(EMPTY, [*range(1, 40), *range(1, 20)])[-1] == list(range(20, 35))
    assert paths(EMPTY, [1, 2, 3]) == []


def test_every_verified_node_teaches_the_table_and_the_tree_branches():
    tree = Tree(jnp.array([[7, 20, 30]]), jnp.array([[0, 0, 0]]), jnp.array([[True, True, False]]))
    seen = verdict([[20, 30], [21, 22], [31, 32]], [[0.6, 0.4], [0.9, 0.0], [1.0, 0.0]])
    tables = EMPTY.learn(greedy_rows([[6, 7]], 64), tree, seen)
    assert sorted(paths(tables, [6, 7])) == [[20], [20, 21], [30]]
    # A copy and the table that agree make one node.
    assert [path for path in paths(tables, [7, 30, 6, 7]) if len(path) == 1].count([30]) == 1


def test_nan_never_enters_the_table():
    tables = EMPTY.learn(greedy_rows([[7]], 64), Tree.root(jnp.array([7])), verdict([[1]], [[np.nan]]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tables))
