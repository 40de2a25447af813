"""However a request's pages came to it, its answer is the same to the bit."""

import json
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import jaxinfer
from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.engine import scheduler
from jaxinfer.kv_cache.snapshots import FORMAT_VERSION
from jaxinfer.models.fingerprint import fingerprint
from tests.checkpoints import edit_json, edit_tensors
from tests.generating import answers

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
PROMPTS = [f"{n} and the rest of a prompt that is long enough to fill some pages" for n in range(8)]
PARAMS = [SamplingParams(max_tokens=90, temperature=0.2 * n, seed=n, presence_penalty=-2) for n in range(8)]


def generate(llm, count=1):
    results = llm.generate(PROMPTS[:count], PARAMS[:count])
    if offloader := llm.engine.scheduler.cache.offloader:
        offloader.folder.flush()
    return answers(results), results[0].stats.cached_tokens


@pytest.mark.parametrize(
    "options", [{"quant": "int8", "dtype": "bfloat16"}, pytest.param({"kv_dtype": "int8"}, marks=pytest.mark.slow)]
)
def test_alone_among_others_preempted_from_memory_and_from_disk(tiny, tmp_path, monkeypatch, options):
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 1)  # or the machine's load would decide who overlaps
    monkeypatch.setattr(scheduler, "_SECONDS_PER_CHUNK", 1e9)
    expected, _ = generate(LLM(tiny, draft="none", max_batch=1, prefix_cache=False, **options), 8)
    llm = LLM(tiny, draft=tiny, cache_tokens=16 * 36, cache_dir=tmp_path, **options)
    assert generate(llm) == (expected[:1], 0)
    assert generate(llm) == (expected[:1], 64)
    assert generate(llm, 8)[0] == expected
    assert llm.engine.scheduler.preemptions > 0

    restarted = LLM(tiny, draft=tiny, cache_tokens=16 * 36, cache_dir=tmp_path, **options)
    assert generate(restarted) == (expected[:1], 64)
    (later,) = restarted.generate([[*restarted.tokenizer.encode(PROMPTS[7]), *expected[7][0][:50]]], PARAMS[0])
    assert later.stats.cached_tokens == 112
    for ours, theirs in zip(*(kept_pages(engine, PROMPTS[0]) for engine in (llm, restarted)), strict=True):
        assert ours.tobytes() == theirs.tobytes()  # the draft model's too, which no answer would show


def kept_pages(llm, prompt):
    llm.generate(prompt, SamplingParams(max_tokens=1))
    stream = llm.stream(prompt, SamplingParams(max_tokens=200, temperature=1, seed=0))
    next(stream)
    pages = stream._request.blocks.pages[:4]
    return [leaf[:, :, :, pages] for leaf in jax.tree.leaves(jax.device_get(llm.engine.runner.device_state.pools))]


@pytest.fixture
def start(tiny, tmp_path):
    def start(model=tiny, **options):
        return LLM(model, **{"draft": "none", "max_batch": 1, "cache_dir": tmp_path / "kept"} | options)

    return start


def snapshots(tmp_path):
    """From a conversation's start to its end."""
    return sorted((tmp_path / "kept").rglob("*.page"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    "options", [{"kv_dtype": "fp8"}, pytest.param({"route": "xla", "dtype": "bfloat16"}, marks=pytest.mark.slow)]
)
def test_a_conversation_outlives_eviction(start, options):
    llm = start(cache_tokens=144, **options)
    expected, _ = generate(llm)
    llm.generate([[9] * 140], PARAMS[0])
    assert generate(llm) == (expected, 64)


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "longer", "swapped", "newer"])
def test_a_damaged_snapshot_is_computed_again_and_mended(start, tmp_path, caplog, damage):
    expected, _ = generate(start())
    _, other, victim, *_ = snapshots(tmp_path)
    data = victim.read_bytes()
    flipped = data[:999] + bytes([data[999] ^ 1]) + data[1000:]
    newer = data[:16] + b"\2" + data[17:]
    damaged = {"flipped": flipped, "cut": data[:-1], "empty": b"", "longer": data + b"\0", "newer": newer}
    victim.write_bytes(damaged.get(damage, other.read_bytes()))
    assert generate(start()) == (expected, 32)
    assert f"{victim} is damaged" in caplog.text
    assert victim.read_bytes() == data


