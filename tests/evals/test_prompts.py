import json

import pytest

from jaxinfer import RequestError
from jaxinfer.evals.prompts import read_prompts

PROMPTS = ["café\u2028au lait", "[1] what?"]
LINES = "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS)
FILES = {
    "plain.jsonl": LINES.encode(),
    "windows.jsonl": f"\n{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": LINES.encode("utf-16"),
    "no-suffix": LINES.encode(),
    "array.json": json.dumps([PROMPTS[0], {"prompt": PROMPTS[1]}], indent=2).encode(),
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
        (b'{"prompt": "a"}\n{"text": "b"}', 'line 2: expected text under "prompt"'),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: this is not UTF-8"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, message):
    (tmp_path / "bad.jsonl").write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_prompts(tmp_path / "bad.jsonl")
