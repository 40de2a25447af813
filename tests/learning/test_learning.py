"""`LLM(learn=...)`, with its real training process."""

import contextlib
import os
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest

from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.engine.request import Prediction, Request
from jaxinfer.learning import job, rounds
from jaxinfer.learning.folder import LearningFolder
from jaxinfer.learning.samples import Sample
from tests.checkpoints import BYTE_TOKENS, write_byte_tokenizer, write_model
from tests.marks import slow
from tests.speculators import write_speculator, write_target, write_with_mtp_head

# The bias gives the replies a small vocabulary, in which the random target's predictions can be learned in a few steps.
PARAMS = SamplingParams(max_tokens=120, logit_bias=dict.fromkeys(range(40, 44), 100))
PROMPTS = np.random.default_rng(0).integers(2, BYTE_TOKENS, (64, 40)).tolist()
SMALL = {"max_batch": 1, "cache_tokens": 16384}


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sibling")
    write_model(folder, num_hidden_layers=1, hidden_size=48)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(autouse=True)
def normal_priority(monkeypatch):
    """Or the other test workers would leave the training process no time."""
    monkeypatch.setattr(job, "NICENESS", os.nice(0))


@pytest.fixture
def one_round(monkeypatch):
    """A round is due only for new samples."""
    is_due = rounds.is_due
    monkeypatch.setattr(rounds, "is_due", lambda *samples, is_improving: is_due(*samples, is_improving=False))


