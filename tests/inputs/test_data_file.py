import bz2
import csv
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from jaxinfer import DataFile, RequestError, SamplingParams
from jaxinfer.inputs.data_file import all_rows
from jaxinfer.inputs.files import raise_errors
from jaxinfer.inputs.row_settings import sampling_fields


def write(path, items):
    """By the format's own writer."""
    columns = list(dict.fromkeys(key for item in items for key in item))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({key: [item.get(key) for item in items] for key in columns}), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, items)))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, dialect="excel" if path.suffix == ".csv" else "excel-tab")
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in item.items()} for item in items)
    return path


def read(path, *field, as_prompts=True, **columns):
    return [row for _, row in raise_errors(DataFile(path, *field, **columns).rows(as_prompts=as_prompts))]


def turns(*contents, roles=("system", "user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(roles, contents, strict=False)]


ASKED = 'Say "a, b"\n\nc'
SUFFIXES = [".jsonl", ".csv", ".tsv", ".parquet"]
LAYOUTS = {
    "messages": {"messages": turns("S", ASKED, "R")},
    "capitals": {"Messages": turns("S", ASKED, "R", roles=("System", "USER", "Assistant"), keys=("Role", "Content"))},
    "ShareGPT": {"system": "S", "conversations": turns(ASKED, "R", roles=("human", "gpt"), keys=("from", "value"))},
    "Alpaca": {"system": "S", "instruction": 'Say "a, b"', "input": "c", "output": "R", "text": f"{ASKED} R"},
    "Dolly": {"system": "S", "context": 'Say "a, b"', "instruction": "c", "response": "R"},
    "solution": {"system_prompt": "S", "question": ASKED, "solution": "R"},
    "input": {"system": "S", "input": ASKED, "output": "R"},
    "completion": {"prompt": turns("S", ASKED), "completion": turns("R", roles=["assistant"])},
    "both": {"prompt": ASKED, "messages": turns("S", ASKED, "R")},
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format(tmp_path, layout, suffix):
    (row,) = read(write(tmp_path / f"data{suffix}", [LAYOUTS[layout] | {"id": "x"}]))
    (reply,) = row.replies.values()
    assert (row.for_model(), row.ids, row.unknown) == (turns("S", ASKED), {"id": "x"}, {})
    assert reply in ("R", {"role": "assistant", "content": "R"})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_row_s_settings_in_every_format(tmp_path, suffix):
    by_format = {
        "temperature": 0.5,
        "max_tokens": 7,
        "seed": 2**62 + 1,
        "stop": ["a", "1"],
        "ignore_eos": True,
        "regex": "[1]",
    }
    rows = read(write(tmp_path / f"data{suffix}", [{"prompt": "a", **by_format}, {"prompt": "b"}]))
    assert [SamplingParams(**sampling_fields(row.settings)) for row in rows] == [
        SamplingParams(**by_format),
        SamplingParams(),
    ]


def test_settings_as_spreadsheets_and_pandas_write_them(tmp_path):
    (tmp_path / "data.csv").write_text("Prompt;Temperature;Max Tokens;ignore_eos;stop\na;0,7;20.0;TRUE;12")
    settings = sampling_fields(read(tmp_path / "data.csv")[0].settings)
    assert SamplingParams(**settings) == SamplingParams(temperature=0.7, max_tokens=20, ignore_eos=True, stop="12")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_columns_can_be_chosen_by_name(tmp_path, suffix):
    path = write(tmp_path / f"data{suffix}", [{"Body": "b", "best": "r", "prompt": "p"}])
    (text,) = read(path, "body", as_prompts=False)
    (prompt,) = read(path, "body")
    (pair,) = read(path, reply="best")
    assert (text.content, text.is_text, prompt.content, prompt.is_text) == ("b", True, "b", False)
    assert (pair.content, pair.replies) == ("p", {"best": "r"})
    for columns in ({"field": "boyd"}, {"reply": "bets"}):
        with pytest.raises(RequestError, match=r"--field names.*'Body', 'best', 'prompt'"):
            read(path, **columns)


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", 'prompt\n"Convert:\nquestion,answer\n2+2,4"\nb', ["Convert:\nquestion,answer\n2+2,4", "b"]),
        ("a.csv", "prompt,kind,source\na,x,y\nb,question,text\nc,x,y", ["a", "b", "c"]),
        ("a.csv", "Prompt\n\nid,prompt\n1,a", ["a"]),
        ("a.csv", "My title\n\nprompt\na", ["a"]),
        ("a.csv", 'My title\n""\nprompt\na', ["a"]),
        ("a.csv", "sep=,\nprompt\na", ["a"]),
        ("a.csv", "prompt,\na,\nb", ["a", "b"]),
        ("a.csv", ",,prompt\n0,2024-01-01 10:00,a", ["a"]),
        ("a.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1"', ["def f():\n\treturn 1"]),
        ("a.tsv", 'id\tprompt\n1\t"To be"\n2\ta 5" disk', ['"To be"', 'a 5" disk']),
        ("a.csv", "Exported,today\nid,prompt\n1,a", ["a"]),
        ("a.csv", 'id, prompt\n1, "a, b"', ["a, b"]),
        ("a.tsv", 'id\tprompt\n1\t"To be" means?\n2\t"open\n3\tsize 5"', ['"To be" means?', '"open', 'size 5"']),
        ("a.txt", '{"a": 1} - is it valid?\n{"b": 2}', ['{"a": 1} - is it valid?', '{"b": 2}']),
        ("a.jsonl", '{"prompt": "a", "messages": [], "history": "", "input": []}', ["a"]),
    ],
)
def test_a_row_is_not_taken_for_a_header_or_for_markup(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert [row.content for row in read(tmp_path / name)] == prompts


def test_ignored_columns_are_named(tmp_path, caplog):
    row = {"question": "q", "passage": "p", "text": "t", "input": "i", "doc": "d", "answer": "a"}
    file = DataFile(write(tmp_path / "data.jsonl", [row]), context="doc")
    assert all_rows(file.rows(as_prompts=False), file)[0].content == "d\n\nq"
    assert "Ignoring 'input', 'passage', 'text' in" in caplog.text


def test_a_line_of_openai_s_batch_format_is_read(tmp_path):
    body = {"model": "m", "messages": turns("S", "U"), "max_completion_tokens": 5, "logit_bias": {"7": 1}, "n": 1}
    body["response_format"] = {"type": "json_object", "schema": None, "strict": True}
    lines = [{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}]
    lines.append({"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "P", "logprobs": 5}})
    chat, raw = read(write(tmp_path / "batch.jsonl", lines))
    assert (chat.ids, chat.for_model(), raw.for_model()) == ({"id": "a", "custom_id": "a"}, turns("S", "U"), "P")
    assert (chat.model, raw.model) == ("m", None)
    assert sampling_fields(raw.settings) == {"top_logprobs": 5}
    assert sampling_fields(chat.settings) == {"max_tokens": 5, "logit_bias": {7: 1}, "json_schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "What is it?\nAnd that?", "no header with a known column"),
        ("a.csv", "id,prompt\n1,Hello, world", "line 2: the row has 3 cells"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,"never closed\n3,c', "line 4: the quotes do not match"),
        ("a.csv", "n,body,kind\n1,hello,text\n2,world,text", "no header with a known column"),
        ("a.csv", "prompt,\nName three rivers, please", "no name for cell 2, ' please'"),
        ("a.csv", "What is it?\nAnd that?\nquestion\nAnd this?", "unless that is line 3, 'question'"),
        ("a.csv", "a,b\nc,d\nquestion,answer\ne,f", "unless that is line 3"),
        ("a.tsv", 'prompt\n"open\nplain\nsize 5"', "line 2: a quote here or below may open a cell of several lines"),
        ("a.tsv", 'id\tprompt\tnote\n1\t"open\n2\tsize 5"', "may open a cell of several lines"),
        ("a.jsonl.gz", "not compressed", "Not a gzipped file"),
        ("a.jsonl.zst", "", "is an archive"),
        ("a.jsonl", '{"conversations": [{"from": "function_call", "value": "f()"}]}', "must be JSON with a name"),
        ("a.csv", "prompt,Prompt\na,b", "two columns"),
        ("a.parquet", "not Parquet", "as Parquet"),
        ("a.xlsx", "PK", "save it as CSV"),
        ("a.jsonl", '{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}', 'both "messages" and "prompt"'),
        ("a.jsonl", '{"conversations": [{"from": "narrator", "value": "b"}]}', "role .* not 'narrator'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text and pictures"),
        ("a.jsonl", '{"context": "c", "messages": [{"role": "user", "content": "b"}]}', '"context" has no place'),
        ("a.jsonl", '{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "/v1/embeddings"),
        ("a.jsonl", '{"custom_id": "a", "body": {"messages": [], "n": 2}}', "'n' is not supported"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RequestError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("before", [0, 19, 22, 300])
def test_a_row_s_place_never_changes_how_a_tsv_is_read(tmp_path, before):
    plain = [f"row {number}" for number in range(before)]
    path = tmp_path / "a.tsv"
    bare = [*plain, '"An open quote', "plain", 'a size of 5"', "last"]
    path.write_text("id\tprompt\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(bare)))
    assert [row.content for row in read(path)] == bare

    quoted = [*plain, "two\nlines", 'say "hi"', "a\tb\nc\td"]
    for rows in ([{"id": "1", "prompt": text} for text in quoted], [{"prompt": text} for text in quoted[:-2]]):
        assert [row.content for row in read(write(path, rows))] == quoted[: len(rows)]


def test_a_header_below_other_lines_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text("My title\nquestion\na")
    assert [row.content for row in read(tmp_path / "a.csv", "question")] == ["a"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_stop_string_may_be_a_newline(tmp_path, suffix):
    (row,) = read(write(tmp_path / f"data{suffix}", [{"prompt": "a", "stop": "\n"}]))
    assert sampling_fields(row.settings) == {"stop": "\n"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_tokens": "1.000"}, "'1.000', which can be read in two ways"),
        ({"seed": "1.23457E+11"}, "can be read in two ways"),
        ({"max_tokens": 5, "max_new_tokens": 50}, "gives max_tokens twice"),
        ({"json_schema": {"type": "null"}, "response_format": {"type": "text"}}, "gives json_schema twice"),
    ],
)
def test_a_setting_that_is_unclear_is_refused(settings, message):
    with pytest.raises(RequestError, match=message):
        sampling_fields(settings)


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
def test_a_compressed_file_is_read(tmp_path, name, suffix, module):
    data = module.compress(write(tmp_path / name, [{"prompt": ASKED}] * 2).read_bytes())
    (path := tmp_path / f"{name}{suffix}").write_bytes(data)
    assert [row.content for row in read(path)] == [ASKED] * 2
    path.write_bytes(data[:-9])
    with pytest.raises(RequestError, match="cannot read"):
        read(path)


def test_sharegpt_s_calls_and_their_results(tmp_path):
    call = {"name": "f", "arguments": {"x": 1}}
    roles = ("human", "function_call", "observation", "gpt")
    item = {"conversations": turns("U", json.dumps(call), "done", "R", roles=roles, keys=("from", "value"))}
    (row,) = read(write(tmp_path / "a.jsonl", [item | {"tools": '[{"name": "f"}]'}]))
    _, called, result = row.for_model()
    (made,) = called["tool_calls"]
    assert (called["role"], made["function"]) == ("assistant", call)
    assert result == {"role": "tool", "content": "done", "tool_call_id": made["id"]}
    assert row.options == {"tools": [{"type": "function", "function": {"name": "f"}}]}
