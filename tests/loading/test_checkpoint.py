import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import filesystem
from jaxinfer.loading.checkpoint import VERSION
from jaxinfer.loading.destination import new_checkpoint
from tests.checkpoints import copy_checkpoint, edit_json

FIXTURES = Path(__file__).parents[2] / "checkpoints"
MANIFEST = "jaxinfer.json"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    jaxinfer.quantize(tiny, folder, method="rtn")
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("quant", ["int8", "int4", "fp8", "nvfp4", "mxfp4"])
def test_a_checkpoint_stands_alone_and_equals_rounding_at_load_on_every_route(tiny, editable, tmp_path, quant):
    made = jaxinfer.quantize(editable, tmp_path / "out", quant=quant, method="rtn")
    shutil.rmtree(editable)
    for route in ("native", "xla"):
        loaded = jaxinfer.load(tmp_path / "out", route=route)
        jax.tree.map(np.testing.assert_array_equal, loaded, jaxinfer.load(tiny, quant, route=route))
    assert (loaded.quant, sum(leaf.nbytes for leaf in jax.tree.leaves(loaded))) == (quant, made["weight_bytes"])


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_what_each_version_wrote_still_gives_the_same_logits(version):
    folder = FIXTURES / f"tiny-v{version}"
    assert json.loads((folder / MANIFEST).read_text())["version"] == version
    expected = json.loads((Path(__file__).parent / "written" / f"tiny-v{version}.json").read_text())
    for route, tolerance in (("xla", 1e-4), ("native", 0.1)):
        llm = jaxinfer.LLM(folder, dtype="float32", route=route, draft="none")
        scores = jaxinfer.logits(llm.model, np.array([llm.tokenizer.encode(expected["text"])]))
        np.testing.assert_allclose(scores[0, -1, :32], expected["logits"], atol=tolerance)


def edit_large_files(folder, edit):
    for path in (folder / "weights").rglob("d/*"):
        if path.stat().st_size > 4000:
            path.write_bytes(edit(path.read_bytes()))


