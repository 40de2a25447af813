import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.decode.verify import Tree

NODES = 9
small_tokens = st.lists(st.integers(0, 1), min_size=NODES, max_size=NODES)
parent_lists = st.tuples(*(st.integers(0, max(0, node - 1)) for node in range(NODES)))
accepted = jax.jit(lambda tree, choices: tree.accepted(choices, tree.ancestry()))


@given(small_tokens, parent_lists, small_tokens, st.integers(1, NODES))
def test_acceptance_is_a_walk_from_the_root(tokens, parents, choices, live):
    walk = [0]
    for node in range(1, live):
        if parents[node] == walk[-1] and tokens[node] == choices[walk[-1]]:
            walk.append(node)
    tree = Tree(np.array([tokens]), np.array([parents]), np.arange(NODES)[None] < live)
    assert np.flatnonzero(accepted(tree, np.array([choices]))).tolist() == walk
