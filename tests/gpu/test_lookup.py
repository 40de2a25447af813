"""Lookup's kernels, executed, against the plain JAX that they stand in for."""

from dataclasses import dataclass, replace
from unittest import mock

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.gpu.operations import Lookup
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.bench.lookup_cases import lookup_inputs
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.decode.budget import Costs, tree_nodes
from jaxinfer.spec.lookup import empty_tables
from scripts.gpu.cross_compile import CARDS
from tests.gpu.cuda_process import in_cuda_process, needs_cuda_plugin
from tests.gpu.executed import executing
from tests.gpu.executed_trials import execute_trial, on_every_card
from tests.marks import slow

pytestmark = needs_cuda_plugin


@dataclass(frozen=True)
class OnlyLookupRoute(GpuRoute):
    """All else is XLA's, so that the models give the same bits with and without the kernels."""

    card: Card

    def lookup_kernels(self):
        return Kernel("mosaic").route(self.card).lookup_kernels()


@pytest.mark.parametrize(("card", "operation"), on_every_card([Lookup()], in_ci=1))
def test_the_trees_are_those_of_plain_jax(card, operation):
    trial = in_cuda_process(execute_trial, card, operation, ())
    assert trial.launched == {"new_tree", "grow_tree", "blend_successors", "write_successors"}
    assert trial.error < 1e-6


def differences_of_tables(card, vocabulary):
    """For each array of the tables: how far the kernels' is from plain JAX's, and whether anything was learned."""
    sequences, lessons = lookup_inputs(seed=1, is_sampled=True)

    @jax.jit
    def learned(tables):
        for tree, verdict in lessons:
            tables = tables.learn(sequences, tree, verdict)
        return jax.tree.leaves(tables)

    expected = learned(empty_tables(GpuRoute(), vocabulary))
    with executing(card):
        actual = jax.device_get(learned(empty_tables(OnlyLookupRoute(Card(CARDS[card].capability)), vocabulary)))
    pairs = zip(actual, expected, strict=True)
    return [(float(np.abs(np.float64(ours) - np.float64(theirs)).max()), bool(ours.any())) for ours, theirs in pairs]


@pytest.mark.parametrize("vocabulary", [5, slow(24)])
def test_the_tables_are_those_of_plain_jax_also_where_entries_collide(vocabulary):
    for difference, has_learned in in_cuda_process(differences_of_tables, "sm_90", vocabulary):
        assert difference < 1e-6
        assert has_learned


def steps_with_a_draft_model(card, batch):
    """The steps of each row, without and with the kernels. Each pass of the draft model revises the tree."""
    prompts = np.tile(np.random.default_rng(0).integers(0, 131, (batch, 5)), 3)
    nodes = batch * tree_nodes(batch) + 1
    costs = Costs(np.ones(nodes, np.float32), np.zeros(nodes, np.float32))

    def steps(route):
        model = random_model(SHAPES["tiny"], route, "float32", None)
        draft = random_model(replace(model.config, blocks=model.config.blocks[:1]), route, "float32", None)
        with mock.patch.object(Costs, "assumed", return_value=costs):
            result = jaxinfer.generate(model, prompts, [15] * batch, max_tokens=24, draft=draft, presence_penalty=-2.0)
        return result.steps.tolist()

    expected = steps(GpuRoute())
    with executing(card) as launches:
        actual = steps(OnlyLookupRoute(Card(CARDS[card].capability)))
    assert "grow_tree" in {launch.kernel.name for launch in launches}
    return expected, actual


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("batch", [2, 32], ids=["trees of 16", "trees of 2"])
def test_a_draft_model_takes_the_steps_that_it_takes_without_the_kernels(batch):
    expected, actual = in_cuda_process(steps_with_a_draft_model, "sm_90", batch)
    assert actual == expected
    assert min(actual) < 20
