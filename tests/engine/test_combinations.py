"""Every pair of features meets in some case here, on tiny models. No combination may change a bit of any answer."""

import functools
import itertools
import json
import random
import threading
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import draft_policy, scheduler
from jaxinfer.loading.speculator import build_speculator, parts_of
from jaxinfer.loading.speculator_config import read_speculator_config
from jaxinfer.spec.block import BlockDrafter
from jaxinfer.spec.eagle import EagleDrafter
from jaxinfer.train.drafter import drafter_config_for
from tests.adapters import random_lora
from tests.checkpoints import copy_checkpoint, edit_json
from tests.drafting import cpu_like
from tests.generating import answers, record_runs, set_traits
from tests.marks import slow_unless

FEATURES = {
    "family": ["gpt_oss", "qwen3_5_text"],  # experts, windows and sinks; recurrent layers
    "drafter": ["lookup", "twin", "self", "other tokenizer", "block", "EAGLE-3"],
    "grammar": [False, True],
    "adapter": [False, True],
    "mixes_passes": [False, True],
    "runs_ahead": [False, True],
}
SLOW_FEATURES = FEATURES | {"family": ["gemma4_small"]}  # layers that share keys
PROMPTS = ["abc " * 12, "Hello", [5, 6, 7] * 11]


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def pairwise(features):
    """A greedy choice of cases, such that any two values of different features are together in some case."""
    cases = [dict(zip(features, values, strict=True)) for values in itertools.product(*features.values())]
    random.Random(0).shuffle(cases)
    missing = set().union(*map(pairs_in, cases))
    while missing:
        case = max(cases, key=lambda case: len(pairs_in(case) & missing))
        missing -= pairs_in(case)
        yield case


def name_of(case):
    return "-".join(name if value is True else value for name, value in case.items() if value)


CASES = [
    *(
        pytest.param(case, marks=slow_unless(index % 6 == 0))
        for index, case in enumerate(sorted(pairwise(FEATURES), key=name_of))
    ),
    *(pytest.param(case, marks=pytest.mark.slow) for case in sorted(pairwise(SLOW_FEATURES), key=name_of)),
]


def requests_for(grammar, adapter):
    """A reward for repeating a token makes lookup's guesses good. The grammar ends early, so the others run ahead."""
    usual = SamplingParams(max_tokens=48, temperature=0.7, seed=1, presence_penalty=-8)
    first = replace(usual, lora="tuned" if adapter else None)
    return [first, replace(first, regex="(ab|cd)Forced[x-z]{3}" if grammar else None, seed=2), usual]


def random_trained_drafter(kind, target):
    stated = drafter_config_for(target.config, guesses=3, layers=1) | {"draft_vocab_size": 100}
    stated["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in stated["taps"]]}
    config = read_speculator_config(kind, stated, target.config)
    shapes = {part.key: part.spec.shape for part in parts_of(config, target.config)}
    shapes["head"] = 100, stated["hidden_size"]
    rng = np.random.default_rng(0)
    weights = {key: jnp.asarray(rng.normal(0, 0.5, shape), jnp.float32) for key, shape in shapes.items()}
    net = build_speculator(config, weights | {"vocabulary": jnp.arange(100)}, target.route, target.dtype)
    return BlockDrafter(net, guesses=3) if kind == "block" else EagleDrafter(net)


def with_other_tokenizer(folder, scratch):
    copy = copy_checkpoint(folder, scratch)
    codec = json.loads((copy / "tokenizer.json").read_text())["model"]
    pieces = list(codec["vocab"])
    vocab = {piece: token for token, piece in enumerate(pieces[:2] + pieces[:1:-1])}
    edit_json(copy / "tokenizer.json", model=codec | {"vocab": vocab})
    return copy


@pytest.fixture(scope="module")
def plain(written):
    """Gives a family's engine that drafts nothing and runs each request alone, and the adapter that it has."""

    @functools.cache
    def load(family):
        folder, _ = written(family)
        loras = {"tuned": random_lora(jaxinfer.load(folder), seed=1)}
        return LLM(folder, draft="none", max_batch=1, prefix_cache=False, loras=loras), loras

    return load


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_no_combination_of_features_changes_an_answer(case, written, plain, tmp_path, monkeypatch):
    folder, _ = written(case["family"])
    alone, loras = plain(case["family"])
    params = requests_for(case["grammar"], case["adapter"])
    expected = alone.generate(PROMPTS, params)

    draft = case["drafter"]
    if draft in ("block", "EAGLE-3"):
        draft = random_trained_drafter(draft, alone.model)
    elif draft == "other tokenizer":
        draft = with_other_tokenizer(folder, tmp_path)
    elif draft == "twin":
        draft = folder
    monkeypatch.setattr(draft_policy, "measured_costs", lambda target, small, batch, _: cpu_like(batch, 0.02))
    monkeypatch.setattr(draft_policy, "measured_plain_step", lambda *_: 100.0)  # so that drafting is never switched off
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 2)
    set_traits(monkeypatch, mixes_passes=case["mixes_passes"], runs_ahead=case["runs_ahead"], prefill_chunks=(32,))
    mixed = record_runs(monkeypatch, "mixed")
    threads = record_runs(monkeypatch, "decode", lambda *_: threading.current_thread())
    llm = LLM(folder, draft=draft, max_batch=2, loras=loras if case["adapter"] else None)
    actual = llm.generate(PROMPTS, params)

    assert answers(actual) == answers(expected)
    assert sum(completion.stats.accepted_by_depth[0] for completion in actual) > 0
    assert bool(mixed) == case["mixes_passes"]
    assert any(thread is not threading.current_thread() for thread in threads) == case["runs_ahead"]
