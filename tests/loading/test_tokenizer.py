import json

import pytest
import sentencepiece
from transformers import AutoTokenizer

from jaxinfer import RequestError
from jaxinfer.engine.text import Detokenizer
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.loading.source import open_source
from jaxinfer.loading.tokenizer import find_tokenizer
from tests.checkpoints import edit_json

TEMPLATE = """{{ bos_token }}{% for m in messages %}
  {% if m.role == 'critic' %}{{ raise_exception('no critics here') }}{% endif %}
  {% if m.role == 'user' %}[INST] {{ m.content | tojson }} [/INST]{% else %}
{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% endif %}
{% endfor %}"""
CHAT = [
    {"role": role, "content": text} for role, text in [("user", "<é> hi"), ("assistant", "the café"), ("user", "🙂")]
]
TEXTS = ["The library will close", "two  spaces\nand a line", "你好 🙂 there", "one</s>two<extra> three"]


@pytest.fixture(params=[False, True], ids=["modern", "legacy"])
def folder(tmp_path, request):
    """Only tokenizer.model, trained as Llama 2's was."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(prompt.content for prompt in read_prompts(BUILT_IN_PROMPTS)),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "legacy": request.param,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "added_tokens_decoder": {"600": {"content": "<extra>", "special": True, "normalized": False}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


@pytest.mark.parametrize("as_json", [False, True], ids=["sentencepiece", "json"])
def test_ids_equal_those_of_transformers(folder, as_json):
    theirs = AutoTokenizer.from_pretrained(folder)
    if as_json:
        theirs.save_pretrained(folder)
    ours = find_tokenizer(open_source(folder))
    assert (ours.size, ours.end_tokens) == (601, (2,))
    for text in TEXTS[:3]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text
        assert b"".join(map(ours.spell, ours.encode(text))) == f"<s> {text}".encode()
    assert {2, 600} < set(ours.encode(TEXTS[3]))
    ids = ours.encode_chat(CHAT)
    assert ids == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ids.count(1) == 1


def test_a_continuation_keeps_its_leading_space_and_whole_characters(folder):
    tokenizer = find_tokenizer(open_source(folder))
    prompt, whole = tokenizer.encode("The 你"), tokenizer.encode("The 你 library 🙂🙂  will")
    detokenizer = Detokenizer(tokenizer.decode, prompt)
    assert "".join(map(detokenizer.push, whole[len(prompt) :])) == " library 🙂🙂  will"


def test_a_template_may_refuse_and_may_not_escape(folder):
    with pytest.raises(RequestError, match="no critics here"):
        find_tokenizer(open_source(folder)).encode_chat([{"role": "critic", "content": ""}])
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(RequestError, match="unsafe"):
        find_tokenizer(open_source(folder)).encode_chat(CHAT)


def test_a_model_without_a_template_points_to_raw_text(editable):
    edit_json(editable / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(RequestError, match="--raw"):
        find_tokenizer(open_source(editable)).encode_chat(CHAT)