@pytest.mark.parametrize("change", ["nothing", "one weight", "rope"])
def test_snapshots_belong_to_the_exact_weights_and_not_to_their_folder(start, editable, change):
    generate(start())
    if change == "one weight":
        edit_tensors(editable, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][3, 3:4].fill(0.25))
    elif change == "rope":
        edit_json(editable / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5000})
    assert generate(start(editable))[1] == (64 if change == "nothing" else 0)


@pytest.mark.parametrize("restart", [False, True], ids=["memory", "disk"])
def test_pages_serve_only_their_own_scope(start, restart):
    def cached_tokens(llm, salt):
        (reply,) = llm.generate(PROMPTS[0], replace(PARAMS[0], cache_salt=salt))
        llm.engine.scheduler.cache.offloader.folder.flush()
        return reply.stats.cached_tokens

    assert cached_tokens(llm := start(), "a") == 0
    assert [cached_tokens(start() if restart else llm, salt) for salt in ("b", None, "a")] == [0, 0, 64]


def test_lookup_learns_only_for_its_own_scope(start):
    llm = start(draft="lookup", cache_dir=None, prefix_cache=False)
    params = (SamplingParams(max_tokens=60, cache_salt=salt) for salt in ("a", "a", "b", None))
    first, again, *others = (llm.generate(PROMPTS[0], settings)[0].stats for settings in params)
    assert again.steps < 0.8 * first.steps
    assert min(stats.steps for stats in others) > 0.9 * first.steps


def test_a_mistyped_model_costs_no_snapshot(start, tmp_path):
    generate(start())
    before = snapshots(tmp_path)
    with pytest.raises(ModelError, match="no folder"):
        start("./mistyped", cache_dir_gb=5e-5)
    assert snapshots(tmp_path) == before
    start(cache_dir_gb=5e-5)  # nor does a command that goes on to fail before it has written one
    assert snapshots(tmp_path) == before


def test_a_fingerprint_ignores_packing_and_knows_the_route_and_the_cache():
    native, plain = (jaxinfer.load(CHECKPOINTS / "tiny-v1", route=route) for route in ("native", "xla"))

    class Renamed(type(plain.route)):
        name = native.route.name

    assert fingerprint(replace(plain, route=Renamed())) == fingerprint(native) != fingerprint(plain)
    assert fingerprint(replace(native, kv_dtype="int8")) != fingerprint(native)


def test_another_drafter_keeps_the_target_s_snapshots(start, tiny, tmp_path):
    expected, _ = generate(start())
    before = len(snapshots(tmp_path))
    assert generate(start(draft=tiny)) == (expected, 64)
    assert len(snapshots(tmp_path)) == 2 * before


def test_the_folder_is_private_and_capped_and_keeps_the_latest_starts(start, tmp_path):
    (tmp_path / "kept").mkdir()
    (mine := tmp_path / "kept" / "notes.txt").write_text("not a snapshot")
    llm = start(cache_dir_gb=1e-4)  # six pages
    generate(llm, 3)
    assert 0.6e5 < sum(path.stat().st_size for path in snapshots(tmp_path)) <= 1e5
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "kept").rglob("*") if path != mine} == {
        0o700,
        0o600,
    }
    assert [completion.stats.cached_tokens for completion in start().generate(PROMPTS[2::-2], PARAMS[0])] == [64, 0]
    assert mine.exists()


def test_a_full_disk_is_named_once_and_costs_no_answer(start, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, os.strerror(28))

    expected = generate(start(cache_dir=None))
    llm = start()
    monkeypatch.setattr(Path, "replace", full)
    assert generate(llm) == expected
    assert caplog.text.count("No space left") == 1
    assert not list((tmp_path / "kept").glob("*/*"))


def test_bad_settings_are_named(start, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"cache_dir": tmp_path / "file" / "below"}, "cannot keep snapshots in .*below"),
        ({"cache_dir_gb": 1e-6}, "raise --cache-dir-gb"),
        ({"cache_dir_gb": -1}, "positive"),
        ({"prefix_cache": False}, "prefix_cache off"),
        ({"cache_fraction": 1.5}, "below 1"),
    ]:
        with pytest.raises(ModelError, match=message):
            start(**options)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_snapshots_of_every_version_still_open(start, tmp_path, version):
    fixture = Path(__file__).with_name("stored") / f"snapshots-v{version}"
    shutil.copytree(fixture, tmp_path / "kept" / fixture.name)
    made = json.loads((fixture / "made.json").read_text())
    (reply,) = start(CHECKPOINTS / made["model"], **made["options"]).generate([made["prompt"]], PARAMS[0])
    assert reply.stats.cached_tokens == 32
    assert reply.token_ids[:8] == made["token_ids"]
