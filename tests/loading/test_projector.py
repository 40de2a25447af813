"""A GGUF model reads pictures with its mmproj file, as llama.cpp's converter writes it.

Run as a module, it writes the small pair of files in written/mmproj again, with transformers' reply.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.cli.main import main
from jaxinfer.hub import open_source
from jaxinfer.loading.checkpoint import tower_of
from jaxinfer.quant.arrays import formats_in
from tests.loading import llama_cpp
from tests.loading.test_gguf import LLAMA, contents, needs_llama_cpp, write
from tests.vision import SMOLVLM, Oracle, assert_as_oracle, drawing, message, noise, write_vision_model
from tests.vision_families import FAMILIES, write_vision_family

KEPT = Path(__file__).parent / "written/mmproj"
_GEMMA_TOKENS = "pad", "eos", "bos", "unk", "mask"  # which the converter would add
PARAMS = SamplingParams(max_tokens=6)
CONVERSATION = [message("a" * 20, noise(300, 260), "What?")]


def convert_pair(folder, out, outtype="f32", *text_options, made_up=True):
    llama_cpp.convert(folder, out / "mmproj-model.gguf", "--mmproj", "--outtype", outtype)
    return llama_cpp.convert(folder, out / "model.gguf", "--outtype", outtype, *text_options, made_up=made_up)


def as_published(name):
    """GGUF has no place for some settings, so these are as in the published models."""
    family = FAMILIES[name]
    kind = family.kind
    text = family.text | {"pad_token_id": 1}  # the tokenizer's
    if name.startswith("qwen"):
        kind = kind._replace(tokens=kind.tokens | {"end_token": "<|endoftext|>"})  # or the converter adds it
        pixels = {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}, "patch_size": 16}
        kind = kind._replace(preprocessing=pixels, tower=kind.tower | {"patch_size": 16})
    elif name == "gemma3":
        kind = kind._replace(preprocessing=kind.preprocessing | {"image_seq_length": 36})
        kind = kind._replace(tokens=kind.tokens | {f"{name}_id_token": f"<{name}>" for name in _GEMMA_TOKENS})
        text |= {key: value for key, value in llama_cpp.OVERRIDES["gemma3_text"].items() if key != "vocab_size"}
    else:
        patches = {"patch_size": 2, "pooling_kernel_size": 3}
        pixels = {"patch_size": 6, "pooling_kernel_size": 1} if name == "gemma4_unified" else patches
        positions = {"mm_posemb_size": 280} if name == "gemma4_unified" else {"position_embedding_size": 840}
        kind = kind._replace(preprocessing=pixels, tower=kind.tower | patches | positions)
        if name == "gemma4_unified":
            family = family._replace(outer={"audio_config": {}})
    return family._replace(kind=kind, text=text)


@pytest.fixture
def model(tmp_path):
    shutil.copytree(KEPT, tmp_path / "pair")
    return tmp_path / "pair/model.gguf"


def test_the_converter_s_pair_gives_transformers_reply_and_keeps_it_when_saved(model, tmp_path):
    expected = tuple(json.loads((KEPT / "reply.json").read_text()))
    llm = LLM(model, dtype="float32", draft="none", max_batch=1)
    assert_as_oracle(llm.chat(CONVERSATION, PARAMS), expected)
    jaxinfer.save(pickle.loads(pickle.dumps(llm.model)), tmp_path / "saved")
    assert_as_oracle(LLM(tmp_path / "saved", draft="none", max_batch=1).chat(CONVERSATION, PARAMS), expected)


def test_only_a_projector_with_the_model_s_name_is_taken_unasked(model):
    metadata, tensors = contents(model.with_name("mmproj-model.gguf"))
    assert "yes, with mmproj-model.gguf" in CliRunner().invoke(main, ["info", "-m", str(model)]).output
    other = write(model.with_name("mmproj-model.gguf"), metadata | {"general.name": "Another"}, tensors)
    assert not LLM(model, draft="none").reads_pictures
    assert LLM(model, draft="none", mmproj=other).reads_pictures


@pytest.mark.parametrize("damage", ["header", "link", "name", "type"])
def test_a_damaged_projector_beside_the_model_leaves_its_text(model, caplog, damage):
    metadata, tensors = contents(path := model.with_name("mmproj-model.gguf"))
    path.unlink()
    if damage == "header":
        path.write_bytes(b"GGUF" + bytes(30))
    elif damage == "link":
        path.symlink_to("nowhere")
    else:
        name, dtype = ("v.other.weight", np.float32) if damage == "name" else ("v.post_ln.bias", np.int32)
        write(path, metadata, tensors | {name: (np.zeros(60, dtype), None)})
    assert tower_of(open_source(model)) is None
    assert "Not reading pictures with mmproj-model.gguf" in caplog.text


def test_an_early_projector_with_swapped_names_gives_the_same_tensors(model):
    expected = dict(tower_of(open_source(model)).arrays())
    metadata, tensors = contents(model.with_name("mmproj-model.gguf"))
    swapped = {
        name.replace("_up", "_X").replace("_down", "_up").replace("_X", "_down"): tensors[name] for name in tensors
    }
    write(model.with_name("mmproj-model.gguf"), metadata, swapped)
    np.testing.assert_equal(dict(tower_of(open_source(model)).arrays()), expected)


@pytest.mark.parametrize(
    ("name", "mmproj", "error"),
    [
        (LLAMA, KEPT / "mmproj-model.gguf", "is for a llama model that is 72 wide; llama.gguf is llama and 32"),
        (KEPT / "model.gguf", LLAMA, "is no mmproj file"),
        (KEPT / "model.gguf", KEPT / "none.gguf", "there is no mmproj file"),
        (KEPT, KEPT / "mmproj-model.gguf", "give one of its GGUF files"),
        ("checkpoints/tiny-v1", KEPT / "mmproj-model.gguf", "is for a model that is read from a GGUF file"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(name, mmproj, error):
    with pytest.raises(ModelError, match=error):
        LLM(name, mmproj=mmproj, draft="none")


def test_a_repository_s_projector_is_downloaded_only_for_a_picture(tmp_path, monkeypatch):
    files = {"m-Q8_0.gguf": "model.gguf", "mmproj-F16.gguf": None, "mmproj-Q8_0.gguf": "mmproj-model.gguf"}
    listing = SimpleNamespace(sha="1", siblings=[SimpleNamespace(rfilename=file) for file in files])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, revision, timeout: listing)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda name, file, revision: shutil.copy(KEPT / files[file], tmp_path / file),
    )
    llm = LLM("some/model:Q8_0", draft="none")
    assert llm.reads_pictures
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["m-Q8_0.gguf"]
    assert llm.engine.inputs.request(CONVERSATION, PARAMS).pictures
    files["m-Q8_0.gguf"] = LLAMA  # whose projector would be of another family
    assert tower_of(open_source("some/model:Q8_0")) is None


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "qwen4"])  # which the converter lacks
def test_every_family_through_the_converter_and_back(tmp_path, name):
    (folder := tmp_path / "original").mkdir()
    oracle = write_vision_family(folder, name, as_published(name))
    expected = oracle.reply(CONVERSATION, 6)
    if name == "gemma3":  # the converter knows only the published names
        tensors = load_file(folder / "model.safetensors")
        renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): tensors[key] for key in tensors}
        save_file(renamed, folder / "model.safetensors")
    model = convert_pair(folder, tmp_path, "f32", *["--no-mtp"] if name.startswith(("qwen3_5", "qwen4")) else [])
    llm = LLM(model, draft="none")
    assert_as_oracle(llm.chat(CONVERSATION, PARAMS), expected)
    jaxinfer.save(llm.model, tmp_path / "saved")
    assert Oracle.open(tmp_path / "saved", oracle.processor).reply(CONVERSATION, 6)[:2] == expected[:2]
    jaxinfer.quantize(model, tmp_path / "int8", quant="int8")
    assert len(LLM(tmp_path / "int8", draft="none").chat(CONVERSATION, PARAMS).prompt_token_ids) == len(expected[0])


@needs_llama_cpp
@pytest.mark.slow
def test_the_real_smolvlm_in_q8_0(tmp_path):
    conversation = [message(drawing(600, 200, text="STOP"), "What does it say?")]
    expected = LLM(SMOLVLM, dtype="float32", draft="none").chat(conversation, PARAMS)
    model = convert_pair(open_source(SMOLVLM).folder, tmp_path, "q8_0", made_up=False)
    llm = LLM(model, draft="none")
    reply = llm.chat(conversation, PARAMS)
    assert (reply.prompt_token_ids, reply.token_ids) == (expected.prompt_token_ids, expected.token_ids)
    tower = llm.engine.inputs.pictures._tower.load()
    assert {kind.layout for kind in formats_in(tower.weights)} == {"int8/32/float16"}


if __name__ == "__main__":
    KEPT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (original := Path(scratch, "Small")).mkdir()
        write_vision_model(original, dtype="bfloat16")
        convert_pair(original, KEPT, "bf16")
        (KEPT / "reply.json").write_text(json.dumps(Oracle.open(original).reply(CONVERSATION, 6)) + "\n")
