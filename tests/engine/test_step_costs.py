import numpy as np
import pytest

import jaxinfer
from jaxinfer.engine import step_costs

NOISY = {1: 61.0, 2: 60.0, 4: 66.0, 5: 95.0, 6: 80.0, 8: 96.0, 16: 176.0}


@pytest.fixture
def timed(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(step_costs, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(step_costs, "time_passes", lambda model, *shape: calls.append(shape[:2]) or NOISY)
    return calls


def test_the_curve_ignores_noise(model, timed):
    verify = step_costs.measured_costs(model, None, 1).verify
    np.testing.assert_allclose(verify[[1, 2, 3, 4, 5, 6, 8, 12, 16]], [60, 60, 63, 66, 73, 80, 96, 136, 176])


def test_each_shape_is_measured_once_unless_its_file_is_damaged(model, timed, tmp_path):
    for batch in (1, 1, 8, 1):
        step_costs.measured_costs(model, model, batch)
    assert timed == [(1, 16), (1, 8), (8, 8)]
    for damage in (b"", b"[]", b"\xff", b'{"seconds": {"1": NaN}}', b'{"seconds": {}}'):
        timed.clear()
        for path in tmp_path.glob("costs/*"):
            path.write_bytes(damage)
        assert step_costs.measured_costs(model, None, 1).verify[1] == 60
        assert timed == [(1, 16)]


def test_a_folder_that_cannot_be_written_is_reported(model, timed, tmp_path, caplog):
    (tmp_path / "costs").write_text("a file")
    assert step_costs.measured_costs(model, None, 1).verify[16] == 176
    assert "Cannot keep" in caplog.text


def test_a_batch_is_timed_from_half_empty_to_full(model):
    seconds = step_costs.time_passes(model, 8, 8)
    assert (min(seconds), max(seconds)) == (4, 64)
    assert min(seconds.values()) > 0


def test_the_curve_of_a_model_with_experts_may_flatten(written, timed, monkeypatch):
    monkeypatch.setattr(step_costs, "time_passes", lambda *_: {1: 10.0, 2: 16.0, 4: 30.0, 8: 28.0, 16: 36.0})
    verify = step_costs.measured_costs(jaxinfer.load(written("mixtral")[0]), None, 1).verify
    np.testing.assert_allclose(verify[[1, 2, 3, 4, 8, 12]], [10, 16, 22, 28, 28, 32])
