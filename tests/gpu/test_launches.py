"""What a step of the 8B loop launches on an H100, read from XLA's output."""

import jax
import pytest

from tests.gpu.test_compile import compiled, needs_plugin

pytestmark = needs_plugin


def loop(route, quant, layers):
    return compiled(route, quant, str(layers), module="launches")


def test_a_step_is_few_launches_in_one_graph_and_fills_the_card():
    """XLA fuses a deep model otherwise than a shallow one, so it takes the whole depth."""
    short, whole = loop("pallas", "int4", 2), loop("one-graph", "int4", 32)
    assert (whole["launches"] - short["launches"]) // 30 <= 13  # a layer's, and any that a commit spends on it
    assert short["layers_in_one_graph"]
    assert "While" in short["outermost"]
    assert whole["outermost"] == ["CommandBuffer"]
    assert whole["longest_sort"] < 1000  # so never the vocabulary
    assert whole["fewest_programs"] >= 132
    if jax.__version_info__ < (0, 11):  # later releases leave Triton's PTX out of XLA's dump
        assert short["load_bytes"] == [16]


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["fp8", "int8", "none"])
def test_the_hopper_route_multiplies_every_matrix_in_mosaic(quant):
    report = loop("hopper", quant, 2)
    assert report["hopper_kernels"] == 4 * 2 + 1
    assert report["layers_in_one_graph"]
