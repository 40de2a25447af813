import jax
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import executable_cache as caching
from jaxinfer.engine import program_store
from jaxinfer.engine.executable_cache import ExecutableCache
from jaxinfer.models import decoder
from tests.checkpoints import edit_json


def reply(folder):
    return LLM(folder, draft="none").generate("abc", SamplingParams(max_tokens=4))[0].logprobs


@pytest.fixture
def restarted(tmp_path, monkeypatch):
    """Replies as a new process would: a command, or else a program that uses the library."""

    def run(folder, is_command=True):
        executable_cache = ExecutableCache()
        executable_cache.runs_only_our_code = is_command
        with monkeypatch.context() as patch:
            patch.setattr(program_store, "executable_cache", executable_cache)
            patch.setattr(caching, "cache_folder", lambda: tmp_path)
            return reply(folder)

    return run


def test_a_later_command_compiles_only_what_is_damaged_or_differs(editable, restarted, compilations, tmp_path):
    expected = reply(editable)
    assert restarted(editable) == expected

    compilations.clear()
    assert (restarted(editable), len(compilations)) == (expected, 0)

    damaged = next((tmp_path / "programs").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert (restarted(editable), len(compilations)) == (expected, 1)

    edit_json(editable / "config.json", rms_norm_eps=0.5)  # a constant of the program, and no shape
    assert restarted(editable) != expected


def test_the_library_finds_its_programs_on_disk_unless_the_caller_has_patched_the_code(tiny, restarted, monkeypatch):
    expected = restarted(tiny, is_command=False)
    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("it compiled again"))
        assert restarted(tiny, is_command=False) == expected

    monkeypatch.setattr(decoder, "feed_forward", lambda context, block, x: x)
    jax.clear_caches()
    try:
        assert restarted(tiny, is_command=False) != expected
    finally:
        jax.clear_caches()


def test_a_command_whose_code_changed_after_import_does_not_trust_shapes(tiny, restarted, monkeypatch):
    monkeypatch.setattr(caching, "_IMPORTED_AT", 0)
    monkeypatch.setattr(caching, "_package_digest", caching._package_digest.__wrapped__)
    monkeypatch.setattr(caching, "_compile_afresh", lambda *_: pytest.fail("it went by shapes"))
    assert restarted(tiny) == reply(tiny)