DAMAGE = {
    "fails its checksum": lambda folder: edit_json(folder / MANIFEST, crc32={}),
    r"has \d+ of \d+ bytes": lambda folder: edit_large_files(folder, lambda data: data[:-2000]),
    "or damaged": lambda folder: edit_large_files(folder, lambda data: data[:1000] + b"??" + data[1002:]),
    "lacks weights/": lambda folder: shutil.rmtree(folder / "weights"),
    "weights cannot be read": lambda folder: (path := folder / "weights/_METADATA").write_bytes(
        path.read_bytes()[::-1]
    ),
    "version 99.*upgrade": lambda folder: edit_json(folder / MANIFEST, version=99),
    "jaxinfer.json is damaged": lambda folder: edit_json(folder / MANIFEST, layouts={"embedding": "int3"}),
    "disagree on whether it has layer_1": lambda folder: edit_json(folder / "config.json", num_hidden_layers=1),
    r"gate_up is not \[198, 72\]": lambda folder: edit_json(folder / "config.json", intermediate_size=99),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_gets_one_line(saved, tmp_path, message):
    DAMAGE[message](folder := copy_checkpoint(saved, tmp_path))
    with pytest.raises(jaxinfer.ModelError, match=message) as caught:
        jaxinfer.load(folder)
    assert "\n" not in str(caught.value)


def test_a_checkpoint_is_never_rounded_twice(tiny, saved, tmp_path):
    assert jaxinfer.load(saved, "int4").quant == "int4"
    assert jaxinfer.LLM(tiny, draft=saved).draft.endswith("(int4)")
    with pytest.raises(jaxinfer.ModelError, match="already int4"):
        jaxinfer.load(saved, "int8")
    with pytest.raises(jaxinfer.ModelError, match="already int4"):
        jaxinfer.quantize(saved, tmp_path)


def test_a_checkpoint_finds_the_sibling_of_the_model_that_it_was_made_from(tiny, tmp_path, monkeypatch):
    # The cache folder has one path for each name and contents, and the other test worker quantizes its own `tiny`.
    original = shutil.copytree(tiny, tmp_path / "with-a-sibling")
    jaxinfer.quantize(original, tmp_path / "saved", method="rtn")
    monkeypatch.setattr("jaxinfer.loading.draft.known_sibling", {str(original): str(tiny)}.get)
    assert jaxinfer.LLM(tmp_path / "saved").draft == f"lookup + {tiny} (int8)"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_a_checkpoint_is_replaced_and_only_when_asked(tiny, saved, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(filesystem, "_exchange", lambda *_: False)
    out = copy_checkpoint(saved, tmp_path)
    (out / "notes.txt").write_text("mine")
    for folder, overwrite, message in (
        (out, False, "--overwrite"),
        (tmp_path, True, "never"),
        (out, True, "notes.txt"),
    ):
        with pytest.raises(jaxinfer.ModelError, match=message):
            jaxinfer.quantize(tiny, folder, quant="int8", overwrite=overwrite)
    (out / "notes.txt").unlink()
    assert contents(out) == contents(saved)
    jaxinfer.quantize(tiny, out, quant="int8", overwrite=True)
    assert (jaxinfer.load(out).quant, list(tmp_path.iterdir())) == ("int8", [out])


@pytest.mark.parametrize("has_record", [True, False], ids=["current", "with no record of its companions"])
def test_files_that_the_user_added_or_changed_are_never_deleted(tiny, saved, tmp_path, has_record):
    out = copy_checkpoint(saved, tmp_path)
    added = ["chat_template.jinja", "weights/d/mine", "weights/mine.bin"]
    if not has_record:
        edit_json(out / MANIFEST, drop=["companions"])
    for name in added:
        (out / name).write_text("mine")
    edit_json(out / "generation_config.json", temperature=0.5)
    before = contents(out)
    with pytest.raises(jaxinfer.ModelError, match=f"delete {', '.join(sorted([*added, 'generation_config.json']))},"):
        jaxinfer.quantize(tiny, out, quant="int8", overwrite=True)
    assert contents(out) == before
    for name in (*added, "generation_config.json"):
        (out / name).unlink()
    assert jaxinfer.quantize(tiny, out, quant="int8", overwrite=True)["quant"] == "int8"


def test_a_private_folder_stays_private(tiny, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    jaxinfer.quantize(tiny, tmp_path / "out", quant="int8")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_a_checkpoint_holds_no_path_of_the_machine_that_made_it(editable, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    edit_json(editable / "generation_config.json", base_model=str(editable))
    edit_json(editable / "config.json", _name_or_path=str(editable))
    edit_json(editable / "tokenizer_config.json", tokenizer_file=str(editable / "tokenizer.json"))
    (editable / "added_tokens.json").write_text('{"<think>": 257}')
    assert jaxinfer.quantize(editable, tmp_path / "out", quant="int8")["source"] == "model"
    written = contents(tmp_path / "out")
    assert Path("added_tokens.json") in written
    assert [name for name, content in written.items() if tmp_path.name.encode() in content] == []


def test_a_second_writer_is_refused(tiny, tmp_path):
    with new_checkpoint(tmp_path / "out", overwrite=False) as folder:
        with pytest.raises(jaxinfer.ModelError, match="another process"):
            jaxinfer.quantize(tiny, tmp_path / "out")
        (folder / "file").touch()
    assert (tmp_path / "out" / "file").exists()


def test_finished_work_is_kept_if_its_place_was_taken_meanwhile(tiny, tmp_path):
    with pytest.raises(jaxinfer.ModelError, match="The new checkpoint is in") as caught:
        jaxinfer.quantize(
            tiny, tmp_path / "out", method="rtn", progress=lambda *_: (tmp_path / "out").write_text("mine")
        )
    assert jaxinfer.load(str(caught.value).split()[-1]).quant == "int4"
    assert (tmp_path / "out").read_text() == "mine"


def test_a_path_with_brackets_is_read_but_not_written(tiny, saved, tmp_path):
    out = copy_checkpoint(saved, tmp_path / "runs [old]")
    with pytest.raises(jaxinfer.ModelError, match=r"a path with \["):
        jaxinfer.quantize(tiny, out, overwrite=True)
    assert jaxinfer.load(out).quant == "int4"


MISHAPS = """
import os, resource, signal, sys
import jaxinfer, jaxinfer.filesystem

def write():
    jaxinfer.quantize(*sys.argv[1:], quant="int8", overwrite=True, route="xla")

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # writes fail partway, as on a full disk
try:
    write()
except jaxinfer.ModelError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
jaxinfer.filesystem._flush = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
write()
"""


def test_a_full_disk_or_a_kill_leaves_what_was_there_and_the_next_write_clears_up(tiny, saved, tmp_path):
    out = copy_checkpoint(saved, tmp_path)
    # -B, or the limit on the size of files would cut Python's cached bytecode short too.
    result = subprocess.run([sys.executable, "-B", "-c", MISHAPS, tiny, out], capture_output=True, text=True)
    assert (result.returncode, result.stdout.startswith(f"cannot write {out}")) == (-9, True), result.stderr
    assert contents(out) == contents(saved)
    assert len(list(tmp_path.iterdir())) == 2
    jaxinfer.quantize(tiny, out, method="rtn", overwrite=True)
    assert list(tmp_path.iterdir()) == [out]
