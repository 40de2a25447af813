import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import executable_cache as caching
from jaxinfer.engine import programs
from jaxinfer.engine.executable_cache import ExecutableCache
from tests.checkpoints import edit_json


def reply(folder):
    return LLM(folder, draft="none").generate("abc", SamplingParams(max_tokens=4))[0].logprobs


@pytest.fixture
def restarted(tmp_path, monkeypatch):
    """Replies as a new process would."""

    def run(folder):
        monkeypatch.setattr(programs, "executable_cache", executable_cache := ExecutableCache())
        executable_cache.folder = tmp_path / "programs"
        return reply(folder)

    return run


def test_a_later_start_compiles_only_what_is_damaged_or_differs(editable, restarted, compilations, tmp_path):
    expected = reply(editable)
    assert restarted(editable) == expected

    compilations.clear()
    assert (restarted(editable), len(compilations)) == (expected, 0)

    damaged = next((tmp_path / "programs").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert (restarted(editable), len(compilations)) == (expected, 1)

    edit_json(editable / "config.json", rms_norm_eps=0.5)  # a constant of the program, and no shape
    assert restarted(editable) != expected


def test_nothing_is_kept_if_the_code_changed_after_it_was_imported(tiny, restarted, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_IMPORTED_AT", 0)
    monkeypatch.setattr(caching, "_environment", caching._environment.__wrapped__)
    assert restarted(tiny) == reply(tiny)
    assert not (tmp_path / "programs").exists()