def training_processes(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "jaxinfer.train.online" in child.cmdline() else []
    return found


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def running_training_process(parent=None):
    [process] = wait_for(lambda: training_processes(parent))
    wait_for(lambda: process.num_threads() > 1 and process.status() != psutil.STATUS_STOPPED)
    return process


def models_for(kind, tiny, sibling, folder):
    if kind == "sibling":
        return tiny, sibling
    if kind == "another tokenizer":
        write_model(folder, num_hidden_layers=1, hidden_size=48)
        write_byte_tokenizer(folder)
        spelling = (folder / "tokenizer.json").read_text()
        (folder / "tokenizer.json").write_text(spelling.replace('"a"', "\0").replace('"b"', '"a"').replace("\0", '"b"'))
        return tiny, folder
    if kind == "mtp":
        write_with_mtp_head(folder, "qwen3_5_text")
        write_byte_tokenizer(folder)
        return folder, "mtp"
    return write_target(folder), write_speculator(folder / "draft", kind)


@pytest.mark.parametrize("kind", ["sibling", *map(slow, ["another tokenizer", "DFlash", "EAGLE-3", "mtp"])])
def test_a_drafter_learns_while_idle_and_changes_no_token(tiny, sibling, tmp_path, one_round, compilations, kind):
    target, draft = models_for(kind, tiny, sibling, tmp_path)
    llm = LLM(target, draft=draft, learn=tmp_path / "learned", **SMALL)
    untrained = llm.drafter
    replies = llm.generate(PROMPTS, PARAMS)

    process = running_training_process()
    request = llm.engine.inputs.request(PROMPTS[0], PARAMS)
    # This runs inside the request's steps, and fails unless the process is suspended there.
    llm.engine.add_request(request, lambda _: wait_for(lambda: process.status() == psutil.STATUS_STOPPED))
    while not request.is_finished:
        llm.engine.step()

    [record] = llm.wait_for_learning()
    assert record["kept"]
    assert not process.is_running()
    compilations.clear()
    [again] = llm.generate(PROMPTS[:1], PARAMS)
    assert again.token_ids == replies[0].token_ids
    assert again.stats.cached_tokens == 32
    assert not compilations

    learned = jax.tree.leaves(llm.drafter)
    assert not all(map(np.array_equal, learned, jax.tree.leaves(untrained)))
    del llm
    restarted = LLM(target, draft=draft, learn=tmp_path / "learned", **SMALL)
    assert all(map(np.array_equal, learned, jax.tree.leaves(restarted.drafter)))
    assert restarted.wait_for_learning() == []


def test_a_sample_has_the_targets_top_logprobs_and_the_reply_has_only_those_it_asked_for(tiny, sibling, tmp_path):
    llm = LLM(tiny, draft=sibling, learn=tmp_path, **SMALL)
    [plain] = llm.generate(PROMPTS[:1], SamplingParams(max_tokens=120, temperature=1, seed=1))
    [asked] = llm.generate(PROMPTS[:1], SamplingParams(max_tokens=120, temperature=1, seed=1, top_logprobs=8))
    arguments = llm.model, llm.tokenizer, llm.drafter.model
    del llm

    with contextlib.closing(LearningFolder(tmp_path, *arguments)) as folder:
        [sample] = folder.samples.values()
    assert plain.top_logprobs is None
    assert not sample.is_greedy
    assert sample.tokens.tolist() == PROMPTS[0] + plain.token_ids
    assert sample.top_tokens.tolist() == [list(top) for top in asked.top_logprobs]
    assert sample.top_logprobs.tolist() == [list(top.values()) for top in asked.top_logprobs]


def test_a_sample_keeps_both_ends_of_a_long_prompt_and_the_start_of_a_long_reply():
    request = Request(list(range(1000)), SamplingParams(), 4000, ())
    request.tokens += range(1000, 2000)
    request.predictions = [Prediction(np.array([token]), np.zeros(1)) for token in range(1000, 2000)]
    sample = Sample.of(request)
    assert sample.tokens.tolist() == [*range(32), *range(776, 1256)]
    assert sample.top_tokens[:, 0].tolist() == sample.tokens[sample.reply_start :].tolist() == [*range(1000, 1256)]
    request.tokens[500] = 0
    assert Sample.of(request).prompt_hash != sample.prompt_hash


def test_a_failed_round_is_reported_and_serving_goes_on(tiny, sibling, tmp_path, caplog):
    llm = LLM(tiny, draft=sibling, learn=tmp_path, **SMALL)
    untrained = llm.drafter
    replies = llm.generate(PROMPTS, PARAMS)
    [process] = wait_for(training_processes)
    process.kill()
    with pytest.raises(ModelError, match="signal 9 ended the training process"):
        llm.wait_for_learning()
    assert "could not learn" in caplog.text
    assert llm.drafter is untrained
    assert llm.generate(PROMPTS[:1], PARAMS)[0].token_ids == replies[0].token_ids


_KILLED_SCRIPT = """
import sys, jaxinfer, jaxinfer.learning.job
from tests.learning.test_learning import PARAMS, PROMPTS, SMALL
jaxinfer.learning.job.NICENESS = 0
llm = jaxinfer.LLM(sys.argv[1], draft=sys.argv[2], learn=sys.argv[3], **SMALL)
llm.generate(PROMPTS, PARAMS)
llm.wait_for_learning()
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_suspended", [False, True])
def test_the_training_process_ends_when_its_server_is_killed(tiny, sibling, tmp_path, is_suspended):
    with subprocess.Popen([sys.executable, "-c", _KILLED_SCRIPT, tiny, sibling, tmp_path]) as server:
        process = running_training_process(server.pid)
        if is_suspended:
            process.suspend()
            wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        server.kill()
    process.wait(10)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["jaxinfer-learning.json", "lock", "samples"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "lookup"}, "needs a draft model"),
        ({"draft": "auto"}, "needs a draft model"),
        ({"draft_quant": "int4"}, "weights are int4.*--draft-quant"),
        ({"learn": True}, "must be the path of a folder"),
    ],
)
def test_what_cannot_learn_is_refused_with_the_reason(tiny, sibling, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny, **{"draft": sibling, "learn": tmp_path / "learned"} | options)
    assert not (tmp_path / "learned").exists()
