import contextlib
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxinfer
from jaxinfer import ModelError
from jaxinfer.hub import open_source
from jaxinfer.learning import folder as folder_module
from jaxinfer.learning.folder import LearningFolder, check_folder
from jaxinfer.text.tokenizer import require_tokenizer
from tests.checkpoints import BYTE_TOKENS, edit_json
from tests.learning.made_up import made_up_adapter, made_up_sample

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"


@pytest.fixture(scope="module")
def stored():
    """The committed model, as both the target and the drafter, with its tokenizer."""
    return jaxinfer.load(CHECKPOINTS / "tiny-v1"), require_tokenizer(open_source(CHECKPOINTS / "tiny-v1"))


@pytest.fixture
def open_folder(stored):
    model, tokenizer = stored
    return lambda path, target=model, network=model: contextlib.closing(
        LearningFolder(path, target, tokenizer, network)
    )


@pytest.fixture
def version_1(tmp_path):
    return shutil.copytree(CHECKPOINTS / "tiny-learning-v1", tmp_path / "learned")


def fill(folder, network):
    for seed in (10, 11, 12):
        folder.add(made_up_sample(seed, is_greedy=seed == 11))
    folder.save_adapter(made_up_adapter(network))
    folder.mark_used(1)


def assert_is_filled(folder, network):
    expected = {number: made_up_sample(10 + number, is_greedy=number == 1) for number in range(3)}
    np.testing.assert_equal(folder.samples, expected)
    np.testing.assert_equal(folder.adapter, made_up_adapter(network))
    assert folder.first_new_sample == 2


def test_a_folder_is_private_and_opens_as_it_was_left(open_folder, stored, tmp_path):
    with open_folder(tmp_path / "new") as folder:
        fill(folder, stored[0])
    with open_folder(tmp_path / "new") as folder:
        assert_is_filled(folder, stored[0])
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700


def test_a_folder_of_version_1_opens_whole(open_folder, stored, version_1):
    with open_folder(version_1) as folder:
        assert_is_filled(folder, stored[0])


def test_only_the_newest_samples_are_kept_and_each_prompt_once(open_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "MAX_SAMPLES", 3)
    with open_folder(tmp_path) as folder:
        for seed in (1, 2, 3, 4, 4, 5, 3):
            folder.add(made_up_sample(seed))
        folder.add(made_up_sample(4, reply_tokens=2))
    with open_folder(tmp_path) as folder:
        kept = [(sample.prompt_hash, len(sample.top_tokens)) for sample in folder.samples.values()]
    assert kept == [(3, 7), (5, 7), (4, 2)]


def test_a_sample_that_training_could_not_use_is_not_kept(open_folder, tmp_path):
    sample = made_up_sample(1)
    with open_folder(tmp_path) as folder:
        folder.add(sample._replace(top_logprobs=sample.top_logprobs * np.nan))
        folder.add(sample._replace(tokens=sample.tokens + BYTE_TOKENS))
        assert not folder.samples


def test_a_torn_sample_is_dropped_and_the_others_stay(open_folder, version_1, caplog):
    torn = version_1 / "samples" / "1.safetensors"
    torn.write_bytes(torn.read_bytes()[:-9])
    with open_folder(version_1) as folder:
        assert list(folder.samples) == [0, 2]
    assert "damaged sample" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit_json(path / "jaxinfer-learning.json", version=2), "format version 2.*upgrade"),
        (lambda path: (path / "jaxinfer-learning.json").write_text("[]"), "jaxinfer-learning.json is damaged"),
        (lambda path: (path / "adapter.safetensors").write_bytes(b"torn"), "adapter.safetensors is damaged; delete"),
        (lambda path: (path / "jaxinfer-learning.json").unlink(), "holds other files"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_and_left_as_it_is(open_folder, version_1, spoil, message):
    def contents():
        return {path: path.read_bytes() for path in version_1.rglob("*.*")}

    spoil(version_1)
    before = contents()
    with pytest.raises(ModelError, match=f"cannot learn in .*learned: .*{message}"):
        open_folder(version_1)
    assert contents() == before


def test_a_folder_serves_only_its_own_models(open_folder, stored, version_1):
    model, _ = stored
    retrained = replace(model, params=replace(model.params, final_norm=model.params.final_norm + 1))
    deeper = replace(model, config=replace(model.config, blocks=model.config.blocks * 2))
    with pytest.raises(ModelError, match="another drafter"):
        open_folder(version_1, network=retrained)
    with pytest.raises(ModelError, match="another target"):
        open_folder(version_1, target=deeper)
    with open_folder(version_1, target=retrained) as folder:
        assert len(folder.samples) == 3


def test_a_folder_has_one_user_at_a_time(open_folder, tmp_path):
    with open_folder(tmp_path), pytest.raises(ModelError, match="another LLM or server is learning there"):
        open_folder(tmp_path)
    with open_folder(tmp_path), pytest.raises(ModelError, match="another LLM or server is learning there"):
        check_folder(tmp_path)
