"""A disk that does not answer holds up no request."""

import os
import threading
from pathlib import Path

from jaxinfer import LLM, SamplingParams
from jaxinfer.kv_cache import slow_disk, snapshots
from tests.generating import answers

PROMPTS = [f"{n}: a prompt that fills several pages of the cache, " * 2 for n in range(4)]
PARAMS = SamplingParams(max_tokens=9)


def test_snapshots_are_late_or_skipped_while_it_hangs_and_come_back_after(tiny, tmp_path, monkeypatch, caplog):
    def start():
        return LLM(tiny, draft="none", max_batch=1, cache_dir=tmp_path)

    def hanging(function):
        def call(path, *rest, **options):
            if str(tmp_path) in str(path):
                assert answering.wait(120)
            return function(path, *rest, **options)

        return call

    answering = threading.Event()
    expected = answers(LLM(tiny, draft="none", max_batch=1).generate(PROMPTS, PARAMS))
    monkeypatch.setattr(snapshots, "_MOST_PENDING_BYTES", 100_000)
    folder = (llm := start()).engine.scheduler.cache.offloader.folder
    monkeypatch.setattr(Path, "replace", hanging(Path.replace))
    assert answers(llm.generate(PROMPTS[:2], PARAMS)) == expected[:2]
    assert 0 < len(folder._pending) < 12 and not list(tmp_path.rglob("*.page"))

    for owner, name in ((os, "utime"), (Path, "exists"), (Path, "open")):
        monkeypatch.setattr(owner, name, hanging(getattr(owner, name)))
    assert answers(llm.generate(PROMPTS, PARAMS)) == expected
    assert caplog.text.count("is slow, so snapshots are skipped") == 1

    answering.set()
    folder.flush()
    monkeypatch.setattr(slow_disk, "_SHARE_OF_TIME", 1e6)
    llm.generate(PROMPTS[3], PARAMS)
    folder.flush()
    assert [completion.stats.cached_tokens for completion in start().generate(PROMPTS[::3], PARAMS)] == [96, 96]
