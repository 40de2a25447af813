import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.decode.loop import LoopState, prefill
from jaxinfer.hub import open_source
from jaxinfer.loading.speculator import VERSION, SpeculatorSource
from tests.checkpoints import edit_json
from tests.drafting import greedy_rows

FIXTURES = Path(__file__).parents[2] / "checkpoints"
MANIFEST = "jaxinfer-drafter.json"


def guesses_of(folder):
    """The last few logits of each place, and the tokens that they stand for."""
    model = jaxinfer.load(FIXTURES / "tiny-v1", dtype="float32", route="xla")
    drafter = SpeculatorSource.find(open_source(folder), open_source(FIXTURES / "tiny-v1")).read(None, model)

    @jax.jit
    def logits(model, drafter, sequences):
        state = prefill(model, drafter, LoopState.alone(model, drafter, sequences), 32)
        hidden = drafter.borrowing(model).outputs(state.draft, state.sequences.last_tokens, sequences.running)
        return drafter.net.logits(model, hidden, np.ones(hidden.shape[:2], bool))[0, :, -8:]

    return logits(model, drafter, greedy_rows([list(range(40, 60))], 32)), drafter.net.vocabulary[-8:]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_what_each_version_wrote_still_gives_the_same_logits(version):
    folder = FIXTURES / f"tiny-drafter-v{version}"
    assert json.loads((folder / MANIFEST).read_text())["version"] == version
    expected = json.loads((Path(__file__).parent / "written" / f"{folder.name}.json").read_text())
    logits, tokens = guesses_of(folder)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3)
    assert tokens.tolist() == expected["tokens"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / MANIFEST, version=VERSION + 1), "upgrade it"),
        (lambda folder: edit_json(folder / MANIFEST, version="1"), "is damaged"),
        (lambda folder: (folder / MANIFEST).unlink(), MANIFEST),
        (
            lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9]),
            "model.safetensors",
        ),
    ],
)
def test_a_damaged_or_later_drafter_is_refused(tmp_path, damage, message):
    damage(folder := shutil.copytree(FIXTURES / "tiny-drafter-v1", tmp_path / "drafter"))
    with pytest.raises(jaxinfer.ModelError, match=message):
        jaxinfer.LLM(FIXTURES / "tiny-v1", draft=folder)
