"""Pictures in the engine: transformers' tokens, whatever the drafter, the batch and the cache."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import jaxinfer
from jaxinfer import LLM, ModelError, RequestError, SamplingParams
from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.engine import scheduler
from jaxinfer.loading.tower import LoadedTower
from jaxinfer.pictures import Picture
from tests.checkpoints import copy_checkpoint
from tests.vision import (
    SMOLVLM,
    Oracle,
    answers,
    assert_as_oracle,
    drawing,
    file_bytes,
    message,
    noise,
    write_vision_model,
)

PARAMS = SamplingParams(max_tokens=6)
QUESTION = [message(noise(50, 50), "What is this?")]
CONVERSATIONS = [
    QUESTION,
    [message(noise(50, 50, seed=1), "What is this?")],
    [message("Look: ", noise(300, 7), noise(33, 100), " and ", noise(1, 1))],
    [message(noise(50, 50), "a" * 90), message("b", role="assistant"), message(noise(97, 65), "And this?")],
    [message("No picture.")],
]


@pytest.fixture(scope="module")
def llm(seeing):
    return LLM(seeing, draft="none", max_batch=1, prefix_cache=False)


@pytest.fixture
def encodings(monkeypatch):
    """A list that grows with each picture that a tower encodes."""
    seen = []
    encode = LoadedTower.encode
    monkeypatch.setattr(LoadedTower, "encode", lambda tower, picture: seen.append(picture) or encode(tower, picture))
    return seen


def test_the_prompt_and_the_reply_are_those_of_transformers(seeing, llm):
    oracle = Oracle.open(seeing)
    for conversation in CONVERSATIONS:
        assert_as_oracle(llm.chat(conversation, PARAMS), oracle.reply(conversation, 6))


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize(
    ("route", "preprocessing"),
    [("xla", {"do_image_splitting": False}), ("native", {"do_resize": False, "resample": 2, "do_normalize": False})],
)
def test_other_routes_and_preprocessing(tmp_path, route, preprocessing):
    write_vision_model(tmp_path, **preprocessing)
    conversation = [message(noise(20, 30), noise(70, 40), "?")]
    assert_as_oracle(
        LLM(tmp_path, draft="none", route=route).chat(conversation, PARAMS),
        Oracle.open(tmp_path).reply(conversation, 6),
    )


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize(("draft", "mixes"), [("lookup", True), ("self", False)])
def test_drafting_batching_and_preemption_change_no_token(seeing, llm, monkeypatch, encodings, draft, mixes):
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 1)  # or the machine's load would decide who overlaps
    monkeypatch.setattr(scheduler, "_SECONDS_PER_CHUNK", 1e9)
    params = SamplingParams(max_tokens=110, temperature=0.8, seed=1)
    expected = answers(llm.generate(CONVERSATIONS, params))
    encodings.clear()
    traits = replace(llm.model.route.traits, mixes_passes=mixes)
    monkeypatch.setattr(NativeRoute, "traits", traits)
    crowded = LLM(seeing, draft=draft, max_batch=4, cache_tokens=400)
    assert answers(crowded.generate(CONVERSATIONS, params)) == expected
    assert crowded.engine.scheduler.preemptions and len(encodings) == 6


def test_pictures_of_one_size_share_no_page_in_memory_or_on_disk(seeing, llm, tmp_path, encodings):
    first, second = CONVERSATIONS[:2]
    expected = answers(llm.generate([first, second], PARAMS))
    assert expected[0] != expected[1]

    def ask(model, *conversations, **settings):
        caching = LLM(model, draft="none", max_batch=1, cache_dir=tmp_path / "cache")
        completions = [caching.chat(conversation, replace(PARAMS, **settings)) for conversation in conversations]
        caching.engine.scheduler.cache.offloader.folder.flush()
        return answers(completions), [completion.stats.cached_tokens for completion in completions]

    encodings.clear()
    assert ask(seeing, first, first) == ([expected[0]] * 2, [0, 96])
    assert len(encodings) == 1
    assert ask(seeing, second, first) == (expected[::-1], [0, 96])
    assert len(encodings) == 2
    (tmp_path / "other").mkdir()
    assert ask(write_vision_model(tmp_path / "other", seed=1), first)[1] == [0]  # only its tower differs


def test_a_scope_shares_no_encoding(llm, encodings):
    conversation = [message(noise(9, 9, seed=7), "?")]
    for salt in ("a", "a", "b"):
        llm.generate([conversation], SamplingParams(max_tokens=1, cache_salt=salt, n=2, temperature=1))
    assert len(encodings) == 2


def test_a_stream_goes_on_while_a_picture_is_encoded(seeing):
    llm = LLM(seeing, draft="none", max_batch=2)
    talking = llm.stream("a", SamplingParams(max_tokens=400))
    next(talking)
    llm.chat(QUESTION, SamplingParams(max_tokens=1))
    assert all(request.generated > 30 for request in llm.engine.scheduler.running)  # the tower takes 30 steps
    talking.close()


def test_the_tower_is_read_at_the_first_picture_even_if_the_folder_is_gone(seeing, llm, tmp_path):
    folder = copy_checkpoint(seeing, tmp_path)
    lazy = LLM(folder, draft="none", max_batch=1)
    lazy.chat(CONVERSATIONS[-1], PARAMS)
    assert lazy.engine.inputs.pictures._tower._loaded is None
    shutil.rmtree(folder)
    assert answers([lazy.chat(QUESTION, PARAMS)]) == answers([llm.chat(QUESTION, PARAMS)])


def test_a_file_that_is_written_over_is_not_trusted(seeing, tmp_path):
    folder = copy_checkpoint(seeing, tmp_path)
    llm = LLM(folder, draft="none")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ModelError, match="has changed since the model was loaded"):
        llm.chat(QUESTION, PARAMS)


def test_save_and_quantize_keep_the_tower(seeing, llm, tmp_path):
    jaxinfer.save(jaxinfer.load(seeing), tmp_path / "saved")
    assert_as_oracle(llm.chat(QUESTION, PARAMS), Oracle.open(tmp_path / "saved").reply(QUESTION, 6))

    for _ in range(2):  # the tower's file counts as the checkpoint's own
        jaxinfer.quantize(llm.model, tmp_path / "int8", quant="int8", overwrite=True)
    rounded_on_loading = LLM(seeing, quant="int8", draft="none").chat(QUESTION, PARAMS)
    assert answers([LLM(tmp_path / "int8", draft="none").chat(QUESTION, PARAMS)]) == answers([rounded_on_loading])

    tower = tmp_path / "int8" / "tower.safetensors"
    tower.write_bytes(tower.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ModelError, match="fails its checksum"):
        LLM(tmp_path / "int8", draft="none").chat(QUESTION, PARAMS)


def test_a_picture_token_s_spelling_is_text(llm):
    token = llm.tokenizer.added["<image>"]
    assert llm.chat([message(noise(50, 50), "<image>")], PARAMS).prompt_token_ids.count(token) == 40


@pytest.mark.parametrize(
    ("messages", "settings", "cause"),
    [
        ([message(*[noise(5, 5)] * 10_000)], {}, "the first 13 pictures have 520 tokens, and the context holds 512"),
        ([message(noise(5, 5), b"junk")], {}, "picture 1: a picture is damaged"),
        (QUESTION, {"truncate_prompt_tokens": 20}, "could cut a picture"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "each part of message 0 must be"),
    ],
    ids=range(4),
)
def test_bad_input_is_named(llm, messages, settings, cause):
    with pytest.raises(RequestError, match=cause):
        llm.chat(messages, SamplingParams(**settings))


def test_a_picture_is_never_dropped_in_silence(seeing, tiny):
    with pytest.raises(RequestError, match="this model reads only text"):
        LLM(tiny, draft="none").chat(QUESTION)
    blind = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    with pytest.raises(RequestError, match="the chat template shows 0 of the 1 pictures"):
        LLM(seeing, draft="none", chat_template=blind).chat(QUESTION)


def test_an_adapter_that_changes_the_tower_takes_only_text(seeing, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText

    adapted = get_peft_model(AutoModelForImageTextToText.from_pretrained(seeing), LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "untrained")
    for name, weight in adapted.named_parameters():
        weight.data += "lora_B" in name
    adapted.save_pretrained(tmp_path / "trained")
    llm = LLM(seeing, draft="none", max_batch=1, loras={name: tmp_path / name for name in ("untrained", "trained")})
    assert llm.engine.inputs.request(QUESTION, SamplingParams(lora="untrained")).pictures
    assert llm.engine.inputs.request(CONVERSATIONS[-1], SamplingParams(lora="trained")).lora
    with pytest.raises(RequestError, match="changes the vision tower"):
        llm.chat(QUESTION, SamplingParams(lora="trained"))


@pytest.mark.slow
def test_smolvlm_gives_the_greedy_tokens_of_transformers():
    """transformers gets a picture decoded, and jaxinfer gets the file. `tests/test_pictures.py` checks the decoding."""
    exif = Image.Exif()
    exif[0x0112] = 6
    sign = drawing(1200, 280, text="OPEN 24")
    sixteen_bits = Image.fromarray(
        np.asarray(drawing(900, 200, "black", text="7").convert("L")).astype(np.uint16) * 257
    )
    files = [
        file_bytes(drawing(640, 480, "blue", text="Hello")),
        file_bytes(sign.rotate(90, expand=True), "JPEG", exif=exif),
        file_bytes(drawing(100, 420, "green", "rectangle").convert("L")),
        file_bytes(drawing(2500, 600, "orange", text="Lima").convert("CMYK"), "JPEG"),
        file_bytes(sixteen_bits),
        file_bytes(drawing(333, 1400, "purple"), "WEBP"),
        file_bytes(drawing(48, 11, "red", "rectangle"), "GIF"),
        file_bytes(
            Image.merge("LA", [sign.convert("L").point(lambda _: 0), sign.convert("L").point(lambda v: 255 - v)])
        ),
        file_bytes(noise(700, 150), "BMP"),
        file_bytes(drawing(3000, 40, "black", text="A B C"), "TIFF"),
    ]
    llm = LLM(SMOLVLM, dtype="float32")
    oracle = Oracle.open(SMOLVLM)
    groups = [[index] for index in range(5)] + [[5, 6], [7, 8, 9]]

    def conversation(pictures):
        earlier = [message(*pictures[:-1], "What is this?"), message("A sign.", role="assistant")]
        return [
            *(earlier if len(pictures) > 2 else []),
            message(*pictures[-1 if len(pictures) > 2 else 0 :], "Describe it."),
        ]

    for group in groups:
        reply = llm.chat(conversation([files[index] for index in group]), SamplingParams(max_tokens=24))
        expected = oracle.reply(conversation([Picture.open(files[index]).image() for index in group]), 24)
        print(len(reply.prompt_token_ids), repr(reply.text))
        assert (reply.prompt_token_ids, reply.token_ids) == expected[:2]
