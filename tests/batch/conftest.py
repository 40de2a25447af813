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
    monkeypatch.setattr("jaxinfer.cli.batch.collect_garbage_promptly", lambda: None)
    invoke = functools.partial(CliRunner().invoke, main, catch_exceptions=False)
    return lambda *arguments, model=tiny: invoke(["batch", "-m", *map(str, (model, *arguments))])
