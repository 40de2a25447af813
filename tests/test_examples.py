import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from scripts.examples import classify, grpo, kernel_alone, reinforce, reward_model, steering
from tests.checkpoints import SMOLLM


def test_the_policy_learns_and_only_the_first_round_compiles(tiny, compilations):
    training = reinforce.train(tiny, rounds=40, learning_rate=3e-3)
    rounds = [next(training)]
    compilations.clear()
    rounds += training
    assert not compilations
    assert max(report.mismatch for report in rounds) < 1e-3
    assert np.mean([report.reward for report in rounds[-5:]]) > rounds[0].reward + 0.3
    assert rounds[-1].reply.isupper() and not rounds[0].reply.isupper()


@pytest.mark.slow
def test_a_real_model_tells_praise_from_blame_and_sense_from_noise(tmp_path):
    texts = ["I loved this film, it was wonderful.", "This was awful, and I hated it.", "film was it this I, loved"]
    (tmp_path / "texts.txt").write_text("\n\n".join(texts))
    rows = list(map(json.loads, CliRunner().invoke(classify.main, [str(tmp_path / "texts.txt")]).stdout.splitlines()))
    assert [row["text"] for row in rows] == texts
    assert [row["label"] for row in rows[:2]] == ["positive", "negative"]
    assert rows[2]["perplexity"] > 5 * rows[0]["perplexity"]


@pytest.mark.slow
def test_grpo_raises_a_real_model_s_held_out_reward():
    before, after = grpo.train(SMOLLM, steps=5, learning_rate=5e-4, report_every=5)
    assert after.held_out > before.held_out + 0.4
    assert after.mismatch < 0.2


def test_a_flax_module_trains_and_comes_back_from_orbax(tiny, tmp_path):
    trained, restored = reward_model.train_and_restore(tiny, 30, tmp_path / "state")
    assert (np.sign(trained) == 2 * reward_model.LABELS - 1).all() and np.abs(trained).min() > 1
    np.testing.assert_array_equal(restored, trained)


def test_a_kernel_runs_without_the_engine():
    program = f"import runpy, sys; sys.modules['jaxinfer'] = None; runpy.run_path({kernel_alone.__file__!r})['main']()"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert 0 < float(printed.split()[-1]) < 0.01


@pytest.mark.slow
def test_a_steering_vector_moves_a_real_model_s_mood(tmp_path):
    result = CliRunner().invoke(steering.main, ["--out", str(tmp_path / "effect.png")], catch_exceptions=False)
    moods = np.array([line.split()[2:] for line in result.stdout.splitlines()[1:]], float)
    assert (moods[:, 1] < moods[:, 3] - 0.5).all() and moods[:, 5].mean() > moods[:, 3].mean()
    assert (tmp_path / "effect.png").read_bytes().startswith(b"\x89PNG")
