import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxinfer import LLM, ModelError
from jaxinfer.cli.tune import tune_kernels
from jaxinfer.evals import tuning
from jaxinfer.evals.kernels import random_weight
from jaxinfer.evals.tuning import Trial, try_plans, winner
from jaxinfer.formats import INT4, INT8
from jaxinfer.ops import device, pallas, plans
from jaxinfer.ops.pallas import PallasRoute
from jaxinfer.ops.plans import Matmul, Plan, Tuning, saved_tuning, tuning_file
from pallas_kernels import Tiles


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_TILES", (Tiles(), Tiles(outputs=16, programs=1)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_kernel_that_is_wrong_or_fails_cannot_win(monkeypatch, dtype):
    weight, multiply = jax.device_put(random_weight(INT4, 40, 1024)), pallas.pallas_kernels.quantized_matmul

    def faulty(*arrays, tiles, **options):
        if tiles.outputs:
            raise NotImplementedError("too large\nfor shared memory")
        return 1.1 * multiply(*arrays, tiles=tiles, **options)

    monkeypatch.setattr(pallas.pallas_kernels, "quantized_matmul", faulty)
    trials = try_plans(PallasRoute(interpret=True), Matmul.of(weight, 3, dtype), [weight])
    assert [trial.fault for trial in trials] == ["it is wrong by 1.0e-01", None, "too large"]
    assert winner(trials).way == Plan("xla")
    with pytest.raises(ModelError, match="no kernel passes"):
        winner(trials[::2])


def test_noise_does_not_unseat_the_usual_way():
    assert [winner([Trial("usual", 1), Trial("other", time)]).way for time in (0.99, 0.9)] == ["usual", "other"]


def test_a_card_uses_what_was_saved_for_it_unless_that_is_damaged(monkeypatch, caplog):
    monkeypatch.setattr(device, "_gpu_generation", lambda: 9)
    monkeypatch.setattr(device, "choose_route", device.choose_route.__wrapped__)
    weight, plan = random_weight(INT8, 64, 64), Plan("hopper", Tiles(128, 512, 6))
    assert device.choose_route().name == "pallas"
    with pytest.raises(ModelError, match="bench --tune"):
        device.choose_route("pallas-tuned")

    Tuning(((Matmul.of(weight, 16, "bfloat16"), plan),)).with_graph("one loop", True).save()
    route = device.choose_route()
    assert route.name == device.available_routes()[0] == "pallas-tuned"
    assert [route.plan(weight, rows, "bfloat16") for rows in (1, 16, 17)] == [plan, plan, Plan("triton")]
    assert route.plan(weight, 16, "float32") == Plan("triton")
    assert route.loop_options("one loop")
    assert not route.loop_options("another")
    assert device.choose_route("pallas") == PallasRoute()

    tuning_file().write_text(json.dumps({"plans": [[1]]}))
    assert device.choose_route().name == "pallas"
    assert "writes it again" in caplog.text


@pytest.mark.slow
def test_the_loop_is_tried_with_its_own_drafter():
    llm = LLM("checkpoints/tiny-v1", draft="checkpoints/tiny-drafter-v1", route="pallas-interpret", cache_tokens=256)
    assert [trial.fault for trial in tuning.try_graphs(llm.model, llm.drafter, llm.model.route, Tuning())] == [None] * 2


@pytest.mark.slow
def test_a_tuned_model_gives_the_same_logits(tiny, capsys):
    import jaxinfer

    llm = LLM(tiny, quant="int8", dtype="float32", route="pallas-interpret", draft="none", cache_tokens=256)
    tune_kernels(llm)
    assert len(saved_tuning().plans) == len(capsys.readouterr().out.splitlines()) - 2 >= 4 * 3
    tuned, tokens = replace(llm.model, route=replace(llm.model.route, tuning=saved_tuning())), np.arange(9)[None]
    np.testing.assert_allclose(jaxinfer.logits(tuned, tokens), jaxinfer.logits(llm.model, tokens), atol=1e-4)
