"""What a step of the 8B loop launches on an H100, read from XLA's output."""

import functools

import jax
import pytest

from tests.gpu.test_compile import compiled, needs_plugin

pytestmark = needs_plugin


@functools.cache
def loop(route, quant, layers):
    return compiled(route, quant, str(layers), module="launches")


def short():
    return loop("pallas", "int4", 2)


def whole():
    return loop("one-graph", "int4", 32)


def test_a_layer_takes_thirteen_launches_and_a_commit_adds_none():
    assert (whole()["launches"] - short()["launches"]) // 30 <= 13


def test_the_layers_are_one_graph_and_the_whole_loop_can_be():
    assert short()["layers_in_one_graph"]
    assert "While" in short()["outermost"]
    assert whole()["outermost"] == ["CommandBuffer"]


def test_the_vocabulary_is_never_sorted():
    assert whole()["longest_sort"] < 1000


def test_few_rows_still_fill_every_multiprocessor():
    assert whole()["fewest_programs"] >= 132


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later releases leave Triton's PTX out of XLA's dump")
def test_weights_are_loaded_sixteen_bytes_at_a_time():
    assert short()["load_bytes"] == [16]


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["fp8", "int8", "none"])
def test_the_hopper_route_multiplies_every_matrix_in_mosaic(quant):
    report = loop("hopper", quant, 2)
    assert report["hopper_kernels"] == 4 * 2 + 1
    assert report["layers_in_one_graph"]
