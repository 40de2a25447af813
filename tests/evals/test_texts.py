import json

import pytest

from jaxinfer.evals import texts
from jaxinfer.hub import open_source
from jaxinfer.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(open_source(tiny))


def test_each_kind_of_json_item(tokenizer, tmp_path):
    items = [
        "a",
        {"text": "b", "id": 1},
        {"question": "c", "answer": 7},
        {"messages": [{"role": "user", "content": "d"}]},
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, items)))
    tokens = texts.read_tokens(tmp_path / "data.jsonl", tokenizer, 100)
    assert tokenizer.decode(tokens) == "a\n\nb\n\nc\n7\n\nuser: d\nassistant: "


@pytest.mark.parametrize(("spread", "letters"), [(False, {"a"}), (True, {"a", "b"})])
def test_only_a_part_of_a_large_file_is_tokenized(tokenizer, tmp_path, monkeypatch, spread, letters):
    monkeypatch.setattr(texts, "_WHOLE_FILE_CHARACTERS", 40_000)
    (tmp_path / "data.txt").write_text("a" * 500_000 + "b" * 500_000)
    text = tokenizer.decode(texts.read_tokens(tmp_path / "data.txt", tokenizer, 100, spread=spread))
    assert (len(text), set(text)) == (40_000, letters)
