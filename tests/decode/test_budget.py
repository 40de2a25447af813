import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer.decode.budget import Budget, Costs
from jaxinfer.decode.verify import Tree
from tests.drafting import FREE, NODES, cpu_like


def verified(costs, chance, *, rows=1, running=None, speedup=1.0, trust=1.0):
    """How many nodes of row 0's chain pay."""
    running = jnp.arange(rows) < (running or rows)
    budget = Budget.of(costs, running, jnp.full(rows, speedup), jnp.full(rows, trust))
    parents = jnp.tile(jnp.maximum(jnp.arange(budget.nodes) - 1, 0), (rows, 1))
    chances = jnp.full(parents.shape, chance).at[:, 0].set(1)
    return int(budget.select(budget.path_chances(chances, Tree(parents, parents, chances > 0).ancestry()))[0].sum())


@pytest.mark.parametrize("chance", [0.3, 0.6, 0.8, 0.95])
def test_at_the_best_rate_the_size_is_the_one_that_gives_that_rate(chance):
    rates = np.cumsum(chance ** NODES[:16]) / cpu_like().verify[1:]
    assert verified(cpu_like(), chance, speedup=rates.max()) == rates.argmax() + 1


def test_trees_shrink_as_the_batch_grows_and_as_trust_falls():
    alone = verified(cpu_like(), 0.8, speedup=1.5)
    assert verified(FREE, 0.8) > alone > verified(cpu_like(4), 0.8, rows=4, speedup=1.5)
    assert verified(cpu_like(4), 0.8, rows=4, running=1, speedup=1.5) == alone
    assert alone > verified(cpu_like(), 0.8, speedup=1.5, trust=0.5) > verified(cpu_like(), 0.8, trust=0.01) == 1


def test_where_a_node_costs_a_whole_step_nothing_is_drafted():
    assert verified(Costs(NODES[:17], 0 * NODES[:17]), 0.99) == 1


def test_with_experts_a_long_copy_pays_where_no_short_guess_does(written):
    costs = Costs.assumed(jaxinfer.load(written("mixtral")[0], route="xla"), None, 1)
    steps = np.diff(costs.verify[1:]) / costs.verify[1]
    assert steps[0] > 0.4 > 0.02 > steps[-1]
    for chance in (0.3, 0.6, 0.8, 0.95):
        rates = np.cumsum(chance ** NODES[:16]) / costs.verify[1:] * costs.verify[1]
        assert verified(costs, chance, speedup=rates.max()) == rates.argmax() + 1
    assert (verified(costs, 0.3), verified(costs, 0.95, speedup=3)) == (1, 16)
