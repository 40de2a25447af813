import functools

import pytest
from click.testing import CliRunner

from jaxinfer import LLM
from jaxinfer.cli.main import main


@pytest.fixture(scope="package")
def llm(tiny):
    return LLM(tiny, draft="none", max_batch=2, throughput=True)


@pytest.fixture
def batch(tiny, llm, tmp_path, monkeypatch, in_this_process):
    """Runs the command in `tmp_path`, with the model that is already loaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxinfer.cli.batch.load_llm", lambda *_: llm)
    for of_the_process in ("collect_garbage_promptly", "keep_freed_memory"):
        monkeypatch.setattr(f"jaxinfer.cli.batch.{of_the_process}", lambda: None)
    invoke = functools.partial(CliRunner().invoke, main, catch_exceptions=False)
    return lambda *arguments, model=tiny: invoke(["batch", "-m", *map(str, (model, *arguments))])
