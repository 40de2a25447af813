"""What a release wrote: an int4 checkpoint, a drafter for it, and their snapshots of one prompt.

The files are as that commit left them, but for the folder that the two manifests name as their source.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams


@pytest.mark.parametrize("release", ["8c42b16"])
def test_what_a_release_stored_opens_and_gives_that_release_s_reply(tmp_path, release):
    folder = shutil.copytree(Path(__file__).with_name(release), tmp_path / release)
    expected = json.loads((folder / "reply.json").read_text())
    drafting = {"draft_quant": None, "draft_lookup": False}
    options = {"route": "xla", "dtype": "float32", "cache_dir": folder, "max_batch": 1}
    llm = LLM(folder / "checkpoint", draft=folder / "drafter", **drafting, **options)
    [reply] = llm.generate([expected["prompt"]], SamplingParams(max_tokens=10))
    assert reply.stats.cached_tokens == 32  # snapshots are named by every weight of both models
    assert reply.token_ids == expected["token_ids"]
    np.testing.assert_allclose(reply.logprobs, expected["logprobs"], atol=1e-4)
