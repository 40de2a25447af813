import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxinfer import ModelError
from jaxinfer.bench.kernel_cases import random_weight
from jaxinfer.bench.synthetic import SHAPES
from jaxinfer.loading.shards import check_shards, shard_of
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import stack
from jaxinfer.quant.formats import LAYOUTS
from tests.families import SETTINGS, write_family
from tests.marks import slow_unless
from tests.quantized import values_of
from tests.speculators import CONFIGS

MORE_COPIES = [("qwen3", 1), ("qwen3_5_text", 1), ("olmo2", 2)]


def check(name, folder, *arguments):
    command = [sys.executable, "-m", "tests.sharding.on_devices", name, str(folder), *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=slow_unless(family == "mixtral")) for family in SETTINGS]
)
def test_four_devices_give_one_device_s_tokens_with_a_drafter(written, family):
    check("engine", written(family)[0])


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize(
    "family", ["gpt_oss", "qwen3_5_moe_text", "olmo2", "gemma4_small", "gemma4_moe", "qwen4_exp_text"]
)
def test_the_functions_and_their_gradients(written, family):
    check("functions", written(family)[0])


@pytest.mark.parametrize(
    ("family", "heads"), [("qwen2", 2), *(pytest.param(*case, marks=pytest.mark.slow) for case in MORE_COPIES)]
)
def test_copies_of_a_kv_head_train_as_one(tmp_path, family, heads):
    write_family(tmp_path, family, num_key_value_heads=heads)
    check("copied_heads", tmp_path)


def test_quantized_shares_on_every_route(tmp_path):
    write_family(tmp_path, "qwen3_moe", intermediate_size=192)
    check("formats", tmp_path)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("layout", ["split", "whole"], ids=["two split replicas", "three whole replicas"])
def test_replicas_share_out_the_prompts(tiny, layout):
    check("replicas", tiny, layout)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe_text", "deepseek_v3"])
def test_adapters_work_on_a_mesh(written, family):
    check("adapters", written(family)[0])


def test_new_weights_for_a_split_model(tiny):
    check("updates", tiny)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("kind", CONFIGS)
def test_trained_drafters_for_a_split_model(tmp_path, kind):
    check("trained_drafters", tmp_path, kind)


def test_training_shares_its_rows_among_devices(tiny):
    check("training", tiny)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quantized_matrix_is_cut_without_rounding_it_again(layout):
    kind = LAYOUTS[layout]
    weight = random_weight(kind, 12, 6 * kind.unit)
    spec = WeightSpec("down", 0, (Segment(12),), 6 * kind.unit, "inputs")
    shards = [values_of(shard_of(weight, spec, index, 2)) for index in range(2)]
    np.testing.assert_array_equal(np.hstack(shards), values_of(weight))
    with pytest.raises(ModelError, match=f"groups of {kind.unit} .* 4 ways"):
        shard_of(weight, spec, 0, 4)

    mixed = stack([weight, np.ones((2, 6 * kind.unit), np.float32)])
    queries, keys = shard_of(mixed, spec._replace(segments=(Segment(6, 2), Segment(1, 2)), split="segments"), 2, 3)
    np.testing.assert_array_equal(values_of(queries), values_of(weight)[8:])
    assert len(keys) == 2


def test_a_count_that_does_not_divide_is_told_those_that_do():
    with pytest.raises(ModelError, match=r"48 heads do not divide among 5 devices; it can be split over 1, 2, 4, 8$"):
        check_shards(SHAPES["Qwen3.5-27B"], 5)
