"""Drafters that read the target's hidden states. authors.json and libraries.json hold what other code makes of them."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.decode.budget import Budget, Costs
from jaxinfer.decode.loop import LoopState, decode, prefill
from jaxinfer.engine import draft_policy
from jaxinfer.hub import open_source
from jaxinfer.loading import mtp
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.mtp import MtpSource
from jaxinfer.loading.speculator import SpeculatorSource
from jaxinfer.spec.hidden_state import HiddenStateDrafter
from tests.checkpoints import edit_json, edit_tensors
from tests.drafting import free_costs, greedy_rows
from tests.generating import answers
from tests.loading import llama_cpp
from tests.speculators import (
    CONFIGS,
    PROMPT,
    write_as_saved,
    write_speculator,
    write_target,
    write_with_mtp,
    write_with_mtp_head,
)

AUTHORS = json.loads(Path(__file__).with_name("authors.json").read_text())
LIBRARIES = json.loads(Path(__file__).with_name("libraries.json").read_text())
ODDS = AUTHORS | {name: saved["odds"] for name, saved in LIBRARIES.items()}
ROUTES = ["native", *(pytest.param(route, marks=pytest.mark.slow) for route in ("xla", "pallas-interpret"))]
WIDTH = 96
CHEAP = Costs(1 + 1e-3 * np.arange(17, dtype=np.float32), np.zeros(17, np.float32))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def pair(target, tmp_path_factory):
    @functools.cache
    def load(kind, route="native"):
        model = jaxinfer.load(target, route=route)
        folder = tmp_path_factory.mktemp("drafter")
        write_as_saved(folder, LIBRARIES[kind]) if kind in LIBRARIES else write_speculator(folder, kind)
        return model, SpeculatorSource.find(open_source(folder), open_source(target)).read(None, model)

    return load


@pytest.fixture(autouse=True)
def passes_are_free(monkeypatch):
    """Random weights would not earn theirs."""
    monkeypatch.setattr(HiddenStateDrafter, "with_own_costs", lambda _, budget: budget._replace(costs=CHEAP))


@jax.jit
def start(model, drafter, sequences):
    state = LoopState.alone(model, drafter, sequences)
    cache = replace(state.draft.cache, pools=jax.tree.map(lambda pool: pool + jnp.nan, state.draft.cache.pools))
    return jax.lax.while_loop(
        lambda state: state.sequences.lengths[0] == sequences.lengths[0],
        lambda state: prefill(model, drafter, state, 16),
        state._replace(draft=state.draft._replace(cache=cache)),
    )


@jax.jit
def propose(model, drafter, state):
    budget = Budget.of(CHEAP, state.sequences.running, state.stats.speedup, state.stats.trust)
    return drafter.borrowing(model).propose(state.draft, state.sequences, budget)[0]


def tree_of(model, drafter):
    """Each guess's parent's path, its token and its chance."""
    drafter = replace(drafter, with_lookup=False)
    proposal = propose(model, drafter, start(model, drafter, greedy_rows([PROMPT], WIDTH)))
    tokens, parents, chances = (field[0].tolist() for field in proposal[:3])
    paths = {0: tokens[:1]}
    for node in np.flatnonzero(chances)[1:]:
        paths[node] = [*paths[parents[node]], tokens[node]]
        yield paths[parents[node]], str(tokens[node]), chances[node]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["DFlash", "speculators DFlash"])
def test_dflash_gives_its_authors_probabilities(pair, kind, route):
    guesses = list(tree_of(*pair(kind, route)))
    places = ODDS[kind]
    for path, token, chance in guesses:
        astray = len(path) > 1 and str(path[-1]) != next(iter(places[len(path) - 2]))
        assert chance == pytest.approx(places[len(path) - 1][token] * (0.5 if astray else 1), abs=2e-4)
    assert {len(path) for path, _, _ in guesses} == {1, 2, 3, 4}
    assert len(guesses) > 6


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [kind for kind in ODDS if "EAGLE" in kind])
def test_eagle_gives_its_authors_probabilities_down_a_branching_tree(pair, kind, route):
    guesses = list(tree_of(*pair(kind, route)))
    for path, token, chance in guesses:
        assert chance == pytest.approx(ODDS[kind][" ".join(map(str, path))][token], abs=2e-4)
    assert len(guesses) > max(len(path) for path, _, _ in guesses) > 5


@pytest.mark.parametrize("kind", CONFIGS)
def test_accepted_paths_leave_the_state_that_a_prompt_would(pair, kind):
    model, drafter = pair(kind)
    state = start(model, drafter, greedy_rows([PROMPT], WIDTH))
    state = jax.jit(decode)(model, drafter, CHEAP, state._replace(sequences=limited(state.sequences, 90)), WIDTH)
    assert state.sequences.steps[0] < 0.9 * (90 - len(PROMPT))

    fresh = start(model, drafter, greedy_rows([state.sequences.tokens[0, :89].tolist()], WIDTH))
    assert state.draft.cache.lengths == fresh.draft.cache.lengths == 89
    np.testing.assert_array_equal(state.draft.cache.pools[0], fresh.draft.cache.pools[0])
    np.testing.assert_array_equal(state.draft.rows.latest, fresh.draft.rows.latest)


def limited(sequences, length):
    return sequences._replace(limits=jnp.full_like(sequences.limits, length))


@pytest.mark.parametrize("kind", ["DFlash", pytest.param("EAGLE-3", marks=pytest.mark.slow)])
def test_the_answers_are_unchanged_in_a_batch_and_from_the_disk(target, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(draft_policy, "measured_costs", free_costs)
    folder = write_speculator(tmp_path / "drafter", kind)
    prompts = ["A prompt that fills two pages of it", "Hi"]
    params = [SamplingParams(max_tokens=24), SamplingParams(max_tokens=24, temperature=0.7, seed=3)]
    expected = answers(LLM(target, draft="none", max_batch=2).generate(prompts, params))

    for cached in (0, 32, 0):
        llm = LLM(target, draft=folder, max_batch=2, cache_dir=tmp_path / "kept")
        replies = llm.generate(prompts, params)
        llm.engine.scheduler.cache.offloader.folder.flush()
        assert answers(replies) == expected
        assert replies[0].stats.cached_tokens == cached
        if cached:  # the next drafter is another, and must not take these pages
            edit_tensors(folder, lambda tensors: tensors["fc.weight"].fill(0.1))
    assert llm.draft == f"lookup + {folder} (int8)"


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("DFlash", {"num_target_layers": 36}, "trained for another model: layers 36, and not 8"),
        ("DFlash", {"dflash_config": {}}, "mask_token_id"),
        ("DFlash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 8]}}, r"after \[2, 9\] layers"),
        ("DFlash", {"dflash_config": {"mask_token_id": 1, "selector": 2}}, "selector in dflash_config"),
        ("DFlash", {"num_hidden_layers": 3}, r"fc.weight is .* \[32, 64\], and must be floats of \[32, 96\]"),
        ("EAGLE-3", {"vocab_size": 128256}, "vocabulary 128256, and not 258"),
        ("EAGLE-3", {"speculators_model_type": "peagle"}, "speculators_model_type = 'peagle' is not supported"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(target, tmp_path, kind, changes, message):
    edit_json(write_speculator(tmp_path, kind) / "config.json", **changes)
    with pytest.raises(ModelError, match=f"cannot draft for .*{message}"):
        LLM(target, draft=tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("d2t"), "needs the tensor d2t"),
        (lambda tensors: tensors["d2t"].fill(200), "outside the vocabulary"),
        (lambda tensors: tensors.pop("norm.weight"), "lacks the tensor norm.weight"),
        (lambda tensors: tensors.update({"fc.bias": np.ones(32)}), "fc.bias, which its architecture does not"),
    ],
)
def test_a_drafter_with_other_tensors_is_refused(target, tmp_path, edit, message):
    edit_tensors(write_speculator(tmp_path, "EAGLE-3"), edit)
    with pytest.raises(ModelError, match=message):
        LLM(target, draft=tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)])
def test_an_mtp_head_gives_the_probabilities_of_transformers_layer(tmp_path, family):
    odds_after = write_with_mtp_head(tmp_path, family)
    model = jaxinfer.load(tmp_path)
    guesses = list(tree_of(model, MtpSource.open(CheckpointInfo.read(open_source(tmp_path))).read(None, model)))
    for path, token, chance in guesses:
        assert chance == pytest.approx(odds_after(path)[int(token)], abs=2e-4)
    assert len(guesses) > max(len(path) for path, _, _ in guesses) > 2
    assert LLM(tmp_path).draft == LLM(tmp_path, draft="mtp").draft == "lookup + MTP head (int8)"

    edit_tensors(tmp_path, lambda tensors: tensors.pop("mtp.layers.0.self_attn.o_proj.weight"))
    assert LLM(tmp_path).draft == "lookup"
    with pytest.raises(ModelError, match=r"MTP head.* lacks the tensor .*o_proj"):
        LLM(tmp_path, draft="mtp")


def test_an_mtp_head_that_does_not_fit_is_left_out_by_auto(tmp_path, monkeypatch):
    write_with_mtp_head(tmp_path, "qwen3_5_text")
    monkeypatch.setattr(mtp, "free_memory", lambda devices: 1000)
    assert LLM(tmp_path).draft == "lookup"
    with pytest.raises(ModelError, match="the MTP head needs about"):
        LLM(tmp_path, draft="mtp")


def assert_guesses_as(odds_after, folder, source, tolerance, file=None):
    model = jaxinfer.load(folder)
    guesses = list(tree_of(model, MtpSource.open(CheckpointInfo.open(source), file).read(None, model)))
    for path, token, chance in guesses:
        assert chance == pytest.approx(odds_after(path)[int(token)], abs=tolerance)
    assert max(len(path) for path, _, _ in guesses) > 2


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite", "glm4_moe", "qwen3_5_moe_text", "qwen4_exp_text"])
def test_an_mtp_head_is_read_in_each_form_and_a_checkpoint_keeps_it(tmp_path, family):
    odds_after = write_with_mtp(folder := tmp_path / "model", family)
    assert_guesses_as(odds_after, folder, folder, 2e-4)
    jaxinfer.quantize(folder, out := tmp_path / "out", quant="int8")
    assert_guesses_as(odds_after, folder, out, 2e-4)

    stored = (out / "mtp.safetensors").read_bytes()
    (out / "mtp.safetensors").write_bytes(stored[:-1] + bytes([stored[-1] ^ 1]))
    with pytest.raises(ModelError, match=r"mtp\.safetensors .* fails its checksum"):
        LLM(out, draft="mtp")


@pytest.mark.slow
@pytest.mark.skipif(not llama_cpp.SOURCE, reason="JAXINFER_TEST_LLAMA_CPP is not set")
@pytest.mark.parametrize("family", ["glm4_moe_lite", "glm4_moe", "qwen3_5_moe_text", "qwen4_exp_text"])
def test_an_mtp_head_in_a_gguf_file_or_beside_it(tmp_path, monkeypatch, family):
    odds_after = write_with_mtp(folder := tmp_path / "model", family)
    no_tokens = dict.fromkeys(["unk_token", "eos_token", "pad_token"])  # Qwen's class would add them to the vocabulary
    edit_json(folder / "tokenizer_config.json", **no_tokens)
    whole, plain, head = (
        llama_cpp.convert(folder, tmp_path / f"{name}-F32.gguf", "--outtype", "f32", *options, made_up=True)
        for name, options in {"whole": [], "plain": ["--no-mtp"], "mtp-plain": ["--mtp"]}.items()
    )
    assert_guesses_as(odds_after, folder, whole, 2e-4)
    assert_guesses_as(odds_after, folder, plain, 2e-4, head)

    listing = SimpleNamespace(sha="c", siblings=[SimpleNamespace(rfilename=path.name) for path in (plain, head)])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, revision, timeout: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, revision: tmp_path / file)
    drafted = [LLM(whole), LLM(plain, draft=head), LLM("a/b:F32")]
    assert {llm.draft for llm in drafted} == {"lookup + MTP head (int8)"}
    assert LLM(plain).draft == "lookup"
    params = SamplingParams(max_tokens=30, temperature=0)
    assert len({llm.generate("abc", params)[0].text for llm in [drafted[0], LLM(plain, draft="none")]}) == 1
