import json

import pytest

from jaxinfer import RequestError
from jaxinfer.inputs.prompts import read_prompts, stream_prompts

PROMPTS = ["café\u2028au lait", "[1] what?"]
LINES = "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS)
FILES = {
    "plain.jsonl": LINES.encode(),
    "windows.jsonl": f"\n{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "no-suffix": LINES.encode(),
    "array.json": json.dumps([PROMPTS[0], {"prompt": PROMPTS[1]}], indent=2).encode(),
    "array-with-no-suffix": json.dumps(PROMPTS, indent=2).encode("utf-16-be"),
    "from-jq": "\n".join(json.dumps({"prompt": prompt}, indent=2) for prompt in PROMPTS).encode(),
    "old-mac.txt": "\r".join(PROMPTS).encode("utf-8-sig"),
    "joined.txt": b"".join(f"{prompt}\n".encode("utf-8-sig") for prompt in PROMPTS),
    "json-lines.txt": LINES.encode(),
    "table.csv": "id,prompt\n1,{}\n2,{}\n".format(*PROMPTS).encode(),
    "excel.CSV": "My prompts;\r\n;\r\n Prompt ;ID\r\n{};1\r\n;\r\n{};2".format(*PROMPTS).encode("utf-8-sig"),
    "table.tsv": "question\tanswer\n{}\ta, b\n{}\t\n".format(*PROMPTS).encode("utf-16"),
    "joined.csv": "".join(f"prompt\n{prompt}\n" for prompt in PROMPTS).encode(),
    "lines.txt": "\n\n".join(PROMPTS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert [prompt.content for prompt in read_prompts(tmp_path / name)] == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"body": "b"}', "line 2: expected .* found 'body'; see --field"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: this is not UTF-8"),
        (b'[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
        ('"a"\n"b"'.encode("utf-16")[:-1], "is cut off"),
        ('"a"\n"\ud800"'.encode("utf-16", "surrogatepass"), "is not text"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, message):
    (tmp_path / "bad.jsonl").write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_prompts(tmp_path / "bad.jsonl")


@pytest.mark.parametrize(
    "bad",
    [
        b'{"prompt": "cut',
        b'{"prompt": "a"},',
        b"```json",
        b'{"prompt": "caf\xe9"}',
        b"7",
        b'{"a":' * 9999,
        b'["x", "y"]',
        b"[cut",
    ],
)
@pytest.mark.parametrize("index", [0, 1])
def test_a_bad_line_costs_no_other(tmp_path, bad, index):
    lines = [b'{"prompt": "a"}', b'{"prompt": "b"}']
    (tmp_path / "file.jsonl").write_bytes(b"\n".join([*lines[:index], bad, *lines[index:]]))
    found = list(stream_prompts(tmp_path / "file.jsonl"))
    place, error = found.pop(index)
    assert place.endswith(f"line {index + 1}") and isinstance(error, RequestError)
    assert [prompt.content for _, prompt in found] == ["a", "b"]


@pytest.mark.parametrize("first", ['{"a": 1} - is this valid?', '{"a": 1}', '["a", "b"] is a list', '["a",', '{"cut'])
def test_text_that_starts_as_json_does_is_text(tmp_path, first):
    (tmp_path / "prompts.txt").write_text(f"{first}\nAnd this?\n")
    assert [prompt.content for prompt in read_prompts(tmp_path / "prompts.txt")] == [first, "And this?"]


def test_a_bad_file_costs_no_other(tmp_path):
    for name, text in {"a.txt": "a", "b.csv": "", "c.txt": "c"}.items():
        (tmp_path / name).write_text(text)
    first, error, last = (item for _, item in stream_prompts(*sorted(tmp_path.iterdir())))
    assert (first.content, last.content) == ("a", "c") and "holds no prompts" in str(error)
