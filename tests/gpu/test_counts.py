"""What decides the kernels' speed, as the executor counts it. With `-s`, the tests print the figures of the docs."""

from typing import NamedTuple

import jax
import pytest

from jaxinfer.backends.gpu.kernels import Card, candidates
from jaxinfer.backends.gpu.operations import Attention, Matmul
from jaxinfer.backends.reference.attention import AttentionOptions
from jaxinfer.bench.kernel_cases import attention_inputs, cases_for
from jaxinfer.quant.formats import INT4
from scripts.gpu.cross_compile import CARDS
from tests.gpu.cuda_process import in_cuda_process, needs_cuda_plugin
from tests.gpu.executed import executing
from tests.gpu.ptx.counts import Executed
from tests.marks import slow

pytestmark = needs_cuda_plugin

LAYER = {  # of Llama-3.1-8B
    "qkv": {"outputs": 6144, "inputs": 4096, "normed": True},
    "out": {"outputs": 4096, "inputs": 4096},
    "gate-up": {"outputs": 28_672, "inputs": 4096, "normed": True, "gated": True},
    "down": {"outputs": 4096, "inputs": 14_336},
}
STORED = {"int4": INT4.layout, "bfloat16": "bfloat16"}


class MatmulCounts(NamedTuple):
    read: float  # by all of its launches, over the weight's bytes
    distinct: float  # the same, less what one launch reads again
    intensity: float  # the matmul launch's operations for each byte that it reads
    step: Executed


def _first_route(card, operation):
    engine_card = Card(CARDS[card].capability)
    return candidates(operation, engine_card)[0].route(engine_card)


def count_matmul(card, stored, matrix, rows):
    operation = Matmul(STORED[stored], "bfloat16", **LAYER[matrix])
    [(run, arguments)] = cases_for(operation, [rows])
    with executing(card) as launches:
        jax.block_until_ready(jax.jit(run, static_argnums=0)(_first_route(card, operation), *arguments))
    [matmul] = [launch.counts for launch in launches if launch.kernel.name.endswith("matmul")]
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments[-1]))
    return MatmulCounts(
        read=sum(launch.counts.read_bytes for launch in launches) / weight_bytes,
        distinct=sum(launch.counts.distinct_bytes for launch in launches) / weight_bytes,
        intensity=matmul.tensor_operations / matmul.read_bytes,
        step=matmul.step,
    )


def cases(cards, in_ci=None):
    every = [(card, stored, matrix) for card in cards for stored in STORED for matrix in LAYER]
    return [case if case == in_ci else slow(*case) for case in every]


def assert_lean_step(step):
    assert step.barriers <= 4
    assert step.global_loads == 0
    assert step.full_waits <= 1


@pytest.mark.parametrize(("card", "stored", "matrix"), cases(CARDS, in_ci=("sm_90", "int4", "down")))
def test_decoding_reads_little_but_the_weights(card, stored, matrix):
    counts = in_cuda_process(count_matmul, card, stored, matrix, 1)
    assert 1 <= counts.read <= 1.05
    assert_lean_step(counts.step)


@pytest.mark.parametrize(("card", "stored", "matrix"), cases(["sm_89", "sm_90"]))
def test_a_tree_reads_the_activations_again_and_the_weights_once(card, stored, matrix):
    """Each program reads all of its inputs, and the splits exchange their sums. The L2 cache holds both."""
    counts = in_cuda_process(count_matmul, card, stored, matrix, 16)
    assert counts.distinct <= 1.35
    assert_lean_step(counts.step)


@pytest.mark.parametrize(("card", "stored", "matrix"), cases(["sm_89", "sm_90"]))
def test_prefill_does_many_operations_for_each_byte(card, stored, matrix):
    counts = in_cuda_process(count_matmul, card, stored, matrix, 512)
    assert_lean_step(counts.step)
    assert counts.intensity >= SHORT_OF_128.get((card, stored, matrix), 128)


# The registers bound a tile, so only a cluster's multicast reaches 128 everywhere. docs/performance.md has the reasons.
SHORT_OF_128 = {
    **{("sm_89", "int4", matrix): 115 for matrix in ("qkv", "out", "down")},
    **{("sm_89", "bfloat16", matrix): 49 for matrix in ("qkv", "out", "down")},
    ("sm_89", "bfloat16", "gate-up"): 85,
    ("sm_90", "bfloat16", "out"): 120,  # 128 without the residual
    ("sm_90", "bfloat16", "down"): 125,
}


def count_partial_sums(card, length, nodes, live_nodes):
    """The bytes that attention's first launch writes in a layer of Llama-3.1-8B."""
    tree, past = attention_inputs([length], nodes, 32, 8, 128, "bfloat16", chain=True)
    tree = tree._replace(mask=tree.mask.at[:, live_nodes:].set(False))
    route = _first_route(card, Attention(32, 8, 128, "bfloat16"))
    with executing(card) as launches:
        jax.block_until_ready(jax.jit(lambda *inputs: route.attention(*inputs, AttentionOptions(0.1)))(tree, past))
    return launches[0].counts.written_bytes


@pytest.mark.parametrize(
    ("length", "nodes", "live_nodes", "splits"), [(100, 16, 3, 2), slow(1000, 1, 1, 16), slow(1000, 16, 16, 16)]
)
def test_attention_writes_no_sums_for_empty_splits_and_dead_rows(length, nodes, live_nodes, splits):
    sums = live_nodes * 32 * 128
    peaks_and_totals = 2 * 8 * 64
    assert in_cuda_process(count_partial_sums, "sm_90", length, nodes, live_nodes) == 4 * splits * (
        sums + peaks_and_totals
    )
