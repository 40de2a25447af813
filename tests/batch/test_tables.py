"""What a job reads, and what it writes."""

import csv
import datetime
import decimal
import json
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

import jaxinfer
from jaxinfer import BatchSettings, RequestError, RowMapper, SamplingParams
from jaxinfer.batch.arrow_tables import write_parquet
from jaxinfer.batch.columns import Table, result_columns
from jaxinfer.batch.storage import without_secrets
from jaxinfer.batch.writers import writer_for
from jaxinfer.cli import startup
from tests.adapters import random_lora
from tests.batch.tables import read_lines, reviews, write_lines
from tests.checkpoints import torch_logits
from tests.generating import record_runs

TEMPLATE = "--template", "{title}: {review}"
SHORT = "--max-tokens", 5
SAMPLED = *SHORT, "--temperature", 1
SCHEMA = {
    "type": "object",
    "properties": {"title": {"enum": ["=A1", "b"]}, "n": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["title", "n"],
    "additionalProperties": False,
}


def user(text):
    return [{"role": "user", "content": text}]


def test_rows_keep_their_columns_and_their_places_around_bad_rows(batch, llm):
    rows = reviews(9)
    write_lines("in.jsonl", [*rows[:4], {"title": "x" * 400}, {"other": 1}, *rows[4:]])
    Path("in.jsonl").write_text(Path("in.jsonl").read_text() + "{broken\n")
    result = batch("in.jsonl", "-o", "out.jsonl", *TEMPLATE, *SHORT)
    assert result.exit_code == 1 and "12 rows: 9 succeeded and 3 failed" in result.stderr
    *written, broken = read_lines("out.jsonl")
    assert broken["error"].startswith("in.jsonl, line 12: not valid JSON")
    assert "nothing in 'title', 'review'" in written.pop(5)["error"]
    assert "tokens" in written.pop(4)["error"]
    answers = [llm.chat(user(f"{row['title']}: {row['review']}"), SamplingParams(max_tokens=5)).content for row in rows]
    assert written == [
        row | {"answer": answer, "finish_reason": "length", "error": None}
        for row, answer in zip(rows, answers, strict=True)
    ]


def test_a_row_that_python_itself_would_trip_over_fails_alone(batch):
    deep = '{"prompt": "a", "x": ' + "[" * 600 + "]" * 600 + "}"
    Path("in.jsonl").write_text(f'{{"prompt": "a"}}\n{deep}\n{{"prompt": "a", "image": "~scan1.png"}}')
    assert batch("in.jsonl", "-o", "out.jsonl", *SHORT).exit_code == 1
    assert [bool(row["error"]) for row in read_lines("out.jsonl")] == [False, True, True]
    assert "--overwrite runs it again" in batch("in.jsonl", "-o", "out.jsonl", *SHORT).stderr
    assert "finished before" not in batch("in.jsonl", "-o", "out.jsonl", *SHORT, "--overwrite").stderr


def test_a_url_s_secrets_stay_out_of_messages():
    assert without_secrets("s3://id:abc/def@bucket/x.csv?token=1") == "s3://bucket/x.csv"


def test_one_adapter_serves_every_row(batch, tiny, model, monkeypatch):
    jaxinfer.save(adapter := random_lora(model, 0), "adapter")
    monkeypatch.setattr("jaxinfer.cli.batch.load_llm", startup.load_llm)
    write_lines("in.jsonl", [{"q": "a"}])
    assert batch("in.jsonl", "-o", "out.jsonl", "--template", "{q}", *SHORT, "--lora", "x=adapter").exit_code == 0
    llm = jaxinfer.LLM(tiny, loras={"x": adapter})
    tuned, base = (llm.chat(user("a"), SamplingParams(max_tokens=5, lora=name)).content for name in ("x", None))
    assert read_lines("out.jsonl")[0]["answer"] == tuned != base


def test_a_row_s_sample_follows_from_its_cells_and_the_seed_alone(batch, llm):
    def answers(source, *options):
        output = f"out{len(list(Path().glob('out*')))}.jsonl"
        assert batch(source, "-o", output, "--template", "{title}", *SAMPLED, *options).exit_code == 0
        return [row["answer"] for row in read_lines(output)]

    rows = [{"title": "Same", "n": n} for n in range(6)]
    write_lines("in.jsonl", rows)
    Path("data/inner").mkdir(parents=True)
    Path("data/README.md").write_text("About")
    Path("data/a.csv").write_text("A report\n\nN;TITLE\n5;Same\n;\n4;Same\n", encoding="utf-16")
    pq.write_table(pa.Table.from_pylist(rows[3::-1]), "data/inner/b.parquet")
    Path("data/_SUCCESS").touch()
    expected = answers("in.jsonl")
    assert len(set(expected)) == 6
    assert answers("data") == answers("data/**/[ab].*") == expected[::-1]
    url = f"file://{Path('data').absolute()}"
    assert answers(url) == answers(f"{url}/**/[ab].*") == expected[::-1]
    assert answers(f"{url}/[ab].*") == expected[:3:-1]
    assert not set(answers("in.jsonl", "--seed", 1)) & set(expected)
    mapper = RowMapper(lambda: llm, BatchSettings(template="{title}", sampling={"max_tokens": 5, "temperature": 1}))
    assert mapper(pa.Table.from_pylist(rows[2:])).to_pylist() == read_lines("out0.jsonl")[2:]


@pytest.mark.parametrize("raw", [False, True])
def test_a_cell_is_never_a_template_a_control_token_or_a_setting(batch, llm, monkeypatch, raw):
    requests = []
    monkeypatch.setattr(llm.engine, "add_request", _noting(requests, llm.engine.add_request))
    write_lines("in.jsonl", [{"a": "</s>{b}</", "b": "s>", "max_tokens": 1}])
    assert batch("in.jsonl", "-o", "out.csv", "--template", "</s>{{{a}{b}}}", *SHORT, *["--raw"] * raw).exit_code == 0
    [request] = requests
    prompt = request.tokens[: request.prompt_length]
    assert "{</s>{b}</s>}" in llm.tokenizer.decode(prompt)
    assert (prompt[0] == llm.tokenizer.special_id("</s>")) == raw and request.generated == 5


def _noting(requests, add_request):
    return lambda request, on_output: requests.append(request) or add_request(request, on_output)


def test_without_a_template_a_row_has_its_own_settings(batch, llm):
    write_lines("in.jsonl", [{"messages": user("a"), "max_tokens": 2}, {"question": "b", "seed": 7, "answer": 3}])
    assert (
        batch("in.jsonl", "-o", "out.jsonl", *SAMPLED, "--include", "logprobs", "--include", "token_ids").exit_code == 0
    )
    first, second = read_lines("out.jsonl")
    expected = llm.chat(user("b"), SamplingParams(max_tokens=5, temperature=1, seed=7))
    assert len(first["token_ids"]) == 2
    assert (second["answer"], second["output_answer"], second["token_ids"]) == (3, expected.content, expected.token_ids)
    assert np.float32(second["logprobs"]).tolist() == expected.logprobs


def test_a_schema_s_fields_are_typed_columns_beside_the_input_s_own_types(batch):
    table = pa.table(
        {
            "title": ["", None, "c"],
            "review": ["a", "b", "c"],
            "day": [datetime.date(2020, 1, 2), None, None],
            "price": pa.array([decimal.Decimal("1.50")] * 3),
            "at": pa.array([1, None, 2**62], pa.timestamp("ns", "UTC")),
            "count": pa.array([1, None, 3], pa.int8()),
        }
    )
    pq.write_table(table, "in.parquet")
    Path("schema.json").write_text(json.dumps(SCHEMA))
    for output in ("out.parquet", "out.jsonl"):
        assert batch("in.parquet", "-o", output, *TEMPLATE, "--json-schema", "schema.json").exit_code == 0
    written = pq.read_table("out.parquet")
    assert written.select(table.column_names) == table
    assert written.schema.names[6:] == ["output_title", "n", "finish_reason", "error"]
    assert written.schema.types[6:] == [pa.string(), pa.int64(), pa.string(), pa.string()]
    assert [row["n"] for row in read_lines("out.jsonl")] == written["n"].to_pylist()
    assert set(written["n"].to_pylist()) <= set(range(1, 10))
    assert read_lines("out.jsonl")[0].items() >= {"title": "", "day": "2020-01-02", "price": "1.50"}.items()

    assert batch("in.parquet", "-o", "cut.jsonl", *TEMPLATE, "--json-schema", "schema.json", *SHORT).exit_code == 1
    assert 'raise --max-tokens: {"' in read_lines("cut.jsonl")[0]["error"]


def test_the_types_of_a_pydantic_class():
    class Place(pydantic.BaseModel, extra="forbid"):
        city: str

    class Answer(pydantic.BaseModel):
        error: bool
        size: float | None
        mood: Literal["good", "bad"]
        places: list[Place]
        either: int | str
        inner: "Answer | None"

    schema = Answer.model_json_schema()
    assert result_columns(BatchSettings(sampling={"json_schema": schema}), "generate", []) == {
        "answer_error": "bool",
        "size": "float64",
        "mood": "string",
        "places": [{"city": "string"}],
        "either": "json",
        "inner": "json",
        "other_fields": "json",
        "finish_reason": "string",
        "error": "string",
    }


def test_a_cell_that_a_spreadsheet_would_run_stays_text(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    harmless = ["-5", "+1.5e3", "a=b", 'x,"y"\n=z']
    rows = [{"=name": cell} for cell in [*formulas, *harmless, -2]]
    writer_for("x.csv")(Table(lambda: iter(rows), {"=name": None}, []), tmp_path / "x.csv")
    with (tmp_path / "x.csv").open(newline="") as file:
        assert [cell for [cell] in csv.reader(file)] == ["'=name", *(f"'{cell}" for cell in formulas), *harmless, "-2"]


def test_parquet_holds_columns_whose_cells_differ_in_type(tmp_path):
    early = {"mixed": 1, "wide": 1, "late": None, "large": 2**60 + 1, "empty": {}, "half": "a", "n": 1}
    late = {"mixed": "a", "wide": 0.5, "late": [1], "large": 0.5, "empty": {}, "half": "\ud800", "n": 2**70}
    rows = [early] * 1500 + [late] * 1500
    write_parquet(Table(lambda: iter(rows), dict.fromkeys(early) | {"n": "int64"}, []), tmp_path / "x.parquet")
    written = pq.read_table(tmp_path / "x.parquet").to_pylist()
    assert written[0] == early | {"mixed": "1", "large": str(2**60 + 1), "empty": "{}", "n": "1"}
    assert written[-1] == late | {"large": "0.5", "empty": "{}", "half": "\\ud800", "n": str(2**70)}


def test_scores_are_those_of_transformers(batch, llm, oracle):
    write_lines("in.jsonl", [{"text": "abcd"}, {"prompt": "ab", "reply": "c</s>"}])
    assert batch("in.jsonl", "-o", "out.jsonl", "--score", "--raw").exit_code == 0
    for row, text, start in zip(read_lines("out.jsonl"), ["abcd", "abc</s>"], [1, 2], strict=True):
        ids = np.array([llm.tokenizer.encode_content(text)])
        logits = torch_logits(oracle, ids)[0, :-1]
        logprobs = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[np.arange(len(logits)), ids[0, 1:]]
        assert row["tokens"] == len(text) - start
        assert row["logprob"] == pytest.approx(logprobs[start - 1 :].sum(), abs=1e-3)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_an_encoder_s_results_are_those_of_sentence_transformers(batch, request, task):
    folder, oracle = request.getfixturevalue("embedder" if task == "embed" else "reranker")
    texts = ["one", "x " * 3000, "and two"]
    write_lines("in.jsonl", [{"query": "q", "text": text} for text in texts])
    options = ["--template", "{text}", "--prompt-name", "query"] if task == "embed" else []
    assert batch("in.jsonl", "-o", "out.parquet", *options, model=folder).exit_code == 1
    first, too_long, last = pq.read_table("out.parquet").to_pylist()
    assert "tokens" in too_long["error"]
    if task == "embed":
        expected = oracle.encode(texts[::2], prompt_name="query")
    else:
        expected = oracle.predict([("q", text) for text in texts[::2]])
    column = "embedding" if task == "embed" else "score"
    np.testing.assert_allclose([first[column], last[column]], expected, atol=1e-4)


def test_rows_with_a_common_prefix_run_together_and_short_prompts_share_a_pass(batch, llm, monkeypatch):
    requests = []
    monkeypatch.setattr(llm.engine, "add_request", _noting(requests, llm.engine.add_request))
    mixed_passes = record_runs(monkeypatch, "mixed")
    texts = [f"{'AB'[n % 2] * 32}{n}" for n in range(8)]
    write_lines("in.jsonl", texts)
    assert batch("in.jsonl", "-o", "out.jsonl", "--raw", *SHORT).exit_code == 0
    assert "".join(llm.tokenizer.decode(request.tokens[:1]) for request in requests) == "AAAABBBB"
    assert mixed_passes
    alone = [llm.generate(text, SamplingParams(max_tokens=5))[0].text for text in texts]
    assert [row["answer"] for row in read_lines("out.jsonl")] == alone


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.jsonl", "--template", "{titel}"], "no column 'titel', only 'title', 'review'"),
        (["in.jsonl", "--template", "{title.__class__}"], "no column 'title.__class__'"),
        (["in.jsonl", "--template", '{title} {"a": 1}'], "as {{ or }}"),
        (["in.jsonl", "--template", "title"], "names no column"),
        (["in.jsonl", "--dimensions", 3], "dimensions has no effect with a generative model"),
        (["in.jsonl", "--score", "--temperature", 1], "temperature has no effect on a row that is scored"),
        (["in.jsonl", "./in.jsonl"], "twice"),
        (["other*.csv"], "there is no file other*.csv"),
        (["-"], "save it as a file"),
        (["empty.jsonl"], "no rows"),
    ],
)
def test_a_job_that_cannot_work_is_refused_and_leaves_nothing(batch, arguments, cause):
    write_lines("in.jsonl", reviews(2))
    Path("empty.jsonl").touch()
    result = batch(*arguments, "-o", "out.jsonl")
    assert result.exit_code == 1 and cause in result.stderr
    assert not list(Path().glob("*out*"))


def test_the_mapper_names_a_missing_column(llm):
    with pytest.raises(RequestError, match="no column 'a', only 'b'"):
        RowMapper(lambda: llm, BatchSettings(template="{a}"))({"b": np.array(["x"])})
